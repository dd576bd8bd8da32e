"""The optimizers, and the learning rate as a pure function of the step."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from cm6.config.settings import TrainSettings
from cm6.nn.interface import Model
from cm6.train.muon import BatchedMuon


def build_optimizers(model: Model, settings: TrainSettings, bf16: bool = False) -> dict[str, Optimizer]:
    """AdamW for everything, or Muon for the trunk's matrices and AdamW for the rest. Only the matrices decay."""
    matrices = model.trunk.matrices()
    rest: list[nn.Parameter] = [weight for weight in model.parameters() if all(weight is not m for m in matrices)]
    groups = [{"params": rest, "weight_decay": 0.0}]
    optimizers: dict[str, Optimizer] = {}
    if settings.optimizer == "batched_muon":
        optimizers["muon"] = BatchedMuon(matrices, settings, bf16)
    elif settings.optimizer == "muon":
        optimizers["muon"] = torch.optim.Muon(
            matrices, settings.muon_lr, weight_decay=settings.weight_decay, momentum=settings.muon_momentum
        )
    else:
        groups.append({"params": matrices, "weight_decay": settings.weight_decay})
    optimizers["adamw"] = torch.optim.AdamW(groups, settings.lr, betas=(settings.beta1, settings.beta2), fused=True)
    return optimizers


def update(
    parameters: Sequence[nn.Parameter], optimizers: dict[str, Optimizer], settings: TrainSettings, lr_scale: float
) -> Tensor:
    """Clip the gradient and step the optimizers. Return the norm before clipping."""
    for name, optimizer in optimizers.items():
        for group in optimizer.param_groups:
            group["lr"] = lr_scale * (settings.muon_lr if name == "muon" else settings.lr)
    muon, adamw = optimizers.get("muon"), optimizers["adamw"]
    if isinstance(muon, BatchedMuon):
        norm = muon.step([weight.grad for weight in adamw.param_groups[0]["params"]])
    else:
        norm = torch.nn.utils.clip_grad_norm_(parameters, settings.clip_norm or math.inf)
        if muon:
            muon.step()
    adamw.step()
    return norm


def lr_scale(step: int, steps: int, settings: TrainSettings) -> float:
    """The share of the peak learning rate at `step` of `steps`: a linear warm-up, a plateau, then the decay.

    >>> settings = TrainSettings(warmup_steps=2, decay_fraction=0.5)
    >>> [lr_scale(step, 8, settings) for step in range(1, 9)]
    [0.5, 1.0, 1.0, 1.0, 1.0, 0.75, 0.5, 0.25]
    """
    warm_up = min(1.0, step / max(settings.warmup_steps, 1))
    left = min(1.0, (steps - step + 1) / max(settings.decay_fraction * steps, 1))
    height = left if settings.decay == "linear" else (1 - math.cos(math.pi * left)) / 2
    return warm_up * (settings.final_lr_fraction + (1 - settings.final_lr_fraction) * height)
