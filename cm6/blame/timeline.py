"""A run's steps from the last to the first, by exact replay, with no more of them on disk than a budget allows."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.utils.serialization import config as serialization

from cm6.checks.circumstances import known_differences
from cm6.errors import UserError
from cm6.feed.prefetch import Batch, Feeder
from cm6.hardware.randomness import RandomState
from cm6.run.replay import Replay
from cm6.step.backward import BackwardResult
from cm6.step.train_step import Midway
from cm6.store.checkpoint import Checkpoint, ModelParts, read_checkpoint
from cm6.store.nested import leaves, snapshot
from cm6.store.proof import Proof
from cm6.types import Array


class Moment(ModelParts):
    """The state before a step, with what the step's backward pass gave."""

    rank_rng: list[RandomState]
    gradients: dict[int, Tensor]  # before clipping, by the parameter's number
    total_weight: float | None


class Timeline:
    def __init__(self, again: Replay, end: Checkpoint, scratch: Path, budget: float) -> None:
        """`scratch` is a folder that only this process writes, and `budget` the bytes that it may hold."""
        self._again, self._folder, self._trainer = again, again.folder, again.trainer
        self._model = again.trainer.state.model
        self._norms, self._scratch = end["metrics"]["steps"]["gradient_norm"].tolist(), scratch
        self._ran_under = end["environment"], Proof.of(end).circumstances
        state = [end["model"], end["optimizer"], self._model.optimizers.parameters]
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
        checkpoint = read_checkpoint(self._folder.checkpoint(kept[-1]))
        self._model.restore(checkpoint, checkpoint["rank_rng"])
        self._replay(range(kept[-1] + 1, step))

    def backward(self, first: int, last: int) -> Iterator[tuple[Moment, Batch]]:
        with self._trainer.context.loader.with_waiting_worker() as loader:
            for steps, depth in reversed(self.stretches(first, last)):
                self.go_before(steps[0])
                yield from self._reversed(steps, depth, replace(self._trainer.feeder, loader=loader))

    def _reversed(self, steps: range, depth: int, feeder: Feeder) -> Iterator[tuple[Moment, Batch]]:
        stride = math.ceil(len(steps) ** (1 - 1 / depth))
        files = {step: self._scratch / f"{depth}-{step}.pt" for step in steps[::stride]}
        self._replay(range(steps[0], max(files) + 1), files)
        for step, file in reversed(files.items()):
            moment = torch.load(file, "cpu", weights_only=False, mmap=True)
            if stride == 1:
                with feeder.batches(step, step) as (batch,):
                    yield moment, batch
            else:
                self._model.restore(moment, moment["rank_rng"])
                yield from self._reversed(range(step, min(step + stride, steps.stop)), depth - 1, feeder)
            file.unlink()

    def _replay(self, steps: range, files: Mapping[int, Path] = {}) -> None:
        """The steps in `files` leave their Moment there."""
        started = 0.0

        def before(step: int) -> Midway | None:
            nonlocal started
            started, self.save_seconds = time.perf_counter(), 0
            return self._saving(files[step], step) if step in files else None

        for step, outcome in self._again.take(steps, before=before):
            if outcome.gradient_norm.item() != self._norms[step - 1]:
                self._refuse(step)
            self.step_seconds = time.perf_counter() - started - self.save_seconds
            self.tick()

    def _refuse(self, step: int) -> NoReturn:
        here = self._trainer.context.hardware.environment(), self._trainer.circumstances
        known = known_differences(*self._ran_under, *here)
        raise UserError(f"blame needs an exact replay, and step {step:,} gives another gradient. {known}.")

    def _saving(self, file: Path, step: int) -> Midway:
        """For the middle of that step, when only the buffers and the random states have moved on."""
        model = self._model
        buffers, random_states = snapshot(model.buffers.named()), [dict(one) for one in model.randomness.states]

        def save(result: BackwardResult) -> None:
            started = time.perf_counter()
            self._trainer.train_step.update.set_rates(step)
            parts, unused = model.live(), set(result.unused)
            used = ((number, one) for number, one in enumerate(model.optimizers.parameters) if one not in unused)
            moment: Moment = {
                **parts,
                "model": {name: buffers.get(name, tensor) for name, tensor in parts["model"].items()},
                "buffers": buffers,
                "rank_rng": random_states,
                "gradients": {number: one.grad for number, one in used if one.grad is not None},
                "total_weight": None if result.total_weight is None else result.total_weight.item(),
            }
            try:
                with serialization.patch({"save.compute_crc32": False}):  # type: ignore[attr-defined]
                    torch.save(moment, file)
            except RuntimeError as error:
                raise UserError(
                    f"Can't write {file}. Make room, or lower --disk, and run the same command again to resume."
                ) from error
            self.save_seconds = time.perf_counter() - started

        return save

    def reruns(self, first: int, sets: list[Array]) -> Iterator[None]:
        """For each set, the model has taken the run's steps without its states, from `first` on."""
        curriculum = self._trainer.context.curriculum
        self.go_before(first)
        start = snapshot((self._model.live(), self._model.randomness.states))
        for states in sets:
            self._model.restore(*start)
            ids = states if curriculum.withheld is None else np.union1d(states, curriculum.withheld)
            without = replace(curriculum, withheld=ids, withheld_from=0)
            for _ in self._again.take(range(first, len(self._norms) + 1), without):
                self.tick()
            yield
