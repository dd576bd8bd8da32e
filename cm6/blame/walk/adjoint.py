"""The steady walk: from a target's gradient at the end of a run, back through its steps, to each sample's forecast.

The adjoint is what the target would gain from each weight, had that weight been larger at the present step. A step's
gradient moved the weights, so a token's forecast is how its loss changes along the adjoint, as the optimizer scales it.
The adjoint then changes by the step's curvature. The optimizer's scaling is held fixed, and a brake keeps the adjoint
from growing, so neither a tiny divisor in Adam nor a chaotic run can swamp the answer.
"""

import itertools
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cm6.blame.walk.averages import Averages
from cm6.blame.walk.credits import Credits
from cm6.blame.walk.curvature import Change, Curvature
from cm6.blame.walk.history import History
from cm6.blame.walk.scaling import Scaling
from cm6.blame.walk.statistics import batch_norms, statistics_loss
from cm6.distributed.dtensors import inner_products, own_rows, rows_of, spread_like
from cm6.feed.prefetch import Batch
from cm6.reruns.progress import Progress
from cm6.reruns.rerun import WorkFiles, size_of
from cm6.run.trainer import Trainer
from cm6.torch_private import add_each, copy_into
from cm6.types import Array

STATISTICS_STEPS = 8  # whose batches stand in for those that BatchNorm's running statistics are of

# The most that a step may take of the change that would shrink the adjoint most. Going further takes in one batch's
# noise, and hides samples that teach the same thing, since each could make up for the others. Two gradients have
# enough noise to hold the brake back by themselves.
_REACH = 0.1
# An average feeds the adjoint at every step, also along directions that training forgets at once. Those must fade
# sooner, and a step's credit is braked too.
_REACH_WITH_AVERAGES = 0.5


@dataclass(frozen=True)
class Adjoint:
    """This process's rows of it."""

    of_trained: list[Tensor]
    of_followers: dict[int, Tensor]  # those that the target reads, by their place among the `Averages`' followers


class Walk:
    """Every process calls its methods, within `in_fp32`."""

    def __init__(self, trainer: Trainer, scaling: Scaling, averages: Averages, curvature: Curvature) -> None:
        self._trainer, self._scaling, self._averages, self._curvature = trainer, scaling, averages, curvature
        self._shards_in, self._files = trainer.context.runner.shards_in, WorkFiles(trainer)
        self._groups = {place: number for number, group in enumerate(scaling.groups) for place in group.places}

    def start(self, gradient: list[Tensor], last_step: int) -> Adjoint:
        """From the target's gradient by the trained weights and then the followers. The model is at the run's end."""
        count = len(self._scaling.weights)
        of_trained, of_followers = gradient[:count], dict(enumerate(gradient[count:]))
        of_followers = {index: one for index, one in of_followers.items() if self._curvature.norm([one])}
        for index in of_followers:
            if index not in self._averages.leaders:
                self._averages.refuse(index)
        if batch_norms(self._trainer.task):
            if self._curvature.norm(of_trained):
                add_each(of_trained, self._through_statistics(of_trained, last_step))
            if of_followers:  # An average's statistics go with its weights as its leader's do.
                changes = self._through_statistics(self._at_leaders(of_followers), last_step)
                for index, one in of_followers.items():
                    one += changes[self._averages.leaders[index]]
        return Adjoint(of_trained, of_followers)

    def _at_leaders(self, of_followers: dict[int, Tensor]) -> list[Tensor]:
        totals = [torch.zeros_like(weight) for weight in self._curvature.weights]
        for index, one in of_followers.items():
            totals[self._averages.leaders[index]] += one
        return totals

    def _through_statistics(self, gradient: list[Tensor], last_step: int) -> list[Tensor]:
        steps, totals = range(last_step, 0, -1)[:STATISTICS_STEPS], [torch.zeros_like(one) for one in gradient]
        by_weight: dict[Tensor, Tensor] = dict(zip(self._scaling.weights, gradient, strict=True))
        with statistics_loss(self._trainer.task, by_weight) as loss, self._curvature.batches(steps, loss) as batches:
            for batch in batches:
                add_each(totals, self._curvature.gradient(batch), alpha=1 / len(steps))
        return totals

    def move_length(self, adjoint: Adjoint) -> float:
        """For the differences. The model and its optimizers are at the run's end."""
        direction = self._at_leaders(adjoint.of_followers)
        add_each(direction, adjoint.of_trained)
        self._scaling.mix_in_grams(grams := self._scaling.blank_grams(), 1)
        gains = self._scaling.placed(self._scaling.gains(grams))
        self._scale(direction, gains, direction)
        return self._curvature.length_along(direction)

    def _scale(self, tensors: list[Tensor], gains: dict[int, Tensor], out: list[Tensor]) -> None:
        for place, (tensor, result) in enumerate(zip(tensors, out, strict=True)):
            self._scaling.scaled(place, gains, tensor, result)

    def back_through(
        self, history: History, adjoint: Adjoint, length: float, file: Path, progress: Progress
    ) -> Credits:
        """It uses the adjoint up, leaves the model with other weights, and saves itself in `file` from time to time."""
        first, last = history.intervals[0].start, history.intervals[-1][-1]
        credits = Credits.none(self._trainer.context, range(first, last + 1))
        if saved := self._files.read(file):
            copy_into(self._own(adjoint), list(map(rows_of, self._owners(adjoint), saved["adjoint"])))
            progress.skip(self._curvature.cost * (last + 1 - saved["done"]))
            credits, last = credits.with_stored(saved["credits"]), saved["done"] - 1
        size = size_of(self._owners(adjoint))
        with self._curvature.batches(range(last, first - 1, -1)) as batches:
            for steps in (steps for steps in reversed(history.intervals) if steps.start <= last):
                weights, gains = self._enter(history, steps)
                for batch in itertools.islice(batches, min(steps[-1], last) + 1 - steps.start):
                    self._undo_averaging(adjoint, history.moves[batch.step - first])
                    self._undo_step(adjoint, batch, history, weights, gains, length, credits)
                    progress.advance("walking back through the run", self._curvature.cost)
                    if batch.step > first and self._files.is_due(size):
                        spread = list(map(spread_like, self._owners(adjoint), self._own(adjoint)))
                        self._files.write(file, {"done": batch.step, "adjoint": spread, "credits": credits.stored()})
        return credits

    def _own(self, adjoint: Adjoint) -> list[Tensor]:
        return [*adjoint.of_trained, *adjoint.of_followers.values()]

    def _owners(self, adjoint: Adjoint) -> list[Tensor]:
        return [*self._scaling.weights, *(self._averages.followers[index] for index in adjoint.of_followers)]

    def _enter(self, history: History, steps: range) -> tuple[list[Tensor], dict[int, Tensor]]:
        """Give the model that interval's followers and buffers, and return its trained weights and its gains."""
        kept = history.weights(steps)
        for follower, value in zip(self._averages.followers, kept["followers"], strict=True):
            own_rows(follower).copy_(rows_of(follower, value))
        self._trainer.state.model.buffers.restore(kept["buffers"])
        return list(map(rows_of, self._scaling.weights, kept["trained"])), self._scaling.placed(history.gains(steps))

    def _undo_averaging(self, adjoint: Adjoint, moves: Tensor) -> None:
        for index, one in adjoint.of_followers.items():
            share = float(moves[index, 0])
            adjoint.of_trained[self._averages.leaders[index]].add_(one, alpha=share)
            one *= 1 - share

    def _undo_step(
        self,
        whole_adjoint: Adjoint,
        batch: Batch,
        history: History,
        weights: list[Tensor],
        gains: dict[int, Tensor],
        length: float,
        credits: Credits,
    ) -> None:
        adjoint, is_averaged = whole_adjoint.of_trained, bool(whole_adjoint.of_followers)
        index, places, live = batch.step - history.intervals[0].start, range(len(adjoint)), self._curvature.weights
        factors, clip = history.factors, history.clips[index]
        rates, decays = self._by_weight(factors.rates[index]), self._by_weight(factors.decays[index])
        penalties = self._by_weight(factors.penalties[index])

        def move() -> None:
            self._scale(adjoint, gains, live)
            move_along_scaled()

        def move_along_scaled() -> None:
            for place in places:
                torch.add(weights[place], live[place], alpha=-stride * clip * rates[place], out=live[place])

        # The model's own tensors hold what is worked out on the way, which saves a copy of the weights.
        self._scale(adjoint, gains, live)
        size = clip * self._inner(live, live, rates**2) ** 0.5
        shrinking = {place: live[place] * (rates[place] * penalties[place]) for place in places if penalties[place]}
        if size and batch.lanes_with_rows:
            stride = length / size
            move_along_scaled()
            generators = history.generators[index] if len(history.generators) else None
            change = self._curvature.change(batch, weights, move, generators)
            reach = 1 if not change.by_logits else _REACH_WITH_AVERAGES if is_averaged else _REACH
            brake = min(reach * self._shrinks_most(adjoint, change, gains, rates) * stride, 1)
            credits.add(batch, change, -(brake if is_averaged else 1) / stride)
            add_each(adjoint, change.gradient, alpha=brake / stride)
        for place, amount in shrinking.items():
            adjoint[place] -= amount
        for place in (place for place in places if decays[place]):
            adjoint[place] *= 1 - decays[place]

    def _shrinks_most(self, adjoint: list[Tensor], change: Change, gains: dict[int, Tensor], rates: Array) -> float:
        """The multiple of the gradient's change that would shrink the adjoint most, or 0 if none would."""
        self._scale(change.gradient, gains, scaled := self._curvature.weights)
        along, square = self._inner(adjoint, scaled, rates), self._inner(change.gradient, scaled, rates)
        return -along / square if along < 0 < square else 0

    def _by_weight(self, by_group: Tensor) -> Array:
        """A weight that no optimizer holds gets 0."""
        numbers = [self._groups.get(place, -1) for place in range(len(self._scaling.weights))]
        return np.append(by_group.numpy(), 0)[numbers]

    def _inner(self, firsts: list[Tensor], seconds: list[Tensor], factors: Array) -> float:
        return float(inner_products(firsts, seconds, self._shards_in).cpu().numpy() @ factors)
