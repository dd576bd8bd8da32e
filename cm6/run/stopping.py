"""Decides between steps, with the same answer on every process, whether to save and whether to stop."""

import os
import signal
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from datetime import datetime

from cm6.config.settings import RunSettings, is_due
from cm6.run.trainer import Trainer
from cm6.signals import Signals
from cm6.store.folder import RunFolder, State

Validations = Mapping[int, Mapping[str, Mapping[str, float]]]  # by step and part


@dataclass(frozen=True)
class Stop:
    state: State
    reason: str
    from_outside: bool = False  # a pause that the settings didn't ask for

    @property
    def ends_the_run(self) -> bool:
        return self.state != "paused"


@dataclass(frozen=True)
class Decision:
    save: bool
    stop: Stop | None


class StopVotes:
    """Signals and clocks differ between processes, so each casts a vote, and one vote carries it.

    The votes are cast once a step's gradient is exchanged, when the processes are level, and travel during its update.
    """

    def __init__(
        self, trainer: Trainer, folder: RunFolder, settings: RunSettings, signals: Signals, clock: Callable[[], float]
    ) -> None:
        self._trainer, self._settings, self._signals, self._clock = trainer, settings, signals, clock
        self._stop_file = str(folder.stop_file)
        self._first_step = trainer.step
        self._last_save = clock()

    def cast(self) -> None:
        trainer, now = self._trainer, self._clock()
        world, minutes = trainer.context.world, self._settings.checkpoint_minutes
        ballot = [
            self._signals.received,
            world.leader and os.access(self._stop_file, os.F_OK),
            trainer.state.deadline is not None and now >= trainer.state.deadline,
            minutes is not None and now - self._last_save >= 60 * minutes,
        ]
        self._cast = now, world.begin_maximum(ballot)  # when, and how to count them

    def decide(self) -> Decision:
        now, count = self._cast
        signal_number, stop_file, too_late, time_to_save = count()
        trainer = self._trainer
        settings, step = self._settings, trainer.step
        save = bool(time_to_save) or is_due(step, settings.checkpoint_every) or settings.is_milestone(step)
        save |= (
            settings.keep_best and step in trainer.state.validations and best_step(trainer.state.validations) == step
        )
        if save:
            self._last_save = now
        if step == trainer.context.plan.steps:
            return Decision(save, Stop("finished", "every planned step is done"))
        if step in trainer.state.validations and is_out_of_patience(
            trainer.state.validations, trainer.context.settings.patience
        ):
            best = f"the best validation was at step {best_step(trainer.state.validations):,}, which best.pt holds"
            return Decision(save, Stop("finished", f"train.patience has run out: {best}"))
        if too_late and trainer.state.deadline is not None:
            return Decision(save, Stop("deadline", f"the deadline, {local_time(trainer.state.deadline)}, has passed"))
        if signal_number:
            return Decision(save, Stop("paused", f"received {signal.Signals(signal_number).name}", from_outside=True))
        if stop_file:
            return Decision(save, Stop("paused", "found the stop file", from_outside=True))
        if step == settings.stop_after_step != self._first_step:
            return Decision(save, Stop("paused", "reached run.stop_after_step"))
        return Decision(save, None)


def local_time(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time).astimezone().isoformat(timespec="seconds")


def best_step(validations: Validations, among: Container[int] | None = None) -> int | None:
    """Of the lowest validation loss, and the earliest of equals."""
    steps = [step for step in sorted(validations) if validations[step] and (among is None or step in among)]
    return min(steps, key=lambda step: validations[step]["all"]["loss"], default=None)


def is_out_of_patience(validations: Validations, patience: int | None) -> bool:
    best = best_step(validations) if patience else None
    return best is not None and sum(step > best for step in validations) >= (patience or 0)
