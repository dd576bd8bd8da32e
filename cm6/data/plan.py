"""Which entries of the schedule each step and each lane takes."""

import math
from dataclasses import dataclass

import numpy as np

from cm6.config.settings import BatchSettings
from cm6.types import Array

EMPTY = -1  # a place in a short step that no entry fills
WITHHELD = -2  # in place of the id of a state that a run withholds


@dataclass(frozen=True)
class Plan:
    """Steps count from 1, so step N is the one after which `step-N.pt` is saved.

    >>> plan = Plan(11, BatchSettings(lanes=2, micro_batch=3, split="strided"))
    >>> plan.steps, plan.entries(2).tolist()
    (2, [[6, 8, 10], [7, 9, -1]])
    """

    schedule_entries: int
    settings: BatchSettings

    @property
    def step_size(self) -> int:
        return self.settings.lanes * self.settings.micro_batch

    @property
    def steps(self) -> int:
        whole, tail = divmod(self.schedule_entries, self.step_size)
        steps = whole + (tail > 0 and self.settings.tail == "keep")
        return min(steps, self.settings.max_steps or steps)

    def epochs_for(self, steps: int, epochs: float | None) -> int:
        """How many a schedule needs for so many steps, if this one has `epochs`. None stands for 1."""
        return math.ceil((epochs or 1) * steps * self.step_size / self.schedule_entries)

    def cursor(self, step: int) -> int:
        """How many entries are done once `step` is."""
        return min(step * self.step_size, self.schedule_entries)

    def entries(self, step: int) -> Array:
        """The step's indexes into the schedule, one row for each lane."""
        indexes = self.cursor(step - 1) + self._offsets()
        return np.where(indexes < self.cursor(step), indexes, EMPTY)

    def in_schedule_order(self, by_lane: Array) -> Array:
        """Flatten the last two axes, which are laid out like `entries`, into the order of the schedule."""
        ordered = np.empty((*by_lane.shape[:-2], self.step_size), by_lane.dtype)
        ordered[..., self._offsets()] = by_lane
        return ordered

    def steps_of(self, entries: range) -> range:
        """The steps that take these entries, as far as the run goes."""
        return range(entries[0] // self.step_size + 1, min(entries[-1] // self.step_size + 1, self.steps) + 1)

    def locate(self, entries: Array) -> tuple[Array, Array]:
        """The step and the lane of each entry: the inverse of `entries`."""
        lanes = self.in_schedule_order(np.indices(self._offsets().shape)[0])
        return entries // self.step_size + 1, lanes[entries % self.step_size]

    def _offsets(self) -> Array:
        order = np.arange(self.step_size)
        if self.settings.split == "strided":
            return order.reshape(-1, self.settings.lanes).T
        return order.reshape(self.settings.lanes, -1)
