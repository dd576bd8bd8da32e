"""A task's own schedulers: when each moves, and whether one was written for epochs."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from cm6.data.plan import Plan
from cm6.errors import UserError

_PERIODS = "step_size", "T_max", "T_0"  # in the states of torch's schedulers


@dataclass(frozen=True)
class EveryPass:
    scheduler: LRScheduler


def every_pass(scheduler: LRScheduler) -> EveryPass:
    """For `Task.optimizers` to return a scheduler that is to move after each epoch, and not after each step."""
    return EveryPass(scheduler)


class Schedulers:
    def __init__(self, given: Mapping[str, LRScheduler | EveryPass], plan: Plan) -> None:
        self.by_name = {name: one.scheduler if isinstance(one, EveryPass) else one for name, one in given.items()}
        self._plan = plan
        # It is the task that steps a ReduceLROnPlateau, since that needs a score.
        moving = {name: one for name, one in self.by_name.items() if not isinstance(one, ReduceLROnPlateau)}
        self.by_pass = [one for name, one in moving.items() if isinstance(given[name], EveryPass)]
        self._by_step = [one for one in moving.values() if one not in self.by_pass]

    def end_step(self, step: int) -> None:
        for scheduler in self._by_step:
            scheduler.step()
        for scheduler in self.by_pass:
            for _ in range(self._plan.passes_done(step - 1), self._plan.passes_done(step)):
                scheduler.step()

    def refuse_those_for_epochs(self) -> None:
        """It moves them through the whole run, which the caller must undo."""
        steps = self._plan.steps
        passes = self._plan.passes_done(steps - 1) + 1
        for scheduler in self._by_step:
            lengths = _lengths(scheduler.state_dict())
            if short := [length for length in lengths if length <= passes and length < steps / 10 and passes > 1]:
                raise _for_epochs(scheduler, f"it counts to {short[0]:,} in a run of {steps:,} steps")
        highest = np.zeros((steps, len(self._by_step)))
        with warnings.catch_warnings(action="ignore"):  # that no optimizer has stepped
            for step, rates in enumerate(highest if self._by_step else (), 1):
                rates[:] = [max(float(group["lr"]) for group in one.optimizer.param_groups) for one in self._by_step]
                self.end_step(step)
        for scheduler, rates in zip(self._by_step, highest.T, strict=True):
            if (idle := np.mean(rates < rates.max() / 1000)) >= 0.9:
                raise _for_epochs(scheduler, f"its rate is under a thousandth of the peak for {idle:.0%} of the run")


def _lengths(state: dict[str, Any]) -> Iterator[int]:
    """The period or the last milestone of a scheduler, and of those that it is made of."""
    yield from (state[key] for key in _PERIODS if key in state)
    if milestones := state.get("milestones"):
        yield max(milestones)
    for inner in state.get("_schedulers", ()):
        yield from _lengths(inner)


def _for_epochs(scheduler: LRScheduler, sign: str) -> UserError:
    return UserError(
        f"The task's {type(scheduler).__name__} looks written for epochs, and cm6 would step it after every step: "
        f"{sign}. Return cm6.every_pass(scheduler) in its place, or give it its lengths in steps."
    )
