"""Takes the step's own backward pass on one batch, on this process alone, and throws the gradient away."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from cm6.checks.leftovers import refusing_backward
from cm6.distributed.buffers import Buffers
from cm6.distributed.world import ALONE
from cm6.errors import UserError
from cm6.feed.prefetch import StepInputs
from cm6.hardware.randomness import RandomState
from cm6.step.backward import Backward, LaneResult
from cm6.step.forward import TaskRunner, TrainingForward
from cm6.step.lanes import LaneStates
from cm6.step.losses import BatchLosses


@dataclass(frozen=True)
class Rehearsed:
    lane: LaneResult
    has_gradient: bool  # Did any parameter get one?


def rehearse_backward(runner: TaskRunner, batch: Any, rows: int, state: RandomState, buffers: Buffers) -> Rehearsed:
    """The buffers change as in a step."""
    forward = TrainingForward(runner)
    with closing(_Discarding(forward)) as strategy:
        backward = Backward(forward, strategy, buffers, LaneStates(range(1), [state]), ALONE)
        (lane,) = backward(StepInputs.of_one_lane(batch, rows)).lanes
    return Rehearsed(lane, bool(strategy.reached or (runner.sharding and runner.sharding.reached)))


class _Discarding:
    """A strategy that adds nothing up. It notes which parameters get a gradient, and frees each gradient at once."""

    parameters: Sequence[nn.Parameter] = ()

    def __init__(self, module: TrainingForward) -> None:
        self.group = module.runner.shards_in
        self.reached: set[str] = set()
        self._module, self._hooks = module, ExitStack()

    def begin_lane(self, lane: int, has_rows: bool) -> None:
        pass

    def forward(self, lane: int, batch: Any, rows: int) -> BatchLosses | None:
        with refusing_backward(self._module.runner.task):
            losses = self._module.forward(batch, rows)
        for name, weight in self._module.runner.task.named_parameters():  # Only now do lazy layers have theirs.
            if weight.requires_grad and not is_lazy(weight):
                self._hooks.enter_context(weight.register_post_accumulate_grad_hook(partial(self._discard, name)))
        return losses

    def _discard(self, name: str, weight: Tensor) -> None:
        if name in self.reached:
            raise UserError(
                f"The task's {name} gets its gradient in several backward passes, which DDP can't exchange. "
                "Give torch's checkpoint use_reentrant=False."
            )
        self.reached.add(name)
        weight.grad = None

    def end_lane(self, lane: int) -> list[bool]:
        return []

    def finish(self, used: Sequence[int]) -> None:
        pass

    def close(self) -> None:
        self._hooks.close()
