"""A run's optimizers and schedulers: how they are made, their rates, and their state."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from cm6.config.settings import PlannedSettings, TrainSettings
from cm6.errors import UserError
from cm6.step.muon import BatchedMuon, Compiler, ShardedMuon
from cm6.step.optimizer_state import copy_of, load_exactly
from cm6.store.checkpoint import check_storable
from cm6.store.nested import leaves, quick_hash, snapshot
from cm6.task import Task
from cm6.users_code import in_users_code

Part = TypeVar("Part")


class OptimizerSet:
    """The task's own optimizers and schedulers, or those of `train.optimizer`."""

    def __init__(self, task: Task, settings: PlannedSettings, bf16: bool, compiler: Compiler | None = None) -> None:
        self.parameters = [weight for weight in task.parameters() if weight.requires_grad]
        with in_users_code():
            own = task.optimizers(settings)
        self.own, self._clip_norm = own is not None, settings.clip_norm
        self.by_name, self._schedulers = (
            _checked(own) if self.own else (_standard(task, self.parameters, settings, bf16, compiler), {})
        )
        _require_registered(self.by_name, task)
        self._sharded = settings.shard
        fused = any(optimizer.defaults.get("fused") for optimizer in self.by_name.values() if self._sharded)
        if fused and self.parameters[0].is_cpu:
            raise UserError(
                "On a CPU, a fused optimizer rounds the end of a shard differently, so the result would depend on "
                "the number of processes. Leave out fused=True."
            )
        self._peaks = {name: [_peak(group) for group in one.param_groups] for name, one in self.by_name.items()}
        self.rates: dict[str, float] = {}  # of each optimizer's first group, in the last step

    def step(self, but: Optimizer | None = None) -> None:
        for optimizer in self.by_name.values():
            if optimizer is not but:
                optimizer.step()
        for scheduler in self._schedulers.values():
            scheduler.step()

    def set_rates(self, lr_scale: float) -> None:
        for group, peak in self._unscheduled_groups():
            group["lr"] = lr_scale * peak
        self.rates = {name: optimizer.param_groups[0]["lr"] for name, optimizer in self.by_name.items()}

    def _unscheduled_groups(self) -> Iterator[tuple[dict[str, Any], float]]:
        """Each with its peak, if it is cm6 that sets the rates."""
        for name, optimizer in self.by_name.items() if not self._schedulers else ():
            yield from zip(optimizer.param_groups, self._peaks[name], strict=True)

    def require_rates(self, lr_scale: float) -> None:
        """After the task's own code has run."""
        if any(group["lr"] != lr_scale * peak for group, peak in self._unscheduled_groups()):
            raise UserError(
                "The task changes an optimizer's lr, which cm6 would overwrite at the next step. Let optimizers() "
                "return (optimizer, scheduler)."
            )

    def __str__(self) -> str:
        """Such as `Muon at 0.02 and AdamW at 0.003, clipped at 1`."""
        rates = ("/".join(f"{peak:g}" for peak in dict.fromkeys(peaks)) for peaks in self._peaks.values())
        names = (type(one).__name__.removeprefix("Batched").removeprefix("Sharded") for one in self.by_name.values())
        text = " and ".join(f"{name} at {rate}" for name, rate in zip(names, rates, strict=True))
        if self._schedulers:
            text += " under " + " and ".join(type(one).__name__ for one in self._schedulers.values())
        return text + (f", clipped at {self._clip_norm:g}" if self._clip_norm else ", not clipped")

    def state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The state_dict of each optimizer, and of each scheduler, by name."""
        optimizers = {name: optimizer.state_dict() for name, optimizer in self.by_name.items()}
        return optimizers, {name: scheduler.state_dict() for name, scheduler in self._schedulers.items()}

    def require_storable(self) -> None:
        optimizers, schedulers = self.state()
        check_storable({"optimizer": optimizers, "schedulers": schedulers})

    def restore(self, optimizers: Mapping[str, Any], schedulers: Mapping[str, Any]) -> None:
        if list(schedulers) != list(self._schedulers):
            raise UserError("its schedulers aren't the task's, whose code must have changed")
        for name, optimizer in self.by_name.items():
            try:
                load_exactly(optimizer, optimizers[name], may_change=self.own and not self._sharded)
            except (KeyError, ValueError) as error:
                raise UserError(f"its optimizers don't fit the task's {name}, whose code must have changed") from error
        for name, scheduler in self._schedulers.items():
            scheduler.load_state_dict(snapshot(schedulers[name]))

    def rehearse(self) -> None:
        """Refuse now what could never be resumed. It restores into copies, and so leaves no mark."""
        self.require_storable()
        saved, _ = self.state()
        for name, optimizer in self.by_name.items() if self.own and not self._sharded else ():
            try:
                load_exactly(twin := copy_of(optimizer), saved[name])
            except Exception as error:
                raise UserError(f"{type(optimizer).__name__} can't load its own state_dict: {error!r}.") from error
            loaded = dict(leaves(twin.state_dict()))
            if any(quick_hash(loaded.get(key)) != quick_hash(leaf) for key, leaf in leaves(saved[name])):
                raise UserError(
                    f"{type(optimizer).__name__} returns a state_dict that differs from the one it has just loaded. "
                    "Fix its state_dict or load_state_dict."
                )


def _require_registered(optimizers: Mapping[str, Optimizer], task: Task) -> None:
    """The checks before step 1 have left a gradient on any tensor that the loss reaches and the task doesn't list."""
    registered = set(task.parameters())
    held = (weight for one in optimizers.values() for group in one.param_groups for weight in group["params"])
    if strays := [weight for weight in held if weight not in registered and weight.grad is not None]:
        raise UserError(
            f"The task optimizes a tensor of the shape {tuple(strays[0].shape)} that is not among its parameters(), "
            "so it would be neither synchronized between processes nor saved. Put it in an attribute, a "
            "ParameterList or a ModuleList."
        )


def _peak(group: dict[str, Any]) -> float:
    """A scheduler has already put the first step's rate in its place."""
    if (peak := group.get("max_lr", group.get("initial_lr", group.get("lr")))) is None:
        raise UserError("The task's optimizer has no lr. Give it one, or return it with a scheduler.")
    return float(peak)


def _checked(own: Any) -> tuple[dict[str, Optimizer], dict[str, LRScheduler]]:
    """What `Task.optimizers` has returned."""
    paired = isinstance(own, Sequence) and len(own) == 2 and not isinstance(own[1], Optimizer)
    first, second = own if paired else (own, ())
    optimizers, schedulers = _named(first, "optimizer", Optimizer), _named(second or (), "scheduler", LRScheduler)
    if not optimizers:
        raise UserError(
            "The task's optimizers() gave no optimizer. Return None to use the optimizer that train.optimizer names."
        )
    if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in optimizers.values()):
        raise UserError(
            "LBFGS computes the loss several times in a step, which cm6 can't do. Choose another optimizer."
        )
    if any(isinstance(scheduler, ReduceLROnPlateau) for scheduler in schedulers.values()):
        raise UserError(
            "ReduceLROnPlateau would make the weights depend on when the run validates. Choose a scheduler that "
            "depends only on the step."
        )
    scheduled = [scheduler.optimizer for scheduler in schedulers.values()]
    if any(optimizer not in optimizers.values() for optimizer in scheduled):
        raise UserError("The task's optimizers() gave a scheduler without its optimizer. Return both.")
    if any("initial_lr" in one.param_groups[0] and one not in scheduled for one in optimizers.values()):
        raise UserError("The task has a scheduler that cm6 wasn't given. Return (optimizer, scheduler).")
    return optimizers, schedulers


def _named(given: Any, what: str, kind: type[Part]) -> dict[str, Part]:
    listed = given if isinstance(given, Sequence) else [given]
    named = dict(given) if isinstance(given, Mapping) else {f"{what}{number}": one for number, one in enumerate(listed)}
    if wrong := [type(one).__name__ for one in named.values() if not isinstance(one, kind)]:
        raise UserError(
            f"The task's optimizers() gave a {wrong[0]}, which is not a torch {what}. Return optimizers, or "
            "(optimizers, schedulers), each as one, a list or a dict."
        )
    return named


def _standard(
    task: Task, trained: list[nn.Parameter], settings: TrainSettings, bf16: bool, compiler: Compiler | None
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
