"""`cm6.Step`: the two operations of a step, for a task that writes its own `optimize`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from cm6.distributed.guard import cm6s_own_collectives
from cm6.errors import UserError
from cm6.feed.batches import mapped, moved
from cm6.feed.prefetch import StepInputs
from cm6.hardware.randomness import drawing_apart
from cm6.step.backward import BackwardResult
from cm6.step.forward import FORWARD, Loss, TaskRunner, TrainingForward, Traits
from cm6.step.losses import BatchLosses, require_name
from cm6.step.update import Update
from cm6.task import overrides
from cm6.torch_private import add_each
from cm6.users_code import in_users_code

BackwardPass = Callable[[StepInputs], BackwardResult]


class AnyLoss(TrainingForward):
    """The training forward pass with the `loss` that a step asks for. A lane's batch is augmented once in a step."""

    def __init__(self, runner: TaskRunner, traits: Traits, compiled: Mapping[int, Callable[[Any], Any]]) -> None:
        super().__init__(runner, traits, compiled)
        self.total_weight.requires_grad_()
        self.total_loss.requires_grad_()
        self._loss: Loss | None = None
        self._augmented: list[Any] = []  # for each of this process's lanes that has rows
        self._lanes_done = 0

    def begin_step(self) -> None:
        self._augmented = []

    def begin_pass(self, loss: Loss | None, name: str) -> None:
        self._loss, self.loss_name, self._lanes_done = None if name == FORWARD else loss, name, 0

    def augmented(self, batch: Any) -> Any:
        if not overrides(self.runner.task, "augment"):
            return batch
        self._lanes_done += 1
        if self._lanes_done <= len(self._augmented):
            return moved(self._augmented[self._lanes_done - 1], self.runner.device)  # A loss may change its batch.
        batch = super().augmented(batch)
        self._augmented.append(mapped(lambda leaf: leaf.detach().clone() if isinstance(leaf, Tensor) else leaf, batch))
        return batch

    def forward(self, batch: Any, rows: int) -> BatchLosses | None:
        if self._loss is None or not rows:
            return super().forward(batch, rows)
        with in_users_code():
            answer = self.runner(self.augmented(batch), self._loss)
        return BatchLosses(answer, rows, weighted=True)  # Any one lane may be the first to give weights.


@dataclass
class Done:
    """What a task's own step has done so far."""

    firsts: dict[str, BackwardResult] = field(default_factory=dict)  # the first result of each loss, by name
    losses: dict[str, Loss | None] = field(default_factory=dict)  # and its function, or None for `forward`
    norms: list[Tensor] = field(default_factory=list)  # of each gradient that was applied

    @property
    def leaves_a_gradient(self) -> bool:
        return bool(self.firsts and not self.norms)


class Step:
    """What `Task.optimize` is given. Its code runs on every process, with the same values."""

    number: int  # from 1
    optimizers: Any  # what `Task.optimizers` returned, without the schedulers

    def __init__(
        self, batch: StepInputs, forward: AnyLoss, backward: BackwardPass, update: Update, done: Done, before: Done
    ) -> None:
        """It notes its work in `done`. `before` is that of the step before."""
        self.number, self.optimizers = batch.step, update.optimizers.as_given
        self._batch, self._forward, self._backward, self._update = batch, forward, backward, update
        self._done, self._follows_no_update = done, before.leaves_a_gradient
        forward.begin_step()

    def backward(self, loss: Loss | None = None, accumulate: bool = False) -> Tensor:
        """Run `loss(batch)`, by default `forward`, on every lane, and set each `.grad` to the step's gradient.

        A parameter that no lane used gets None. With `accumulate`, the gradient is added to what is there. The result
        is the quantity that was differentiated, the same on every process.
        """
        if accumulate and self._follows_no_update and not self._done.firsts:
            raise UserError(
                "step.backward(accumulate=True) can't add to the gradient of an earlier step, which no checkpoint "
                "holds. To accumulate over more samples, raise train.lanes or the batch size."
            )
        runner = self._forward.runner
        name = FORWARD if loss in (None, runner.task, runner.task.forward) else _name_of(loss)
        earlier = {one: one.grad for one in runner.parameters() if one.grad is not None} if accumulate else {}
        self._forward.begin_pass(loss, name)
        with cm6s_own_collectives(), drawing_apart(runner.device), torch.enable_grad():
            result = self._backward(self._batch)
        self._done.firsts.setdefault(name, result)
        self._done.losses.setdefault(name, None if name == FORWARD else loss)
        if both := [weight for weight in earlier if weight.grad is not None]:
            add_each([weight.grad for weight in both], [earlier[weight] for weight in both])
        for weight, gradient in earlier.items():
            if weight.grad is None:
                weight.grad = gradient
        return torch.zeros((), device=runner.device) if result.loss is None else result.loss

    def update(self, *optimizers: Optimizer) -> None:
        """Clip those optimizers' gradients to `train.clip_norm`, and step them. By default, all."""
        self._done.norms.append(self._update.apply(optimizers))


def _name_of(loss: Any) -> str:
    function = loss.func if isinstance(loss, partial) else loss
    if not callable(function) or isinstance(function, Tensor):
        raise UserError(
            f"step.backward was given a {type(loss).__name__}. Give it a function that takes a batch, as in "
            "step.backward(self.critic_loss)."
        )
    name = getattr(function, "__name__", type(function).__name__).strip("<>")
    if name == FORWARD:  # of another module
        name = "_".join(function.__qualname__.split(".")[-2:])
    require_name(name, "A function for step.backward")
    return name
