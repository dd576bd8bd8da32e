"""The optimizers of `train.optimizer`."""

from collections.abc import Container

import torch
from torch import nn
from torch.optim import Optimizer

from cm6.config.settings import TrainSettings, UpdateSettings
from cm6.errors import UserError
from cm6.step.optim.muon import BatchedMuon, Compiler, ShardedMuon
from cm6.task import Task


def standard_optimizers(
    task: Task, settings: TrainSettings, bf16: bool, compiler: Compiler | None, trained: list[nn.Parameter]
) -> dict[str, Optimizer]:
    """AdamW for everything, or Muon for the task's matrices and AdamW for the rest."""
    chosen, decayed = set(task.matrices() if settings.optimizer != "adamw" else ()), set(task.decayed())
    matrices, rest = ([weight for weight in trained if (weight in chosen) == muon] for muon in (True, False))
    if any(matrix.ndim != 2 for matrix in matrices):
        raise UserError("The task's matrices() must all have two dimensions. Leave the others to AdamW.")
    optimizers: dict[str, Optimizer] = {}
    if matrices and settings.shard:
        optimizers["muon"] = ShardedMuon(matrices, settings, bf16 or settings.optimizer == "muon")
    elif matrices and settings.optimizer == "batched_muon":
        optimizers["muon"] = BatchedMuon(matrices, settings, bf16, compiler)
    elif matrices:
        optimizers["muon"] = torch.optim.Muon(
            matrices, settings.muon_lr, weight_decay=settings.weight_decay, momentum=settings.muon_momentum
        )
    groups = [
        {"params": weights, "weight_decay": settings.weight_decay * decays}
        for decays in (False, True)
        if (weights := [weight for weight in rest if (weight in decayed) == decays])
    ]
    if groups:
        fused = all(weight.is_floating_point() and not (settings.shard and weight.is_cpu) for weight in rest)
        betas = settings.beta1, settings.beta2
        optimizers["adamw"] = torch.optim.AdamW(groups, settings.lr, betas, settings.adam_epsilon, fused=fused)
    return optimizers


def take_settings(optimizer: Optimizer, settings: UpdateSettings, decayed: Container[nn.Parameter]) -> None:
    """The weight decay and the clipping, for a standard optimizer."""
    if isinstance(optimizer, BatchedMuon | ShardedMuon):
        optimizer.settings = settings
        return
    for group in optimizer.param_groups:
        decays = isinstance(optimizer, torch.optim.Muon) or group["params"][0] in decayed
        group["weight_decay"] = settings.weight_decay * decays


def take_over_state(new: Optimizer, old: Optimizer) -> None:
    """Of a standard optimizer of the same kind, for fewer weights."""
    if isinstance(new, BatchedMuon) and isinstance(old, BatchedMuon):
        for matrix in (matrix for group in old.param_groups for matrix in group["params"]):
            new.momentum_of(matrix).copy_(old.momentum_of(matrix))
    else:
        new.state.update(old.state)
