"""The step's own backward pass for blame: with any loss, noting each lane's losses, and changing nothing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from cm6.config.settings import PlannedSettings
from cm6.distributed.dtensors import own_rows
from cm6.feed.batches import moved
from cm6.feed.prefetch import StepInputs
from cm6.hardware.randomness import RandomState, drawing_from
from cm6.run.trainer import Trainer
from cm6.step.backward import Backward
from cm6.step.forward import Loss, TaskRunner, TrainingForward, Traits
from cm6.step.lanes import LaneStates
from cm6.step.losses import BatchLosses
from cm6.step.train_step import choose_strategy

Lanes = list[BatchLosses | None]  # for each of this process's lanes. None if it has no rows
Occasion = Callable[[], AbstractContextManager[Any]]  # is entered for each lane's forward pass


class _Noting(TrainingForward):
    """With a `loss`, the batch isn't augmented."""

    def __init__(self, runner: TaskRunner, traits: Traits | None) -> None:
        super().__init__(runner, traits)
        self.loss: Loss | None = None
        self.lanes: Lanes = []
        self.occasion: Occasion = nullcontext

    def forward(self, batch: Any, rows: int) -> BatchLosses | None:
        with self.occasion():
            self.lanes.append(self.unnoted(batch, rows))
        return self.lanes[-1]

    def unnoted(self, batch: Any, rows: int) -> BatchLosses | None:
        if self.loss is None or not rows:
            return super().forward(batch, rows)
        return BatchLosses(self.runner(batch, self.loss), rows, self._weighted)


class Passes:
    """Every process calls its methods, within `in_fp32` and `of`. The results are the same on any number of them."""

    def __init__(
        self, trainer: Trainer, parameters: Sequence[nn.Parameter], settings: PlannedSettings, traits: Traits | None
    ) -> None:
        """Without `traits`, a gradient is that of Σ weight·loss ÷ `step_rows`, and isn't divided by the weights.

        Without `parameters`, there are only `losses`.
        """
        context = trainer.context
        self.parameters, self.lanes = parameters, context.world.own_lanes(settings.lanes)
        self._runner, self._buffers = context.runner, trainer.state.model.buffers
        self._forward, self._lane_states = _Noting(context.runner, traits), LaneStates(self.lanes, [])
        eager = settings.model_copy(update={"compile": False, "cuda_graphs": False})
        self._stand_in: tuple[Any, int] = None, 0
        if parameters:
            with self._all_trainable():
                summed = self._forward, parameters, eager, context.hardware, context.world, self._keep_in_step
                strategy = choose_strategy(*summed)
            self._backward = Backward(self._forward, strategy, self._buffers, self._lane_states, context.world)

    @contextmanager
    def of(self, loss: Loss | None, stand_in: tuple[Any, int]) -> Iterator[None]:
        """Passes with this loss, or that of training. `stand_in` is any batch that the loss takes, with its rows."""
        self._forward.loss, self._stand_in, sharding = loss, stand_in, self._runner.sharding
        if sharding:
            sharding.forget_order()
        with self._all_trainable():
            yield
        if sharding:
            sharding.forget_order()

    @contextmanager
    def _all_trainable(self) -> Iterator[None]:
        frozen = [weight for weight in self.parameters if not weight.requires_grad]
        for weight in frozen:
            weight.requires_grad_(True)
        yield
        for weight in frozen:
            weight.requires_grad_(False)

    def gradient(
        self, batch: StepInputs, random_states: Sequence[RandomState], occasion: Occasion = nullcontext
    ) -> tuple[list[Tensor], Lanes]:
        """This process's rows of each parameter's gradient, and its lanes' losses."""
        self._forward.lanes, self._forward.occasion = [], occasion
        self._lane_states.states = [dict(state) for state in random_states]
        with self._buffers.kept(), torch.enable_grad():
            self._backward(batch)
        gradients = [own_rows(weight.grad) for weight in self.parameters if weight.grad is not None]
        for weight in self.parameters:
            weight.grad = None
        return gradients, self._forward.lanes

    @torch.no_grad()
    def losses(
        self, batch: StepInputs, random_states: Sequence[RandomState], occasion: Occasion = nullcontext
    ) -> Lanes:
        """The forward half of `gradient`."""
        runner, self._forward.lanes, self._forward.occasion = self._runner, [], occasion
        for inputs, rows, state in zip(batch.inputs, batch.rows, random_states, strict=True):
            with self._buffers.kept(), drawing_from(dict(state), runner.device), runner.outside_a_step():
                self._forward(moved(inputs, runner.device), rows)
                if runner.sharding and not rows:
                    self._keep_in_step()
        return self._forward.lanes

    def _keep_in_step(self) -> None:
        """The other processes need this one's shards even when its lane has no rows."""
        batch, rows = self._stand_in
        if losses := self._forward.unnoted(moved(batch, self._runner.device), rows):
            losses.backward(rows)
