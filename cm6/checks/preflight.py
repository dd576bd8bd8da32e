"""Tries a task on a few rows before anything is written: to learn its traits, and to refuse one that can't be exact.

These checks leave no mark on the task, but that its lazy layers have learned their sizes.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from cm6.checks.hidden_state import Watch, fingerprints, settles_at_first_use
from cm6.checks.rehearsal import Rehearsed, rehearse_backward
from cm6.data.curriculum import Curriculum
from cm6.data.gather import first_fed, gather, short_steps
from cm6.data.plan import Plan
from cm6.distributed.buffers import Buffers
from cm6.distributed.dtensors import own_rows
from cm6.errors import UserError
from cm6.feed.batches import leaves_of
from cm6.feed.loader import Loader
from cm6.hardware.randomness import Purpose, RandomState, drawing_from, seeded_state
from cm6.step.forward import TaskRunner, TrainingForward, Traits
from cm6.step.losses import BatchLosses
from cm6.store.nested import content_hash
from cm6.task import Task, overrides
from cm6.types import Array

_ROWS = 8
_BATCHES = 16  # that may have no gradient before a task is refused
_DRAWS, _AUGMENT_DRAWS = 6, 64  # A task may mix its rows only now and then. `augment` alone costs little.


@dataclass(frozen=True)
class Preflight:
    runner: TaskRunner
    curriculum: Curriculum
    plan: Plan
    seed: int
    loader: Loader

    def traits(self) -> Traits:
        with self.loader.with_waiting_worker() as loader:
            return replace(self, loader=loader).check_task()

    def check_task(self) -> Traits:
        """With the loader as it is, which would start a worker for each batch unless one is waiting."""
        task = self.runner.task
        _check_parts(task)
        if not len(self._entries):
            raise UserError("train.without excludes every sample of the schedule, which leaves nothing to train on.")
        measures, weighted, answer = self._try_training()
        self._try_validating()
        interact = self._rows_interact() if task.rows_interact is None else task.rows_interact
        if interact:
            self._try_one_row()
        return Traits(measures, weighted, bool(interact), answer)

    @property
    def _size(self) -> int:
        return min(self.plan.settings.micro_batch, _ROWS)

    @cached_property
    def _entries(self) -> Array:
        return first_fed(self.curriculum, _BATCHES * _ROWS)

    def _rows_at(self, places: Array) -> Any:
        return self.loader.batch(gather(self.curriculum, self._entries.take(places, mode="wrap")).rows)

    def _random_state(self, number: int) -> RandomState:
        return seeded_state(self.seed, (Purpose.TRIAL, number), self.loader.device)

    @contextmanager
    def _occasion(self, number: int, buffers: Buffers | None = None) -> Iterator[None]:
        kept = (buffers or Buffers(self.runner.task)).kept()
        with kept, drawing_from(self._random_state(number), self.loader.device), self.runner.outside_a_step():
            try:
                yield
            except RuntimeError as error:
                kernel, found, _ = str(error).partition(" does not have a deterministic implementation")
                if not found:
                    raise
                raise UserError(
                    f"The task uses {kernel}, which has no deterministic kernel on this device, so the run could not "
                    "be exact. Compute that part with another operation, or on the CPU."
                ) from error

    def rehearse(self, number: int, size: int, buffers: Buffers | None = None) -> Rehearsed:
        """A forward and a backward pass on the batch of that number, which change nothing."""
        batch, buffers = self._rows_at(number * size + np.arange(size)), buffers or Buffers(self.runner.task)
        with self._occasion(number, buffers):
            return rehearse_backward(self.runner, batch, size, self._random_state(number), buffers)

    def keep_in_step(self) -> None:
        """For a sharded lane that has no rows."""
        self.rehearse(0, min(2, self._size))

    def _try_training(self) -> tuple[tuple[str, ...], bool, str]:
        """Two batches show what the task changes, and the second once more what it draws from elsewhere."""
        task, passes = self.runner.task, []
        watch, saved = Watch(fingerprints(task)), set(task.state_dict())
        lazy = [module for module in task.modules() if is_lazy(getattr(module, "running_mean", torch.empty(0)))]
        buffers = Buffers(task)  # One that the task makes as it runs is no part of these, and so must not change.
        for number in (0, 1, 1):
            found = self.rehearse(number, self._size, buffers)
            passes.append(
                (found.lane.measures, found.lane.weighted, content_hash(found.lane.values), found.has_gradient)
            )
            for module in lazy:
                module.reset_running_stats()  # type: ignore[operator]
            now = fingerprints(task)
            if changed := watch.complaint(now) if number else watch.complaint(now, settles_at_first_use):
                raise UserError(changed)
        if made := set(task.state_dict()) - saved:
            raise UserError(
                f"The task makes its {min(made)} only as it runs. Create it in __init__, with its final shape and type."
            )
        measures, weighted, answers, gradients = zip(*passes, strict=True)
        if answers[1] != answers[2]:
            raise UserError(
                "The task gave other losses for the same batch and random state, so the run could not be exact. It "
                "may have a random generator of its own: draw from torch's, NumPy's or Python's global one."
            )
        later = (self.rehearse(number, self._size).has_gradient for number in range(2, _BATCHES))
        if not (any(gradients) or any(later)):
            raise UserError(
                f"The task's loss gave no parameter a gradient in {_BATCHES} batches, so it would learn nothing. "
                "Look for detach, no_grad, item or argmax between the parameters and the loss."
            )
        return measures[0], any(weighted), answers[1]

    def _try_validating(self) -> None:
        """On the last batch, which may be a single row. Otherwise a fault in eval mode would show only after hours."""
        rows, micro_batch = self.curriculum.held_out()[0], self.plan.settings.micro_batch
        if count := min(map(len, rows.values())):
            size = min(_ROWS, count % micro_batch or micro_batch)
            last = self.loader.batch({name: array[-size:] for name, array in rows.items()})
            with self.runner.evaluating(), self._occasion(0):
                BatchLosses(self.runner(last), size)

    def _rows_interact(self) -> bool:
        """Does replacing every second row change the others' results, or the buffers?"""
        task, size, forward = self.runner.task, self._size, TrainingForward(self.runner)

        def augmented(batch: Any) -> Any:
            outputs = leaves_of(task.augment(batch))
            return [value[::2] for value in outputs if isinstance(value, Tensor) and value.shape[:1] == (size,)]

        def scored(batch: Any) -> Any:
            answer = forward(batch, size)
            return [value[::2] for value in (answer.objective, answer.values().T)], Buffers(task).named()

        if size == 1:
            return False
        if overrides(task, "augment") and self._feels_other_rows(augmented, _AUGMENT_DRAWS):
            return True
        with self._without_zeros():
            return self._feels_other_rows(scored, _DRAWS)

    def _feels_other_rows(self, function: Callable[[Any], Any], draws: int) -> bool:
        def result(number: int, places: Array) -> str:
            batch = self._rows_at(places)
            with self._occasion(number):
                return content_hash(function(batch))

        rows = np.arange(self._size)
        firsts = (number * self._size + rows for number in range(draws))
        pairs = ((first, first + rows % 2 * (self._size + 1)) for first in firsts)
        return any(result(number, first) != result(number, second) for number, (first, second) in enumerate(pairs))

    @contextmanager
    def _without_zeros(self) -> Iterator[None]:
        """A layer that starts at zero would hide all that comes before it."""
        trained = (own_rows(weight) for weight in self.runner.parameters() if weight.requires_grad)
        zeros = [weight for weight in trained if not weight.any()]
        kept = [weight.clone() for weight in zeros]
        with self._occasion(0):
            for weight in zeros:
                weight.normal_(std=0.1)
        yield
        for weight, value in zip(zeros, kept, strict=True):
            weight.copy_(value)

    def _try_one_row(self) -> None:
        """BatchNorm may refuse it, and the run would find that out at its very end."""
        if step := next((step for step, rows in short_steps(self.curriculum, self.plan) if 1 in rows), None):
            try:
                self.rehearse(0, 1)
            except Exception as error:  # Whatever it is, the task has just run on more rows.
                raise UserError(
                    f"Step {step:,} has a micro-batch of only one sample, on which the task fails: "
                    f"{str(error).rstrip('.')}. Set train.tail=drop if that is the last step, or choose another "
                    "train.micro_batch."
                ) from error


def _check_parts(task: Task) -> None:
    if not any(weight.requires_grad for weight in task.parameters()):
        raise UserError(f"{type(task).__name__} has no parameter to train. Assign its layers to attributes of self.")
    for name, module in task.named_modules():
        table = isinstance(module, nn.Embedding | nn.EmbeddingBag)
        if table and (module.sparse or module.max_norm is not None):
            raise UserError(
                f"The task's {name} has sparse or max_norm set, with which a run can't be exact. Leave those "
                "arguments out."
            )
        if isinstance(module, nn.SyncBatchNorm) and module.training:
            raise UserError(
                f"The task's {name} is a SyncBatchNorm, whose result would depend on the number of processes. Use "
                "BatchNorm, which sees the train.micro_batch samples of one micro-batch."
            )
    for name, value in task.state_dict().items():
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            raise UserError(f"The task's {name} is not a dense tensor, so it can't be stored. Make it a plain buffer.")
