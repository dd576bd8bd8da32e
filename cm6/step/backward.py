"""The first operation of a step: run the task's loss on every lane, and leave the step's gradient in each `.grad`."""

import operator
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cm6.distributed.buffers import Buffers, StepBuffers
from cm6.distributed.dtensors import own_rows
from cm6.distributed.guard import refusing_collectives
from cm6.distributed.strategy import Strategy
from cm6.distributed.world import World
from cm6.feed.batches import moved
from cm6.feed.prefetch import StepInputs
from cm6.hardware.randomness import drawing_from
from cm6.step.forward import TrainingForward
from cm6.step.lanes import LaneStates, carrying
from cm6.step.losses import BatchLosses
from cm6.torch_private import scale_each


@dataclass(frozen=True)
class LaneResult:
    measures: tuple[str, ...]  # the loss and the task's metrics
    values: Tensor  # `BatchLosses.values`, on the device
    is_by_row: bool

    @property
    def weighted(self) -> bool:
        return len(self.values) > len(self.measures)


@dataclass(frozen=True)
class BackwardResult:
    lanes: list[LaneResult]  # for those of this process that had rows
    unused: list[nn.Parameter]  # by every lane of the step. Their gradient is zeros
    total_weight: Tensor | None  # the step's Σ weight, if the task gives weights
    loss: Tensor | None  # what was differentiated, if the forward pass adds that up


class Backward:
    """Nothing here reads a value back from the device, so the host never waits for it."""

    def __init__(
        self,
        forward: TrainingForward,
        strategy: Strategy,
        buffers: Buffers,
        lane_states: LaneStates,
        world: World,
        cuda_graphs: bool = False,
    ) -> None:
        self._total_weight, self._total_loss = forward.total_weight, forward.total_loss
        self._task, self._device = forward.runner.task, forward.runner.device
        self.strategy, self._buffers, self._lane_states, self._world = strategy, buffers, lane_states, world
        self._lanes, self._places = lane_states.lanes, world.places(len(lane_states.lanes) * world.size)
        self._buffer_group, self._cuda_graphs = strategy.group if world.size > 1 else None, cuda_graphs

    def __call__(self, batch: StepInputs) -> BackwardResult:
        strategy = self.strategy
        marks = None if batch.marks is None else batch.marks.to(self._device, non_blocking=True)
        buffers = StepBuffers(self._buffers, batch.lanes_with_rows, self._lanes, self._places, self._buffer_group)
        results, used = [], list[bool]()
        # Handing a backward pass over to a GPU's own thread would take time.
        with refusing_collectives(but=strategy.group), torch.autograd.set_multithreading_enabled(False):
            for index, lane in enumerate(self._lanes):
                strategy.begin_lane(lane, bool(batch.rows[index]))
                if result := self._run_lane(index, batch, None if marks is None else marks[index, : batch.rows[index]]):
                    results.append(result)
                used_by_lane = strategy.end_lane(lane)
                used = used or [False] * len(used_by_lane)
                if lane in batch.lanes_with_rows or not batch.lanes_with_rows:  # Padding alone doesn't count as a use.
                    used = list(map(operator.or_, used, used_by_lane))
                buffers.end_lane(lane)
        agreed = self._agree(buffers, used)
        strategy.finish(agreed)
        if (total_weight := self._total_weight.grad) is not None:
            self._divide_by_weights(total_weight, batch.fed_rows)
        flagged = zip(strategy.parameters, agreed, strict=False)
        unused = [weight for weight, flag in flagged if not flag and weight.grad is not None]
        return BackwardResult(results, unused, total_weight, self._total_loss.grad)

    def _run_lane(self, index: int, batch: StepInputs, marks: Tensor | None) -> LaneResult | None:
        lane, state = self._lanes[index], self._lane_states.states[index]
        inputs = moved(batch.inputs[index], self._device)
        carried = carrying(self._task, state, self._device) if self._task.carried else nullcontext()
        with drawing_from(state, self._device), carried:
            if self._cuda_graphs:  # Only then, because it imports all of Inductor.
                torch.compiler.cudagraph_mark_step_begin()
            losses: BatchLosses | None = self.strategy.forward(lane, inputs, batch.rows[index])
            if losses:
                self._count_weights(losses, marks)
                losses.backward(batch.step_rows, marks)
                if self._total_loss.requires_grad:
                    self._total_loss.grad = losses.share_of_the_step(batch.step_rows, marks)
        return LaneResult(losses.measures, losses.values(), losses.is_by_row) if losses else None

    def _count_weights(self, losses: BatchLosses, marks: Tensor | None) -> None:
        if self._total_weight.requires_grad and (weights := losses.row_weights) is not None:
            torch.autograd.backward(self._total_weight, (weights if marks is None else weights * marks).sum())

    def _divide_by_weights(self, total: Tensor, fed_rows: int) -> None:
        """By the mean weight of a fed row. The lanes have already divided by the step's rows."""
        summed = *self.strategy.parameters, self._total_loss
        gradients = [own_rows(weight.grad) for weight in summed if weight.grad is not None]
        scale_each(gradients, torch.where(total > 0, fed_rows / total.double(), 0).float())

    def _agree(self, buffers: StepBuffers, used: list[bool]) -> Sequence[int]:
        """Give every process the step's buffers, and return what any lane has used."""
        flags = self._world.begin_maximum([*used, *buffers.rebound])
        if all(used) and not buffers.rebound:  # No other process could add anything, so there is no need to wait.
            return used
        finish_buffers, agreed = buffers.begin_sharing(), flags()
        finish_buffers(agreed[len(used) :])
        return agreed[: len(used)]
