"""A run's optimizers and schedulers: how they are made, their rates, and their state."""

from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from cm6.config.settings import PlannedSettings, UpdateSettings
from cm6.data.plan import Plan
from cm6.errors import UserError
from cm6.step.optim.muon import Compiler
from cm6.step.optim.schedulers import EveryPass, Schedulers
from cm6.step.optim.standard import standard_optimizers, take_over_state, take_settings
from cm6.step.optim.state import copy_of, load_exactly, saves_otherwise
from cm6.store.checkpoint import check_storable
from cm6.store.nested import leaves, quick_hash, snapshot
from cm6.task import Task, overrides
from cm6.users_code import in_users_code

Groups = dict[str, list[dict[str, Any]]]  # for each optimizer's groups, the names of the `weights` and the `peak` rate


class OptimizerSet:
    """The task's own optimizers and schedulers, or those of `train.optimizer`."""

    def __init__(
        self, task: Task, settings: PlannedSettings, plan: Plan, bf16: bool, compiler: Compiler | None = None
    ) -> None:
        self._standard = partial(standard_optimizers, task, settings, bf16, compiler)
        self._weights = dict(task.named_parameters())
        self.parameters = self._trained()  # It is a new list whenever the task has frozen or unfrozen one.
        with in_users_code():
            own = task.optimizers(settings)
        self.own, self._clip_norm = own is not None, settings.clip_norm
        self._given, schedulers = _unpaired(own)
        self.by_name = _named(self._given, "optimizer", Optimizer) if self.own else self._standard(self.parameters)
        self.schedulers = Schedulers(_named(schedulers or (), "scheduler", LRScheduler | EveryPass), plan)
        _require_usable(self.by_name.values(), self.schedulers.by_name.values(), task)
        _require_registered(self.by_name, task)
        self._sharded = settings.shard
        fused = any(optimizer.defaults.get("fused") for optimizer in self.by_name.values() if self._sharded)
        if fused and self.parameters[0].is_cpu:
            raise UserError(
                "On a CPU, a fused optimizer rounds the end of a shard differently, so the result would depend on "
                "the number of processes. Leave out fused=True."
            )
        self._peaks = self._peaks_of_groups()
        self._first_rates = self._rates_that_settings_name(settings)
        self._factors: dict[str, float] = {}  # by which `train.changes` have multiplied an optimizer's rates
        self._decayed = set(task.decayed()) if settings.changes else set()
        if fault := unchangeable(settings.changed_by(2**63), self.own, bool(self.schedulers.by_name)):
            raise UserError(fault)
        self.rates: dict[str, float] = {}  # of each optimizer's first group, in the last step

    @property
    def as_given(self) -> Any:
        """What `Task.optimizers` returned, without the schedulers, or else the standard ones by name."""
        return self._given if self.own else self.by_name

    def wrapped(self) -> dict[str, Optimizer]:
        """Those that another holds and leaves out of its state_dict, as the usual SAM does with its base."""
        return {
            f"{name}.{attribute}": inner
            for name, outer in self.by_name.items()
            for attribute, inner in vars(outer).items()
            if isinstance(inner, Optimizer) and inner.state is not outer.state and not saves_otherwise(outer)
        }

    def _trained(self) -> list[nn.Parameter]:
        return [weight for weight in self._weights.values() if weight.requires_grad]

    def _peaks_of_groups(self) -> dict[str, list[float]]:
        return {name: [_peak(group) for group in one.param_groups] for name, one in self.by_name.items()}

    def _rates_that_settings_name(self, settings: PlannedSettings) -> dict[str, float]:
        """`train.lr` stands for the first group's rate, if the task's own optimizers have taken none from it."""
        peaks = [peak for own in self._peaks.values() for peak in own]
        return {"lr": settings.lr if settings.lr in peaks or not self.own else peaks[0], "muon_lr": settings.muon_lr}

    def change(self, settings: UpdateSettings, changed: Collection[str]) -> None:
        """To those of a step, of which `train.changes` have given the `changed` ones."""
        for name, optimizer in self.by_name.items():
            rate = "muon_lr" if name == "muon" and not self.own else "lr"
            self._factors[name] = getattr(settings, rate) / self._first_rates[rate] if rate in changed else 1
            if not self.own:
                take_settings(optimizer, settings, self._decayed)

    def set_rates(self, lr_scale: float) -> None:
        """A task's schedulers take the place of cm6's warm-up and decay."""
        for name, optimizer in self.by_name.items():
            if not self.schedulers.by_name:
                for group, peak in zip(optimizer.param_groups, self._peaks[name], strict=True):
                    group["lr"] = lr_scale * self._factors.get(name, 1) * peak
            self.rates[name] = optimizer.param_groups[0]["lr"]

    def follow_the_task(self, lr_scale: float) -> None:
        """After its own code has run. That may have set rates, added groups, and frozen or unfrozen parameters."""
        for name, optimizer in self.by_name.items():
            peaks, groups, scale = self._peaks[name], optimizer.param_groups, lr_scale * self._factors.get(name, 1)
            for number, group in enumerate(groups[: len(peaks)] if not self.schedulers.by_name else ()):
                if group["lr"] != scale * peaks[number]:
                    peaks[number] = float(group["lr"]) / scale
            peaks += map(_peak, groups[len(peaks) :])
        trained = self._trained()
        if list(map(id, trained)) != list(map(id, self.parameters)):
            self.parameters, held = trained, set(weights_of(self.by_name.values()))
            if not (self.own or held.issuperset(trained)):
                self._widen_standard(held.union(trained))

    def _widen_standard(self, weights: Container[Tensor]) -> None:
        """New ones for more weights, which go on from the state and the rates of the old."""
        old, old_peaks = self.by_name, self._peaks
        self.by_name = self._standard([weight for weight in self._weights.values() if weight in weights])
        self._peaks = self._peaks_of_groups()
        for name in old:
            take_over_state(self.by_name[name], old[name])
            pairs = zip(old[name].param_groups, old_peaks[name], strict=True)
            by_weight = {weight: peak for group, peak in pairs for weight in group["params"]}
            for number, group in enumerate(self.by_name[name].param_groups):
                known = (by_weight[weight] for weight in group["params"] if weight in by_weight)
                self._peaks[name][number] = next(known, old_peaks[name][0])

    def groups(self) -> Groups:
        names: dict[Tensor, str] = {weight: name for name, weight in self._weights.items()}
        return {
            name: [
                {"weights": [names.get(weight) for weight in group["params"]], "peak": peak}
                for group, peak in zip(optimizer.param_groups, self._peaks[name], strict=False)
            ]
            for name, optimizer in self.by_name.items()
        }

    def restore_groups(self, saved: Groups) -> None:
        """Before the optimizers' state, which gives each group its other settings."""
        weights, now = self._weights, self.groups()
        if other := [name for name in now | saved if _members(now, name) != _members(saved, name)]:
            held = {one for name in saved for group in _members(saved, name) for one in group}
            if not (held <= set(weights) and (set(now) == set(saved) or not self.own)):
                raise UserError(f"its optimizers don't fit the task's {other[0]}, whose code must have changed")
            if self.own:
                for name in other:
                    groups = [{"params": [weights[one] for one in group]} for group in _members(saved, name)]
                    self.by_name[name].param_groups = [self.by_name[name].defaults | group for group in groups]
            else:
                self.by_name = self._standard([weight for name, weight in weights.items() if name in held])
        self._peaks = {name: [group["peak"] for group in groups] for name, groups in saved.items()}
        self.parameters = self._trained()

    def __str__(self) -> str:
        """Such as `Muon at 0.02 and AdamW at 0.003, clipped at 1`."""
        rates = ("/".join(f"{peak:g}" for peak in dict.fromkeys(peaks)) for peaks in self._peaks.values())
        names = (type(one).__name__.removeprefix("Batched").removeprefix("Sharded") for one in self.by_name.values())
        text = " and ".join(f"{name} at {rate}" for name, rate in zip(names, rates, strict=True))
        if self.schedulers.by_name:
            text += " under " + " and ".join(type(one).__name__ for one in self.schedulers.by_name.values())
        return text + (f", clipped at {self._clip_norm:g}" if self._clip_norm else ", not clipped")

    def state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The state_dict of each optimizer, and of each scheduler, by name."""
        optimizers = {name: optimizer.state_dict() for name, optimizer in self.by_name.items()}
        return optimizers, {name: scheduler.state_dict() for name, scheduler in self.schedulers.by_name.items()}

    def require_storable(self) -> None:
        optimizers, schedulers = self.state()
        check_storable({"optimizer": optimizers, "schedulers": schedulers})

    def restore(self, optimizers: Mapping[str, Any], schedulers: Mapping[str, Any]) -> None:
        if list(schedulers) != list(self.schedulers.by_name):
            raise UserError("its schedulers aren't the task's, whose code must have changed")
        for name, optimizer in self.by_name.items():
            try:
                load_exactly(optimizer, optimizers[name], may_change=self.own and not self._sharded)
            except (KeyError, ValueError) as error:
                raise UserError(f"its optimizers don't fit the task's {name}, whose code must have changed") from error
        for name, scheduler in self.schedulers.by_name.items():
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


def unchangeable(changed: Collection[str], has_own_optimizers: bool, has_schedulers: bool) -> str | None:
    """Why one of these settings can't change from a step on, if one can't."""
    if has_schedulers and (names := [name for name in changed if name != "clip_norm"]):
        return f"train.{names[0]} can't change from a step on, because the task's own scheduler decides the rates."
    if has_own_optimizers and (names := [name for name in changed if name in ("weight_decay", "muon_lr")]):
        return f"train.{names[0]} can't change from a step on, because the task has its own optimizers."
    return None


def _require_registered(optimizers: Mapping[str, Optimizer], task: Task) -> None:
    """The checks before step 1 have left a gradient on any tensor that the loss reaches and the task doesn't list."""
    registered = set(task.parameters())
    held = weights_of(optimizers.values())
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


def weights_of(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    """Each once."""
    return list(dict.fromkeys(weight for one in optimizers for group in one.param_groups for weight in group["params"]))


def _members(groups: Groups, name: str) -> list[list[str]]:
    return [group["weights"] for group in groups.get(name, ())]


def _unpaired(own: Any) -> tuple[Any, Any]:
    """The optimizers and the schedulers that `Task.optimizers` has returned."""
    paired = isinstance(own, Sequence) and len(own) == 2 and not isinstance(own[1], Optimizer)
    return (own[0], own[1]) if paired else (own, ())


def _require_usable(optimizers: Collection[Optimizer], schedulers: Collection[LRScheduler], task: Task) -> None:
    if not optimizers:
        raise UserError(
            "The task's optimizers() gave no optimizer. Return None to use the optimizer that train.optimizer names."
        )
    if any(isinstance(one, ReduceLROnPlateau) for one in schedulers) and not overrides(task, "after_validation"):
        raise UserError(
            "A ReduceLROnPlateau needs a score. Keep it in an attribute, and step it in the task's "
            'after_validation(self, step, scores), as in self.plateau.step(scores["validation/loss"]).'
        )
    scheduled = [scheduler.optimizer for scheduler in schedulers]
    if any(optimizer not in optimizers for optimizer in scheduled):
        raise UserError("The task's optimizers() gave a scheduler without its optimizer. Return both.")
    if any("initial_lr" in one.param_groups[0] and one not in scheduled for one in optimizers):
        raise UserError(
            "The task has a scheduler that cm6 wasn't given. Return (optimizer, scheduler). To switch from one "
            "scheduler to another, as SWA does, return a SequentialLR."
        )


def _named(given: Any, what: str, kind: Any) -> dict[str, Any]:
    if isinstance(given, Mapping) and "lr_scheduler" in given:
        raise UserError("The task's optimizers() gave a dict in Lightning's form. Return (optimizer, scheduler).")
    listed = given if isinstance(given, Sequence) else [given]
    named = dict(given) if isinstance(given, Mapping) else {f"{what}{number}": one for number, one in enumerate(listed)}
    if wrong := [type(one).__name__ for one in named.values() if not isinstance(one, kind)]:
        raise UserError(
            f"The task's optimizers() gave a {wrong[0]}, which is not a torch {what}. Return optimizers, or "
            "(optimizers, schedulers), each as one, a list or a dict."
        )
    return named
