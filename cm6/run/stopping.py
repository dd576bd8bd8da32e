"""Decides between steps, with the same answer on every process, whether to save and whether to stop."""

import os
import signal
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from datetime import datetime

from cm6 import job
from cm6.config.settings import RunSettings, TrainSettings, is_due
from cm6.run.trainer import Trainer
from cm6.signals import Signals
from cm6.store.folder import RunFolder, State

Validations = Mapping[int, Mapping[str, Mapping[str, float]]]  # by step and part

MEDDLING = (
    "The task's report changes a learning rate, an optimizer's settings, what is frozen, or an object with a "
    "state_dict, so the weights would depend on run.log_every. cm6 has undone that change. Make it in "
    "after_validation or after_step, which run on every process, and start a new run."
)


@dataclass(frozen=True)
class Stop:
    state: State
    reason: str
    from_outside: bool = False  # a pause that the settings didn't ask for
    is_for_the_job: bool = False  # Has the batch job asked for it?
    is_refusal: bool = False  # The launch is to fail, once the training so far is saved.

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
        # The same command goes on past run.stop_after_step, unless it is a requeue that has repeated it.
        self._passed_step = None if job.is_requeued() else trainer.step
        self._last_save = clock()

    def cast(self) -> None:
        trainer, now = self._trainer, self._clock()
        world, minutes = trainer.context.world, self._settings.checkpoint_minutes
        ballot = [
            self._signals.received,
            world.leader and os.access(self._stop_file, os.F_OK),
            trainer.state.deadline is not None and now >= trainer.state.deadline,
            minutes is not None and now - self._last_save >= 60 * minutes,
            trainer.report_has_meddled,
            job.has_sign("pause"),
        ]
        self._cast = now, world.begin_maximum(ballot)  # when, and how to count them

    def decide(self) -> Decision:
        now, count = self._cast
        signal_number, stop_file, too_late, time_to_save, has_meddled, job_ends = count()
        trainer = self._trainer
        settings, step = self._settings, trainer.step
        save = bool(time_to_save) or is_due(step, settings.checkpoint_every) or settings.is_milestone(step)
        validations, train = trainer.state.validations, trainer.context.settings
        save |= settings.keep_best and step in validations and best_step(validations, train) == step
        if save:
            self._last_save = now
        if step == trainer.context.plan.steps:
            return Decision(save, Stop("finished", "every planned step is done"))
        if has_meddled:
            return Decision(save, Stop("paused", "the task's report has changed how it trains", is_refusal=True))
        if step in validations and is_out_of_patience(validations, train):
            best = f"the best validation was at step {best_step(validations, train):,}, which best.pt holds"
            return Decision(save, Stop("finished", f"train.patience has run out: {best}"))
        if too_late and trainer.state.deadline is not None:
            return Decision(save, Stop("deadline", f"the deadline, {local_time(trainer.state.deadline)}, has passed"))
        if job_ends:
            return Decision(save, Stop("paused", "the job is about to end", from_outside=True, is_for_the_job=True))
        if signal_number:
            return Decision(save, Stop("paused", f"received {signal.Signals(signal_number).name}", from_outside=True))
        if stop_file:
            return Decision(save, Stop("paused", "found the stop file", from_outside=True))
        if step == settings.stop_after_step != self._passed_step:
            return Decision(save, Stop("paused", "reached run.stop_after_step"))
        return Decision(save, None)


def local_time(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time).astimezone().isoformat(timespec="seconds")


def best_step(validations: Validations, train: TrainSettings, among: Container[int] | None = None) -> int | None:
    """By the score of `train.monitor`, and the earliest of equals."""
    sign, name = -1 if train.monitor.startswith("-") else 1, train.monitored
    scores = {step: parts["all"][name] for step, parts in sorted(validations.items()) if name in parts.get("all", ())}
    steps = [step for step in scores if among is None or step in among]
    return min(steps, key=lambda step: sign * scores[step], default=None)


def is_out_of_patience(validations: Validations, train: TrainSettings) -> bool:
    best = best_step(validations, train) if train.patience else None
    return best is not None and sum(step > best for step in validations) >= (train.patience or 0)
