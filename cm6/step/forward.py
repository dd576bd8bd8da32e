"""Runs a task in the run's precision, and reduces what it returns to numbers for each row."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from cm6.distributed.dtensors import checksums
from cm6.distributed.fsdp import ShardedModel
from cm6.distributed.fsdp_rules import shard_rules
from cm6.distributed.guard import refusing_collectives
from cm6.task import Task
from cm6.users_code import in_users_code


class TaskRunner(nn.Module):
    """The one module that is compiled, or the root of those that are sharded."""

    sharding: ShardedModel | None = None

    def __init__(self, task: Task, device: torch.device, bf16: bool, keeps_casts: bool = True) -> None:
        """Under sharding, autocast's cache would keep a copy of every block."""
        super().__init__()
        self.task, self.device, self._bf16, self._keeps_casts = task, device, bf16, keeps_casts
        task.set_precision(bf16)

    def forward(self, batch: Any) -> Any:
        if not self._bf16:
            return self.task(batch)
        with torch.autocast(self.device.type, torch.bfloat16, cache_enabled=self._keeps_casts):
            return self.task(batch)

    def rules(self) -> AbstractContextManager[None]:
        """On what the task's own code may do with its weights."""
        return shard_rules() if self.sharding else nullcontext()

    @contextmanager
    def outside_a_step(self) -> Iterator[None]:
        """Round the task's code."""
        with refusing_collectives(but=self.sharding.group if self.sharding else None), in_users_code(), self.rules():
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

    def checksums(self) -> dict[str, int]:
        """Of each parameter's bits, as far as this process holds them."""
        named = dict(self.task.named_parameters())
        return dict(zip(named, checksums(list(named.values()), self.device).tolist(), strict=True))
