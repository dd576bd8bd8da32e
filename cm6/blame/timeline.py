"""A run's steps from the last to the first, by exact replay, with no more of them on disk than a budget allows."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from torch.utils.serialization import config as serialization

from cm6.checks.circumstances import known_differences
from cm6.errors import UserError
from cm6.feed.prefetch import Batch
from cm6.run.replay import Replay
from cm6.store.checkpoint import Checkpoint, read_checkpoint
from cm6.store.nested import leaves, snapshot
from cm6.store.proof import Proof
from cm6.types import Array

# The state before a step, under a checkpoint's keys, with the step's `gradients` before clipping and `total_weight`.
Moment = dict[str, Any]


class Timeline:
    def __init__(self, again: Replay, end: Checkpoint, scratch: Path, budget: float) -> None:
        """`scratch` is a folder that only this process writes, and `budget` the bytes that it may hold."""
        self._folder, self._trainer, self._learner = again.folder, again.trainer, again.trainer.learner
        self._norms, self._scratch = end["metrics"]["steps"]["gradient_norm"].tolist(), scratch
        self._ran_under = end["environment"], Proof.of(end).circumstances
        state = [end["model"], end["optimizer"], self._learner.update.parameters]
        self._size = sum(leaf.nbytes for _, leaf in leaves(state) if isinstance(leaf, torch.Tensor)) + 2**16
        self._slots = budget // self._size
        self.tick: Callable[[], object] = lambda: None  # after each step that is replayed
        self.step_seconds = self.save_seconds = 0.0  # of the last one

    def stretches(self, first: int, last: int) -> list[tuple[range, int]]:
        """The steps between two kept checkpoints, each with how often those must be replayed."""
        edges = [first - 1, *(step for step in self._folder.checkpoint_steps() if first <= step < last), last]
        return [(steps, self._depth(len(steps))) for a, b in pairwise(edges) if (steps := range(a + 1, b + 1))]

    def _depth(self, steps: int) -> int:
        """A sweep keeps every step, or two keep √steps each, and so on."""
        needs = {depth: depth * math.ceil(steps ** (1 / depth)) for depth in range(1, 9)}
        if min(needs.values()) > self._slots:
            least = min(needs.values()) * self._size / 1e9
            raise UserError(f"blame needs {least:.2g} GB of disk for this run. Make room, or raise --disk.")
        return next(depth for depth, slots in needs.items() if slots <= self._slots)

    def go_before(self, step: int) -> None:
        if not (kept := [one for one in self._folder.checkpoint_steps() if one < step]):
            raise UserError(f"{self._folder.path} keeps no checkpoint before step {step:,}. Raise --from-step.")
        self._learner.restore(read_checkpoint(self._folder.checkpoint(kept[-1])))
        self._replay(range(kept[-1] + 1, step))

    def backward(self, first: int, last: int) -> Iterator[tuple[Moment, Batch]]:
        for steps, depth in reversed(self.stretches(first, last)):
            self.go_before(steps[0])
            yield from self._reversed(steps, depth)

    def _reversed(self, steps: range, depth: int) -> Iterator[tuple[Moment, Batch]]:
        stride, feeder = math.ceil(len(steps) ** (1 - 1 / depth)), self._trainer.feeder
        files = {step: self._scratch / f"{depth}-{step}.pt" for step in steps[::stride]}
        self._replay(range(steps[0], max(files) + 1), files)
        for step, file in reversed(files.items()):
            moment = torch.load(file, "cpu", weights_only=False, mmap=True)
            if stride == 1:
                with replace(feeder, loader=replace(feeder.loader, workers=0)).batches(step, step) as (batch,):
                    yield moment, batch
            else:
                self._learner.restore(moment)
                yield from self._reversed(range(step, min(step + stride, steps.stop)), depth - 1)
            file.unlink()

    def _replay(self, steps: range, files: dict[int, Path] = {}) -> None:  # noqa: B006
        trainer = self._trainer
        with trainer.feeder.batches(steps.start, steps.stop - 1) as batches:
            for batch in batches:
                scale, started, self.save_seconds = trainer.lr_scale(batch.step), time.perf_counter(), 0
                saving = [self._saving(files[batch.step], scale)] if batch.step in files else []
                if self._learner.step(batch, scale, *saving).gradient_norm.item() != self._norms[batch.step - 1]:
                    self._refuse(batch.step)
                self.step_seconds = time.perf_counter() - started - self.save_seconds
                self.tick()

    def _refuse(self, step: int) -> NoReturn:
        here = self._trainer.context.hardware.environment(), self._trainer.circumstances
        known = known_differences(*self._ran_under, *here)
        raise UserError(f"blame needs an exact replay, and step {step:,} gives another gradient. {known}.")

    def _saving(self, file: Path, lr_scale: float) -> Callable[[], None]:
        """For the middle of the step that follows, when only the buffers and the random states have moved on."""
        learner = self._learner
        buffers, random_states = snapshot(learner.buffers.named()), [dict(one) for one in learner.random_states]

        def save() -> None:
            started = time.perf_counter()
            learner.update.set_rates(lr_scale)
            state, unused, total = learner.state(), set(learner.unused), learner.total_weight
            state["model"] = {name: buffers.get(name, tensor) for name, tensor in state["model"].items()}
            gradients = {at: one.grad for at, one in enumerate(learner.update.parameters) if one not in unused}
            state |= {"buffers": buffers, "rank_rng": random_states, "gradients": gradients}
            try:
                with serialization.patch({"save.compute_crc32": False}):  # type: ignore[attr-defined]
                    torch.save(state | {"total_weight": None if total is None else total.item()}, file)
            except RuntimeError as error:
                raise UserError(
                    f"Can't write {file}. Make room, or lower --disk, and the command carries on."
                ) from error
            self.save_seconds = time.perf_counter() - started

        return save

    def reruns(self, first: int, sets: list[Array]) -> Iterator[None]:
        """For each set, the learner has taken the run's steps without its states, from `first` on."""
        trainer, learner = self._trainer, self._learner
        curriculum = trainer.context.curriculum
        self.go_before(first)
        start = snapshot(learner.state() | {"rank_rng": learner.random_states})
        for states in sets:
            learner.restore(start)
            ids = states if curriculum.withheld is None else np.union1d(states, curriculum.withheld)
            without = replace(curriculum, withheld=ids, withheld_from=0)
            with replace(trainer.feeder, curriculum=without).batches(first, len(self._norms)) as batches:
                for batch in batches:
                    learner.step(batch, trainer.lr_scale(batch.step))
                    self.tick()
            yield
