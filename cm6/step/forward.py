"""The forward pass: the task in the run's precision, and what training puts round it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from cm6.distributed.dtensors import checksums
from cm6.distributed.fsdp import ShardedModel
from cm6.distributed.fsdp_rules import shard_rules
from cm6.distributed.guard import refusing_collectives
from cm6.errors import RunFailure
from cm6.feed.batches import moved
from cm6.step.lanes import carrying
from cm6.step.losses import BatchLosses
from cm6.task import Task
from cm6.users_code import in_users_code

Loss = Callable[[Any], Any]  # like a task's forward
Result = TypeVar("Result")

FORWARD = "forward"  # in place of a loss's name


class TaskRunner(nn.Module):
    """The one module that is compiled, or the root of those that are sharded."""

    sharding: ShardedModel | None = None
    _needs_autograd = False  # Does the task take a gradient in `forward`?

    def __init__(self, task: Task, device: torch.device, bf16: bool, keeps_casts: bool = True) -> None:
        """Under sharding, autocast's cache would keep a copy of every block."""
        super().__init__()
        self.task, self.device, self._bf16, self._keeps_casts = task, device, bf16, keeps_casts
        task.set_precision(bf16)

    def forward(self, batch: Any, loss: Loss | None = None) -> Any:
        """`loss` runs in place of the task's forward, and may use any of its parts."""
        run = self.task if loss is None else loss
        if self._needs_autograd:
            run = torch.enable_grad()(run)
        if not self._bf16:
            return run(batch)
        with torch.autocast(self.device.type, torch.bfloat16, cache_enabled=self._keeps_casts):
            return run(batch)

    @contextmanager
    def without_autocast(self) -> Iterator[None]:
        bf16, self._bf16 = self._bf16, False
        self.task.set_precision(False)
        yield
        self._bf16 = bf16
        self.task.set_precision(bf16)

    @property
    def shards_in(self) -> dist.ProcessGroup | None:
        """The group over which the weights are sharded, if they are."""
        return self.sharding.group if self.sharding else None

    def rules(self) -> AbstractContextManager[None]:
        """On what the task's own code may do with its weights."""
        return shard_rules() if self.sharding else nullcontext()

    @contextmanager
    def outside_a_step(self, lane: dict[str, Any] | None = None) -> Iterator[None]:
        """Round the task's code. What that carries begins afresh, unless there is a `lane` to keep it in."""
        carried = carrying(self.task, {} if lane is None else lane, self.device)
        with refusing_collectives(but=self.shards_in, alone=True), in_users_code(), self.rules(), carried:
            yield
        if self.sharding:
            self.sharding.settle()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Each part then goes back to its own mode, since a task may keep a frozen one in eval mode."""
        modes = [(module, module.training) for module in self.modules()]
        self.eval()
        with torch.no_grad():
            yield
        self.train()  # A module may do more in `train` than set its flag.
        for module, training in modes:
            module.training = training

    def with_autograd_if_need_be(self, run: Callable[[], Result]) -> Result:
        """Under `no_grad`. A task that takes a gradient in `forward` fails there, and has autograd from then on."""
        try:
            return run()
        except RuntimeError as error:
            if self._needs_autograd or "does not require grad" not in str(error):
                raise
        self._needs_autograd = True
        return run()

    def scored(self, batch: Any, occasion: Callable[[], AbstractContextManager[None]], loss: Loss | None = None) -> Any:
        """Within `evaluating`."""

        def run() -> Any:
            with occasion():
                return self(moved(batch, self.device), loss)  # It may change its batch.

        return self.with_autograd_if_need_be(run)

    def checksums(self) -> dict[str, int]:
        """Of each parameter's bits, as far as this process holds them."""
        named = dict(self.task.named_parameters())
        return dict(zip(named, checksums(list(named.values()), self.device).tolist(), strict=True))


@dataclass(frozen=True)
class Traits:
    """What the checks before step 1 have found out about a task."""

    measures: tuple[str, ...]  # the loss and the task's metrics
    weighted: bool
    rows_interact: bool
    answer: str  # a hash of what one batch gave, which is the same on processes that compute alike
    gives_a_mean: bool = False  # Does `forward` return one loss for its whole batch?
    reorders: bool = False  # Do its losses come in another order than the items?
    scratch: frozenset[str] = frozenset()  # the attributes in which it leaves a result of the batch

    @property
    def knows_rows(self) -> bool:
        """Is each row's own loss known?"""
        return not (self.gives_a_mean or self.reorders)

    @property
    def columns(self) -> int:
        """Of `BatchLosses.values`."""
        return len(self.measures) + self.weighted


class TrainingForward(nn.Module):
    """The one forward pass of training: augment a lane's batch, run the task, and check its losses. DDP wraps this."""

    loss_name = FORWARD

    def __init__(
        self, runner: TaskRunner, traits: Traits | None = None, compiled: Mapping[int, Callable[[Any], Any]] = {}
    ) -> None:
        """Without `traits`, the task may give any measures. `compiled` stands in for the runner, by number of rows."""
        super().__init__()
        self._traits, self._weighted, self._compiled = traits, bool(traits and traits.weighted), compiled
        # A lane gives it its Σ weight for a gradient, which is then added like any other, with no message of its own.
        self.total_weight = nn.Parameter(torch.zeros((), dtype=torch.float32, device=runner.device), self._weighted)
        self.total_loss = nn.Parameter(torch.zeros_like(self.total_weight), False)  # likewise, if a step needs it
        self.runner = runner

    def augmented(self, batch: Any) -> Any:
        return self.runner.task.augment(batch)

    def forward(self, batch: Any, rows: int) -> BatchLosses | None:
        """DDP must also hear of a lane that has no rows."""
        if not rows:
            return None
        run = self._compiled.get(rows, self.runner)
        with in_users_code():
            answer = run(self.augmented(batch))
        losses = BatchLosses(answer, rows, self._weighted)
        if self._traits and losses.measures != self._traits.measures:
            before = self._traits.measures
            raise RunFailure(f"The task gave {losses.measures} after {before}. Return the same metrics at every step.")
        if self._traits and losses.row_weights is not None and not self._weighted:
            raise RunFailure(
                "The task returned loss weights, but returned none for its first samples. Return weights for every "
                "batch, even if they are all 1."
            )
        if self._traits and self._traits.knows_rows and not losses.is_by_row and rows > 1:
            raise RunFailure(
                "The task returned one loss for a batch, but one for each of its first samples. Choose one."
            )
        return losses
