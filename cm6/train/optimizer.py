"""The optimizers, and the learning rate as a pure function of the step."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from cm6.config.settings import UpdateSettings
from cm6.errors import UserError
from cm6.task import Task
from cm6.train.muon import BatchedMuon, Compiler
from cm6.train.tasks import in_users_code


class Update:
    """Clips the gradient and steps the optimizers: the task's own, or those of `train.optimizer`."""

    def __init__(self, task: Task, settings: UpdateSettings, bf16: bool, compiler: Compiler | None = None) -> None:
        self.parameters = [weight for weight in task.parameters() if weight.requires_grad]
        with in_users_code():
            own = task.optimizers(settings)
        self.own, self._clip_norm = own is not None, settings.clip_norm or math.inf
        self.optimizers = _named(own) if self.own else _standard(task, self.parameters, settings, bf16, compiler)
        self.peaks = {name: [float(group["lr"]) for group in one.param_groups] for name, one in self.optimizers.items()}
        muon = self.optimizers.get("muon")
        self._batched = muon if isinstance(muon, BatchedMuon) else None
        in_muon = (
            {weight for group in self._batched.param_groups for weight in group["params"]} if self._batched else ()
        )
        self._others = [weight for weight in self.parameters if weight not in in_muon]

    def __call__(self, lr_scale: float) -> Tensor:
        """Return the gradient's norm before clipping."""
        for name, optimizer in self.optimizers.items():
            for group, peak in zip(optimizer.param_groups, self.peaks[name], strict=True):
                group["lr"] = lr_scale * peak
        if self._batched:
            norm = self._batched.step([weight.grad for weight in self._others if weight.grad is not None])
        else:
            norm = torch.nn.utils.clip_grad_norm_(self.parameters, self._clip_norm)
        for optimizer in self.optimizers.values():
            if optimizer is not self._batched:
                optimizer.step()
        return norm

    def restore(self, states: Mapping[str, Any]) -> None:
        for name, optimizer in self.optimizers.items():
            try:
                optimizer.load_state_dict(states[name])
            except (KeyError, ValueError) as error:
                raise UserError(f"its optimizers don't fit the task's {name}, whose code must have changed") from error


def _named(own: Any) -> dict[str, Optimizer]:
    listed = own if isinstance(own, Sequence) else [own]
    named = dict(own) if isinstance(own, Mapping) else {f"optimizer{number}": one for number, one in enumerate(listed)}
    if not named or not all(isinstance(optimizer, Optimizer) for optimizer in named.values()):
        raise UserError("The task's optimizers() must return a torch optimizer, or a list or dict of them.")
    if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in named.values()):
        raise UserError("LBFGS computes the loss several times in a step, which cm6 can't do. Choose another.")
    return named


def _standard(
    task: Task, trained: list[nn.Parameter], settings: UpdateSettings, bf16: bool, compiler: Compiler | None
) -> dict[str, Optimizer]:
    """AdamW for everything, or Muon for the task's matrices and AdamW for the rest."""
    chosen, decayed = set(task.matrices() if settings.optimizer != "adamw" else ()), set(task.decayed())
    matrices, rest = ([weight for weight in trained if (weight in chosen) == muon] for muon in (True, False))
    if any(matrix.ndim != 2 for matrix in matrices):
        raise UserError("The task's matrices() must all have two dimensions. Leave the others to AdamW.")
    optimizers: dict[str, Optimizer] = {}
    if matrices and settings.optimizer == "batched_muon":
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
        fused = all(weight.is_floating_point() for weight in rest)
        optimizers["adamw"] = torch.optim.AdamW(groups, settings.lr, (settings.beta1, settings.beta2), fused=fused)
    return optimizers


def lr_scale(step: int, steps: int, settings: UpdateSettings) -> float:
    """The share of the peak learning rate at `step` of `steps`: a linear warm-up, a plateau, then the decay.

    >>> settings = UpdateSettings(warmup_steps=2, decay_fraction=0.5)
    >>> [lr_scale(step, 8, settings) for step in range(1, 9)]
    [0.5, 1.0, 1.0, 1.0, 1.0, 0.75, 0.5, 0.25]
    """
    warm_up = min(1.0, step / max(settings.warmup_steps, 1))
    left = min(1.0, (steps - step + 1) / max(settings.decay_fraction * steps, 1))
    height = left if settings.decay == "linear" else (1 - math.cos(math.pi * left)) / 2
    return warm_up * (settings.final_lr_fraction + (1 - settings.final_lr_fraction) * height)
