"""The processes of one launch, and how they talk to each other on the CPU."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from cm6.errors import UserError, explain

Value = TypeVar("Value")


@dataclass(frozen=True)
class Team:
    """Everything here goes over gloo, so none of it waits for a GPU."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    store: dist.Store
    timeout: timedelta

    @property
    def leader(self) -> bool:
        return self.rank == 0

    def own_lanes(self, lanes: int) -> range:
        """Consecutive lanes, so that a process's partial sum is one subtree of the pairwise sum."""
        if lanes % self.size:
            raise UserError(
                f"train.lanes is {lanes}, which {self.size} processes can't share evenly. "
                "Launch a number of processes that divides it, or start a new run with more lanes."
            )
        return range(self.rank * lanes // self.size, (self.rank + 1) * lanes // self.size)

    def gather(self, value: Value) -> list[Value]:
        """Every process's value, by rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def maximum(self, numbers: Sequence[int]) -> list[int]:
        tensor = torch.tensor(numbers, dtype=torch.int64)
        if self.size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def together(self, attempt: Callable[[], Value]) -> Value:
        """Run `attempt` on each process. If any meets a user's mistake, all raise it, and none is left waiting."""
        value: Any = None
        mistake = None
        try:
            value = attempt()
        except (UserError, OSError) as error:
            mistake = explain(error)
        if first := next(filter(None, self.gather(mistake)), None):
            raise UserError(first)
        return value

    def from_leader(self, attempt: Callable[[], Value]) -> Value:
        """Run `attempt` on the leader alone, and give its result to all."""
        box: list[Any] = [self.together(lambda: attempt() if self.leader else None)]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0)
        return box[0]

    def first_failure(self, reason: str) -> str:
        """The reason of whichever process failed first. The others only ever see a broken connection.

        This is no collective: it asks torchrun's store, which outlives the workers.
        """
        try:
            return self.store.compare_set("failure", "", reason).decode()
        except RuntimeError:
            return reason


@contextmanager
def join_team(timeout: timedelta) -> Iterator[Team]:
    """Join the other processes that torchrun started. Without torchrun, this is a team of one."""
    store: dist.Store = dist.HashStore()
    rank, size = 0, 1
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
        # torchrun keeps its store across --max-restarts, and gloo would dial the dead workers' addresses.
        store = dist.PrefixStore(f"cm6/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
    local_rank, local_size = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    try:
        yield Team(rank, size, local_rank, local_size, store, timeout)
    finally:
        dist.destroy_process_group()
