"""The state that each lane has for itself: its random generators, and the attributes that the task carries."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cm6.distributed.world import World
from cm6.feed.batches import mapped, moved
from cm6.hardware.randomness import Purpose, RandomState, seeded_state
from cm6.store.nested import snapshot
from cm6.task import Task

_CARRIED = "carried"  # the key of those attributes in a lane's state


@dataclass
class LaneStates:
    """Those of this process's lanes. A state follows its lane from process to process."""

    lanes: range
    states: list[RandomState]
    seed: int = 0
    # If the rows of a batch affect each other, there is no padding, so a withheld row changes how much its lane draws.
    # Seeding the lane anew after each step keeps that from changing all later dropout.
    reseeds: bool = False

    def end_step(self, step: int, device: torch.device) -> None:
        for state, lane in zip(self.states, self.lanes, strict=True) if self.reseeds else ():
            state.update(seeded_state(self.seed, (Purpose.STEP, step, lane), device))

    def of_all_lanes(self, world: World) -> list[RandomState]:
        """On the host. Every process calls it."""
        return world.by_lane([snapshot(state) if _CARRIED in state else state for state in self.states])

    def restore(self, of_all_lanes: Sequence[RandomState]) -> None:
        for state, lane in zip(self.states, self.lanes, strict=True):
            state.pop(_CARRIED, None)
            # A run that moves from the CPU to a GPU has no CUDA state to bring, and keeps the seeded one.
            state.update({name: saved for name, saved in of_all_lanes[lane].items() if saved is not None})


@contextmanager
def carrying(task: Task, state: dict[str, Any], device: torch.device) -> Iterator[None]:
    """Give the task a lane's values of its `carried` attributes, and take back what they have become.

    Outside this, the attributes have the values that `__init__` gave them, which a lane also begins with.
    """
    first = {name: getattr(task, name) for name in task.carried}
    _assign(task, moved(state.get(_CARRIED, first), device))
    try:
        yield
        state[_CARRIED] = mapped(_detached, {name: getattr(task, name) for name in task.carried})
    finally:
        _assign(task, first)


def _assign(task: Task, values: dict[str, Any]) -> None:
    for name, value in values.items():
        setattr(task, name, value)


def _detached(leaf: Any) -> Any:
    return leaf.detach().clone(memory_format=torch.contiguous_format) if isinstance(leaf, Tensor) else leaf
