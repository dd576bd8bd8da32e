"""How one step's losses and gradient change when its weights move a little. The walk asks this of every step."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cm6.blame.walk.logits import Logits, is_sum_of_cross_entropies
from cm6.blame.walk.passes import Lanes, Passes
from cm6.blame.walk.trial import try_task
from cm6.data.plan import Plan
from cm6.distributed.dtensors import inner_products, own_rows
from cm6.errors import UserError
from cm6.feed.prefetch import Batch, StepInputs
from cm6.hardware.randomness import Purpose, RandomState, generator_of, seeded_state
from cm6.run.trainer import Trainer
from cm6.step.forward import Loss
from cm6.torch_private import add_each, copy_into

# Of a move, as a share of the weights' norm, in the order in which they are tried. Two gradients want the longest that
# will do, since a short one crosses few of a ReLU's kinks, and each of those then counts for too much.
_LENGTHS_FOR_LOGITS = 3e-4, 3e-5, 3e-3, 3e-6, 3e-2
_LENGTHS_FOR_GRADIENTS = 3e-2, 3e-3, 3e-4, 3e-5, 3e-6

_GOOD_ERROR, _WORST_ERROR = 0.05, 0.3  # between the slopes over a move and over twice that move


@dataclass(frozen=True)
class Change:
    gradient: list[Tensor]  # this process's rows
    before: Lanes
    after: Lanes
    by_logits: bool  # Is the gradient a Gauss-Newton product?
    slope: Callable[[], float] | None = None  # of the step's loss along the move, by its gradient. It moves the model.


class Curvature:
    """Its passes run within `in_fp32`."""

    def __init__(self, trainer: Trainer) -> None:
        context, self._trainer = trainer.context, trainer
        self._runner, self._seed = context.runner, context.settings.seed
        self._shards_in = context.runner.shards_in
        trial, parameters = try_task(trainer), trainer.optimizers.parameters
        self._settings, self._trial = trial.settings, (trial.batch, trial.rows)
        self._passes = Passes(trainer, parameters, trial.settings, context.traits)
        self._logits = Logits() if trial.knows_logits else None
        self.weights = list(map(own_rows, parameters))  # They share the model's memory.

    @property
    def cost(self) -> float:
        """Of a step, in steps of training."""
        return 1.6 if self._logits else 2.2

    def norm(self, tensors: Sequence[Tensor]) -> float:
        return math.sqrt(inner_products(tensors, tensors, self._shards_in).sum())

    @contextmanager
    def batches(self, steps: range, loss: Loss | None = None) -> Iterator[Iterator[Batch]]:
        """For passes with that loss, or the one of training."""
        plan = Plan.of(self._trainer.context.curriculum, self._settings)
        feeder = replace(self._trainer.feeder, plan=plan, lanes=self._passes.lanes)
        with feeder.batches_of(steps) as batches, self._passes.of(loss, self._trial):
            yield batches

    def gradient(self, batch: Batch) -> list[Tensor]:
        return self._passes.gradient(batch, self._random_states(batch.step))[0]

    def change(
        self, batch: Batch, weights: list[Tensor], move: Callable[[], None], generators: Tensor | None
    ) -> Change:
        """From these weights to those that `move` gives the model, which it has now. It is left with the first.

        Both passes draw the same dropout. With the `generators` of the run's lanes, it may be the run's own.
        """
        passes, random_states = self._passes, self._random_states(batch.step)
        if generators is not None and len(generators) == self._settings.lanes:
            for state, lane in zip(random_states, passes.lanes, strict=True):
                state[generator_of(self._runner.device)] = generators[lane].clone()
        if self._logits:
            after = passes.losses(batch, random_states, self._logits.keeping)
            copy_into(self.weights, weights)
            gradient, before = passes.gradient(batch, random_states, self._logits.comparing)
            # A task may add another term to its loss in some batches only.
            has_more = not all(is_sum_of_cross_entropies(lane.objective) for lane in before if lane)
            if not self._trainer.context.world.begin_maximum([has_more])()[0]:
                return Change(gradient, before, after, by_logits=True)
            move()
        gradient, after = passes.gradient(batch, random_states)
        copy_into(self.weights, weights)
        unmoved, before = passes.gradient(batch, random_states)
        add_each(gradient, unmoved, alpha=-1)

        def slope() -> float:
            move()
            add_each(self.weights, weights, alpha=-1)
            return float(inner_products(unmoved, self.weights, self._shards_in).sum())

        return Change(gradient, before, after, by_logits=False, slope=slope)

    def _random_states(self, step: int) -> list[RandomState]:
        """If the run seeds its lanes at each step, these are its own."""
        keys = ((Purpose.STEP, step - 1, lane) for lane in self._passes.lanes)
        return [seeded_state(self._seed, key, self._runner.device) for key in keys]

    def length_along(self, direction: list[Tensor]) -> float:
        """Of a move that is long enough for fp32 and short enough to be straight. The model keeps its weights."""
        weights, inputs = [weight.clone() for weight in self.weights], StepInputs.of_one_lane(*self._trial)
        lengths = _LENGTHS_FOR_LOGITS if self._logits else _LENGTHS_FOR_GRADIENTS
        scale, size = self.norm(weights) or 1, self.norm(direction) or 1
        state = seeded_state(self._seed, (Purpose.TRIAL, 0), self._runner.device)

        def losses_at(length: float) -> Tensor:
            for live, weight, way in zip(self.weights, weights, direction, strict=True):
                torch.add(weight, way, alpha=length / size, out=live)
            (losses,) = self._passes.losses(inputs, [state])
            assert losses
            shares = losses.shares(1, None)
            return torch.where(shares == 0, 0, losses.objective.double() * shares)

        with self._passes.of(None, self._trial):
            here, errors = losses_at(0), {}
            for length in (scale * share for share in lengths):
                once, twice = losses_at(length) - here, losses_at(2 * length) - here
                error = ((twice / 2 - once).norm() / once.norm()).nan_to_num(math.inf if twice.any() else 0, math.inf)
                errors[length] = self._trainer.context.world.from_leader(error.item)
                if errors[length] < _GOOD_ERROR:
                    break
        copy_into(self.weights, weights)
        if min(errors.values()) > _WORST_ERROR:
            raise UserError(
                "The task's losses don't change smoothly with its weights, even in fp32, and blame needs their slopes. "
                "Look for a cast to bf16 or fp16, an autocast or a rounding in the task's own code."
            )
        return min(errors, key=errors.__getitem__)
