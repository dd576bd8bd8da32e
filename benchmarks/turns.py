"""Lets cm6's whole loop and its rivals take turns in the same processes. Only cm6 has deterministic algorithms on."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any
from unittest.mock import patch

import torch

from cm6.checks.flops import peak_flops
from cm6.config.settings import Config
from cm6.run.checkpointer import Checkpointer
from cm6.run.context import RunContext
from cm6.run.loop import train
from cm6.run.reporter import Reporter
from cm6.run.resume import begin, find_start
from cm6.run.stopping import Decision, StopVotes
from cm6.run.trainer import Trainer
from cm6.run.watching import Watcher
from cm6.signals import Signals
from cm6.store.folder import RunFolder
from cm6.tables import table

Rivals = dict[str, Callable[[], None]]  # Each takes one step.

FIRST_TURN = 25  # After a warm-up. A turn never ends on a save, whose background work would slow a rival.
OURS = "cm6's whole loop"


class Turns(StopVotes):
    """Lets the rivals run between two of cm6's steps, and keeps everyone's time."""

    def __init__(self, trainer: Trainer, folder: RunFolder, config: Config, rivals: Rivals, steps: int) -> None:
        super().__init__(trainer, folder, config.run, Signals(), time.time)
        self._rivals, self._steps, self._since = rivals, steps, 0.0
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.vote_seconds = self.dashboard_seconds = 0.0

    def cast(self) -> None:
        with self._voting():
            super().cast()

    @contextmanager
    def _voting(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        if self._trainer.step > FIRST_TURN:
            self.vote_seconds += time.perf_counter() - started

    def decide(self) -> Decision:
        with self._voting():
            decision = super().decide()
        step = self._trainer.step
        if step >= FIRST_TURN and (step - FIRST_TURN) % self._steps == 0:
            self._end_turn(OURS)
            torch.use_deterministic_algorithms(False)
            for name, rival in self._rivals.items():
                for _ in range(self._steps):
                    rival()
                self._end_turn(name)
            torch.use_deterministic_algorithms(True)
        return decision

    def _end_turn(self, name: str) -> None:
        if self._trainer.context.hardware.device.type == "cuda":
            torch.cuda.synchronize()
        self._trainer.context.world.begin_maximum([0])()  # A turn ends with its slowest process.
        if self._trainer.step > FIRST_TURN:
            self.seconds[name].append(time.perf_counter() - self._since)
        if self._settings.workers:
            time.sleep(0.2)  # They would finish loading ahead in the next one's time.
        self._since = time.perf_counter()


def turn_settings(turns: int, steps: int) -> list[str]:
    """cm6 saves every 250 steps, and neither validates nor probes."""
    last = FIRST_TURN + steps * turns
    return [f"run.stop_after_step={last}", "run.checkpoint_every=250", "run.validate_every=", "run.probe_every="]


@contextmanager
def _timing_the_dashboard(turns: Turns) -> Iterator[None]:
    """With its first events and its pictures, but not the means that `Task.report` needs in any case."""

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            started, result = time.perf_counter(), method(*arguments, **keywords)
            turns.dashboard_seconds += time.perf_counter() - started
            return result

        return call

    with ExitStack() as patches:
        for name in ("__init__", "add", "plot_training", "plot_scores", "draw"):
            patches.enter_context(patch.object(Watcher, name, timed(getattr(Watcher, name))))
        yield


def take_turns(
    context: RunContext, config: Config, folder: RunFolder, rivals: Callable[[], Rivals], steps: int
) -> Turns:
    """`folder` is this process's own."""
    with folder.locked():
        trainer, resume_check = begin(context, start := find_start(context, folder, None), None, time.time())
        turns = Turns(trainer, folder, config, rivals(), steps)
        with (
            _timing_the_dashboard(turns),
            closing(Reporter(trainer, folder, config.run)) as seen,
            closing(Checkpointer(trainer, folder, seen, start, resume_check, config)) as checkpointer,
        ):
            train(trainer, seen, checkpointer, turns)
    return turns


def speed_table(context: RunContext, steps: int, seconds: dict[str, list[float]]) -> str:
    speeds = {name: context.plan.step_size * steps * len(turns) / sum(turns) for name, turns in seconds.items()}
    ours, peak = next(iter(speeds.values())), peak_flops(context.hardware, context.world)
    flops = context.row_flops or 0
    rows = [
        (name, round(speed), f"{ours / speed:.3f}", f"{flops * speed / peak:.1%}" if peak else "-")
        for name, speed in speeds.items()
    ]
    where = f"{context.world.size} process(es) over {context.hardware.gradient_backend}"
    return table(rows, (where, "rows a second", "cm6's ratio to it", "MFU"))
