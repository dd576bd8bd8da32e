"""What blame is asked about: the mean loss on some samples, less that on a control if there is one."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cm6.blame.showing import Shown, shown_rows
from cm6.blame.walk.passes import Lanes, Passes
from cm6.distributed.dtensors import own_rows
from cm6.errors import UserError
from cm6.feed.batches import batch_hash, moved
from cm6.feed.loader import Loader
from cm6.feed.prefetch import StepInputs
from cm6.hardware.flags import differentiable_in_eval_mode
from cm6.hardware.randomness import CPU, Purpose, RandomState, seeded_state
from cm6.run.trainer import Trainer
from cm6.store.nested import quick_hash
from cm6.task import Losses, Task
from cm6.types import Rows

SHOWN = 6  # of a target's samples, on the page


@dataclass(frozen=True)
class Samples:
    sizes: Sequence[int]  # the rows of each batch
    load: Callable[[Sequence[int]], AbstractContextManager[Iterator[Any]]]  # the batches that have these numbers
    shown: Callable[[Task], list[Shown]]  # the first few, for the page
    loss: Callable[[Task, Any], Tensor | Losses] = Task.__call__


@dataclass(frozen=True)
class Target:
    about: str
    samples: Samples
    control: Samples | None = None
    is_validation: bool = False

    @property
    def terms(self) -> list[tuple[int, Samples]]:
        """Each with its sign."""
        return [(1, self.samples)] + ([(-1, self.control)] if self.control else [])

    def fingerprint(self) -> str:
        """By which another command knows the same target, on any hardware."""
        parts: list[Any] = []
        for _, samples in self.terms:
            numbers = sorted({0, len(samples.sizes) // 2, len(samples.sizes) - 1})
            with samples.load(numbers) as batches:
                parts += sum(samples.sizes), [batch_hash(moved(next(batches), CPU)) for _ in numbers]
        return quick_hash(parts)[:8]


def of_rows(loader: Loader, rows: Rows, size: int, about: str) -> Samples:
    """In batches of that size."""
    if not (count := min(map(len, rows.values()))):
        raise UserError(f"There is nothing to blame in {about}. Name some samples, text or games.")
    loader = loader if count > size else loader.on_one_worker()

    def load(numbers: Sequence[int]) -> AbstractContextManager[Iterator[Any]]:
        return loader.batches({name: one[at * size :][:size] for name, one in rows.items()} for at in numbers)

    sizes = [min(size, count - start) for start in range(0, count, size)]
    firsts = {name: array[:SHOWN] for name, array in rows.items()}
    return Samples(sizes, load, lambda task: shown_rows(task, loader, firsts))


class Scorer:
    """Scores targets with the model as it is, in eval mode. The batches are dealt out to the run's lanes."""

    def __init__(self, trainer: Trainer, parameters: Sequence[nn.Parameter]) -> None:
        """`parameters` are those that `gradient` is to be taken for, if any."""
        self._context, self._task = trainer.context, trainer.task
        self._passes = Passes(trainer, parameters, trainer.context.settings, None)

    def loss(self, target: Target) -> float:
        """NaN if its samples have no weight."""
        total = 0.0
        for sign, samples in target.terms:
            with self._rounds(samples) as rounds:
                loss, weight = self._sums(self._passes.losses(*one) for one in rounds)
            total += sign * loss / weight if weight else np.nan
        return total

    def gradient(self, target: Target) -> list[Tensor]:
        """This process's rows of it."""
        totals = [torch.zeros_like(own_rows(weight)) for weight in self._passes.parameters]

        def added(batch: StepInputs, random_states: list[RandomState]) -> Lanes:
            gradients, lanes = self._passes.gradient(batch, random_states)
            for part, gradient in zip(parts, gradients, strict=True):
                part += gradient
            return lanes

        for sign, samples in target.terms:
            parts = totals if sign > 0 else [torch.zeros_like(total) for total in totals]
            with self._rounds(samples) as rounds, differentiable_in_eval_mode(self._task):
                _, weight = self._sums(itertools.starmap(added, rounds))
            for total, part in zip(totals, parts, strict=True):
                part /= weight
                if sign < 0:
                    total -= part
        return totals

    def _sums(self, rounds: Iterable[Lanes]) -> tuple[float, float]:
        """Σ weight·loss and Σ weight, added in the order of the batches."""
        nothing = torch.zeros(2, dtype=torch.float64, device=self._context.hardware.device)
        own = [torch.stack([one.totals() if one else nothing for one in lanes]) for lanes in rounds]
        by_lane = self._context.world.by_lane(torch.stack(own, 1).tolist())
        loss, weight = np.sum(by_lane, (0, 1)).tolist()
        return loss, weight

    @contextmanager
    def _rounds(self, samples: Samples) -> Iterator[Iterator[tuple[StepInputs, list[RandomState]]]]:
        """In each round, every lane takes one batch, as long as there are any."""
        context, own = self._context, self._passes.lanes
        lanes, seed, device = context.settings.lanes, context.settings.seed, context.hardware.device
        firsts, count = range(0, len(samples.sizes), lanes), len(samples.sizes)

        def one_round(first: int) -> tuple[StepInputs, list[RandomState]]:
            numbers = [first + lane for lane in own]
            rows = [samples.sizes[number] if number < count else 0 for number in numbers]
            inputs, with_rows = [next(loaded) if size else None for size in rows], list(range(count - first)[:lanes])
            states = [seeded_state(seed, (Purpose.VALIDATION, number), device) for number in numbers]
            return StepInputs(0, 1, 1, with_rows, rows, inputs, None), states

        def weighted_loss(batch: Any) -> Losses:
            answer = samples.loss(self._task, batch)
            losses = answer if isinstance(answer, Losses) else Losses(answer)
            is_plain = losses.weights is None and losses.loss.ndim > 0  # One mean counts by its batch's rows.
            return Losses(losses.loss, torch.ones_like(losses.loss) if is_plain else losses.weights)

        mine = [first + lane for first in firsts for lane in own if first + lane < count]
        with samples.load([0, *mine]) as loaded, context.runner.evaluating():
            stand_in = next(loaded), samples.sizes[0]
            with self._passes.of(weighted_loss, stand_in):
                yield map(one_round, firsts)
