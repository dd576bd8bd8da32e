"""Tries a task on a few rows before anything is written: to learn its traits, and to refuse one that can't be exact.

These checks leave no mark on the task, but that its lazy layers have learned their sizes.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from cm6.bytecode import names_in_methods
from cm6.checks.hidden_state import Fingerprints, Watch, fingerprints, refusal, settles_at_first_use
from cm6.checks.leftovers import refusing_backward
from cm6.checks.loss_form import Scalar, form_of
from cm6.checks.rehearsal import Rehearsed, rehearse_backward
from cm6.checks.row_order import reorders
from cm6.checks.undoing import kept_values
from cm6.data.curriculum import Curriculum
from cm6.data.gather import first_fed, gather, short_steps
from cm6.data.plan import Plan
from cm6.distributed.buffers import Buffers
from cm6.distributed.dtensors import own_rows
from cm6.errors import UserError
from cm6.feed.batches import leaves_of
from cm6.feed.loader import Loader
from cm6.hardware.randomness import Purpose, RandomState, drawing_from, seeded_state
from cm6.model.objects import objects_of
from cm6.step.forward import Loss, TaskRunner, TrainingForward, Traits
from cm6.step.losses import BatchLosses
from cm6.store.nested import content_hash, quick_hash
from cm6.task import Task, is_dense, overrides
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
        task, has_own_step = self.runner.task, overrides(self.runner.task, "optimize")
        _check_parts(task)
        if not len(self._entries):
            raise UserError("train.without excludes every sample of the schedule, which leaves nothing to train on.")
        if has_own_step and not (overrides(task, "forward") or self.curriculum.manifest.validation_states):
            return Traits(("loss",), weighted=False, rows_interact=True, answer="")
        with kept_values(task, only_logs=True):
            traits = self._try_training(needs_gradient=not has_own_step)
            self._try_validating(traits)
            interact = traits.gives_a_mean or task.rows_interact
            interact = self._rows_interact() if interact is None else interact
            if self._may_reorder(interact) and not traits.gives_a_mean:
                traits = replace(traits, reorders=self.reorders())
            # A loss of the task's own step may first be called at any time, so it is never given padding.
            if interact := interact or traits.reorders or has_own_step:
                self._try_one_row()
        return replace(traits, rows_interact=interact)

    @property
    def _size(self) -> int:
        """What a task carries may have a place for each row of a lane."""
        micro_batch = self.plan.settings.micro_batch
        return micro_batch if self.runner.task.carried else min(micro_batch, _ROWS)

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
        drawing = drawing_from(self._random_state(number), self.loader.device)
        with kept, drawing, self.runner.outside_a_step(), naming_kernels():
            yield

    def rehearse(self, number: int, size: int, buffers: Buffers | None = None) -> Rehearsed:
        """A forward and a backward pass on the batch of that number, which change nothing."""
        batch, buffers = self._rows_at(number * size + np.arange(size)), buffers or Buffers(self.runner.task)
        with self._occasion(number, buffers):
            return rehearse_backward(self.runner, batch, size, self._random_state(number), buffers)

    def first_batch(self) -> tuple[Any, int]:
        """With its number of rows."""
        return self._rows_at(np.arange(size := min(2, self._size))), size

    def keep_in_step(self) -> None:
        """For a sharded lane that has no rows."""
        self.rehearse(0, min(2, self._size))

    def _fingerprints(self) -> Fingerprints:
        """With the objects that only the hooks may change, even if `forward` never reads them."""
        objects = objects_of(self.runner.task).items()
        states = {f"state of {name}": quick_hash(one.state_dict()) for name, one in objects}
        return fingerprints(self.runner.task) | states

    def _try_training(self, needs_gradient: bool) -> Traits:
        """Two batches show what the task changes, and the second once more what it draws from elsewhere."""
        task, passes = self.runner.task, list[Rehearsed]()
        watch, saved = Watch(self._fingerprints()), set(task.state_dict())
        lazy = [module for module in task.modules() if is_lazy(getattr(module, "running_mean", torch.empty(0)))]
        buffers = Buffers(task)  # One that the task makes as it runs is no part of these, and so must not change.
        for number in (0, 1, 1):
            passes.append(self.rehearse(number, self._size, buffers))
            for module in lazy:
                module.reset_running_stats()  # type: ignore[operator]
            now = self._fingerprints()
            if changed := watch.changed(now) if number else watch.changed(now, settles_at_first_use):
                raise UserError(refusal(changed))
        if made := set(task.state_dict()) - saved:
            raise UserError(
                f"The task makes its {min(made)} only as it runs. Create it in __init__, with its final shape and type."
            )
        lanes = [one.lane for one in passes]
        if (answer := content_hash(lanes[1].values)) != content_hash(lanes[2].values):
            raise UserError(
                refusal(sorted(watch.scratch))
                if watch.scratch
                else "The task gave other losses for the same batch and random state, so the run could not be exact. "
                "It may have a random generator of its own: draw from torch's, NumPy's or Python's global one."
            )
        later = (self.rehearse(number, self._size) for number in range(2, _BATCHES))
        if needs_gradient and not any(one.has_gradient for one in itertools.chain(passes, later)):
            raise UserError(
                f"The task's loss gave no parameter a gradient in {_BATCHES} batches, so it would learn nothing. "
                "Look for detach, no_grad, item or argmax between the parameters and the loss."
            )
        weighted, gives_a_mean = any(lane.weighted for lane in lanes), not all(lane.is_by_row for lane in lanes)
        return Traits(lanes[0].measures, weighted, False, answer, gives_a_mean, scratch=frozenset(watch.scratch))

    def _try_validating(self, traits: Traits) -> None:
        """On the last batch, which may be a single row. Otherwise a fault in eval mode would show only after hours."""
        rows = self.curriculum.held_out()[0]
        if not (count := min(map(len, rows.values()))):
            return
        batch_size = self.loader.form.validation_batch or self.plan.settings.micro_batch
        size = count % batch_size or batch_size
        size = size if self.runner.task.carried else min(_ROWS, size)
        last = self.loader.batch({name: array[-size:] for name, array in rows.items()})

        def after_scoring() -> Fingerprints:
            with self.runner.evaluating():
                BatchLosses(self.runner.scored(last, partial(self._occasion, 0)), size)
            return self._fingerprints()

        if changed := Watch(after_scoring(), scratch=traits.scratch).changed(after_scoring()):
            raise UserError(refusal(changed))

    def try_another_loss(self, loss: Loss) -> None:
        """One that the task's own step has asked for."""
        batch = self._rows_at(np.arange(self._size))
        with self._occasion(0), refusing_backward(self.runner.task):
            self.runner(self.runner.task.augment(batch), loss)

    def form_of_scalar(self, loss: Loss | None, bf16: bool) -> str | None:
        """In eval mode, in which BatchNorm and dropout don't get in the way."""

        def scalar_of(places: Sequence[int], state: int) -> Scalar:
            batch = self._rows_at(np.array(places))
            answer = self.runner.scored(batch, partial(self._occasion, state), loss)
            total, weight = BatchLosses(answer, len(places)).totals().tolist()
            return total / weight if weight else 0, weight

        with self.runner.evaluating():
            try:
                return form_of(scalar_of, self._size, rounding=0.03 if bf16 else 1e-4)
            except Exception:  # It may need larger batches, or training mode.
                return None

    def _may_reorder(self, interact: bool) -> bool:
        """If it does, its rows affect each other, though a few items of one length may not have shown that."""
        is_users = not type(self.runner.task).__module__.startswith("cm6.")
        return self._size > 1 and is_users and bool(interact or self.loader.form.collated or self.loader.form.batched)

    def reorders(self) -> bool:
        forward = TrainingForward(self.runner)

        def losses_at(entries: Array, number: int) -> Array:
            batch = self.loader.batch(gather(self.curriculum, entries).rows)
            with self._occasion(number):
                return forward(batch, len(entries)).values()[0].cpu().numpy()

        with self._without_zeros():
            return reorders(losses_at, self.curriculum, self.loader, self._size)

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
        with step_with_one_row(self.curriculum, self.plan) as step:
            if step:
                self.rehearse(0, 1)


@contextmanager
def step_with_one_row(curriculum: Curriculum, plan: Plan) -> Iterator[int | None]:
    """Gives the first step that has such a lane, if any has, and explains a failure of trying it."""
    step = next((step for step, rows in short_steps(curriculum, plan) if 1 in rows), None)
    try:
        yield step
    except Exception as error:  # Whatever it is, the task has just run on more rows.
        remedy = "Set train.tail=drop if that is an epoch's last step, or choose another train.micro_batch."
        if plan.listed is not None:
            remedy = "Give the DataLoader drop_last=True if that is an epoch's last step, or use fewer train.lanes."
        raise UserError(
            f"Step {step:,} has a micro-batch of only one sample, on which the task fails: "
            f"{str(error).rstrip('.')}. {remedy}"
        ) from error


@contextmanager
def naming_kernels() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        kernel, found, _ = str(error).partition(" does not have a deterministic implementation")
        if not found:
            raise
        raise UserError(
            f"The task uses {kernel}, which has no deterministic kernel on this device, so the run could not be "
            "exact. Compute that part with another operation, or on the CPU."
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
        if not isinstance(value, Tensor):
            raise UserError(f"The task's {name} is not a tensor, so it can't be stored. Keep its values in buffers.")
    if sparse := [name for name, weight in task.named_parameters() if not is_dense(weight)]:
        raise UserError(f"The task's {sparse[0]} is a sparse parameter. Make a parameter of its values alone.")
    if isinstance(task.carried, str) or not all(hasattr(task, name) for name in task.carried):
        raise UserError('The task\'s `carried` must name attributes that __init__ sets, as in carried = ("hidden",).')
    if in_hooks := set(task.carried) & names_in_methods([task], ("after_step", "after_validation")):
        raise UserError(
            f"Each lane has its own {min(in_hooks)}, so only forward can use it, and not after_step or "
            "after_validation. To begin afresh, as at a new epoch, let the batch tell forward so."
        )
