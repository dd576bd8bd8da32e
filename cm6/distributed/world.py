"""The processes of one launch, and how they talk to each other on the CPU."""

import os
import secrets
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from cm6.errors import RunFailure, UserError, explain

Value = TypeVar("Value")


class Refusal(UserError):
    """One that every process raises."""


@dataclass(frozen=True)
class World:
    """Everything here goes over gloo, so none of it waits for a GPU."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    store: dist.Store
    timeout: timedelta
    in_rounds: bool = False  # Do the processes take the lanes in turn, as when they are sharded?

    @property
    def leader(self) -> bool:
        return self.rank == 0

    def own_lanes(self, lanes: int) -> range:
        return self.lanes_by_rank(lanes)[self.rank]

    def lanes_by_rank(self, lanes: int) -> list[range]:
        """Unless in rounds, consecutive ones, so that a process's partial sum is a subtree of the pairwise sum."""
        if lanes % self.size:
            raise UserError(
                f"train.lanes is {lanes}, which {self.size} processes can't share evenly. A lane is one micro-batch "
                "of a step. Launch a number of processes that divides train.lanes, or start a new run with more "
                "lanes."
            )
        if self.in_rounds:
            return [range(rank, lanes, self.size) for rank in range(self.size)]
        return [range(start, start + lanes // self.size) for start in range(0, lanes, lanes // self.size)]

    def places(self, lanes: int) -> list[int]:
        """Where each lane stands, once those of all processes are put end to end."""
        by_place = [lane for own in self.lanes_by_rank(lanes) for lane in own]
        return sorted(range(lanes), key=by_place.__getitem__)

    def by_lane(self, own: Sequence[Value]) -> list[Value]:
        """From a value for each of this process's lanes, those of all lanes."""
        values = [value for some in self.gather(own) for value in some]
        return [values[place] for place in self.places(len(values))]

    def gather(self, value: Value) -> list[Value]:
        """Every process's value, by rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def begin_maximum(self, numbers: Sequence[int]) -> Callable[[], list[int]]:
        """Send the numbers off, and return a function that waits for each one's largest value on any process."""
        if self.size == 1:
            return lambda: list(numbers)
        by_rank = torch.empty(self.size, len(numbers), dtype=torch.int64)
        # For a few numbers, gloo's all-reduce costs six times as much.
        work = dist.all_gather(list(by_rank), torch.tensor(numbers, dtype=torch.int64), async_op=True)

        def result() -> list[int]:
            work.wait()
            return by_rank.amax(0).tolist()

        return result

    def together(self, attempt: Callable[[], Value]) -> Value:
        """Run `attempt` on each process. If any meets a user's mistake, all raise it, and none is left waiting."""
        value: Any = None
        mistake = None
        try:
            value = attempt()
        except (UserError, OSError) as error:
            mistake = explain(error)
        if first := next(filter(None, self.gather(mistake)), None):
            self.refuse(first)
        return value

    def refuse(self, message: str) -> NoReturn:
        """For what every process has found, so that all of them can exit in order."""
        raise Refusal(message)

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


_abandoned = weakref.WeakSet[Any]()  # the process group of a launch that failed, which the next launch ends

ALONE = World(0, 1, 0, 1, dist.HashStore(), timedelta())


@contextmanager
def join_world(timeout: timedelta, alone: bool = False, patience: timedelta | None = None) -> Iterator[World]:
    """Join the other processes that torchrun started. Without torchrun, this is a world of one process.

    With `patience`, the others may not be coming. If they haven't within that time, each process is on its own.
    """
    if dist.is_initialized() and dist.group.WORLD in _abandoned:
        dist.destroy_process_group()
    if dist.is_initialized():
        raise UserError(
            "This process is in a process group already, and cm6 makes its own. Leave out init_process_group, "
            'and in a file that model.kind names, call cm6.fit only under `if __name__ == "__main__":`.'
        )
    store: dist.Store = dist.HashStore()
    rank, size = 0, 1
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ and not alone:
        shared, own_rank, all_ranks = next(dist.rendezvous("env://", timeout=timeout))
        if patience:  # The others may be waiting for rank 0 in another call, which must not be taken for this one.
            shared = dist.PrefixStore("if all come", shared)
        if name := _name_this_attempt(shared, own_rank, all_ranks, timeout, patience):
            store, rank, size = dist.PrefixStore(name, shared), own_rank, all_ranks
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
    local_rank, local_size = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    try:
        yield World(rank, size, local_rank, local_size, store, timeout)
    except BaseException as error:
        if size == 1 or isinstance(error, Refusal):
            dist.destroy_process_group()
        else:  # That could wait for the others while they wait in a collective, and this process may only want to exit.
            _abandoned.add(dist.group.WORLD)
        raise
    dist.destroy_process_group()


def _name_this_attempt(
    store: dist.Store, rank: int, size: int, timeout: timedelta, patience: timedelta | None
) -> str | None:
    """A new name, the same on every process, or None if rank 0 has run out of `patience`.

    torchrun keeps its store across --max-restarts, and gloo would dial the dead workers' addresses in it. The restart
    count can't tell the attempts apart, because a node counts only the failures of its own workers. Any name in the
    store may be an old one too, so a process takes a name only from the reply to its own fresh token.
    """
    token = f"cm6/{secrets.token_hex(8)}"
    if rank == 0:
        store.set("cm6/attempt", token)
        questions, waits_until = [f"{token}/asking/{other}" for other in range(1, size)], time.monotonic()
        waits_until += patience.total_seconds() if patience else 0
        while patience and questions and not store.check(questions):
            if time.monotonic() > waits_until:
                store.set(f"{token}/alone", "")
                return None
            time.sleep(0.01)
        for question in questions:
            store.set(store.get(question).decode(), token)
        return token
    give_up = time.monotonic() + timeout.total_seconds()
    while not store.check([token]):
        if time.monotonic() > give_up:
            raise RunFailure("Rank 0 has not started within run.timeout_minutes. See the log of its node.")
        attempt = store.get("cm6/attempt").decode()
        if store.check([f"{attempt}/alone"]):
            return None
        store.set(f"{attempt}/asking/{rank}", token)
        time.sleep(0.01)
    return store.get(token).decode()
