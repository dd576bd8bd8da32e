"""Which entries of the schedule each step and each lane takes."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from cm6.config.settings import BatchSettings, is_due
from cm6.data.curriculum import Curriculum
from cm6.types import Array

EMPTY = -1  # a place in a short step that no entry fills
WITHHELD = -2  # in place of the id of a state that a run withholds


@dataclass(frozen=True, eq=False)
class Plan:
    """Steps count from 1, so step N is the one after which `step-N.pt` is saved.

    >>> plan = Plan(11, BatchSettings(lanes=2, micro_batch=3, split="strided"))
    >>> plan.steps, plan.entries(2).tolist()
    (2, [[6, 8, 10], [7, 9, -1]])

    A pass may end its last step, or the schedule may list the size of each:

    >>> settings = BatchSettings(lanes=2, micro_batch=2)
    >>> Plan(10, settings, pass_entries=5, passes_end_steps=True).entries(2).tolist()
    [[4, -1], [-1, -1]]
    >>> Plan(8, settings, listed=np.array([[0, 5], [0, 3]])).entries(2).tolist()
    [[5, 6, -1], [7, -1, -1]]
    """

    schedule_entries: int
    settings: BatchSettings
    pass_entries: int | None = None  # if there are several passes
    passes_end_steps: bool = False
    listed: Array | None = None  # for each step, its pass and then the size of each of its batches

    @classmethod
    def of(cls, curriculum: Curriculum, settings: BatchSettings) -> Self:
        manifest, entries = curriculum.manifest, len(curriculum.schedule)
        by_pass = manifest.rows.steps == "by pass"
        return cls(entries, settings, manifest.pass_entries, by_pass, curriculum.listed_steps())

    @property
    def step_size(self) -> int:
        """Of a full step, or if they are listed, of a usual one."""
        return self.settings.lanes * self.settings.micro_batch

    @cached_property
    def steps(self) -> int:
        return min(self._all_steps, self.settings.max_steps or self._all_steps)

    @cached_property
    def _all_steps(self) -> int:
        last = int(self.step_of(self.schedule_entries - 1))
        is_short = self.listed is None and self.cursor(last) - self.cursor(last - 1) < self.step_size
        return last - (is_short and self.settings.tail == "drop")

    @property
    def steps_per_pass(self) -> int:
        """Those that take the first pass."""
        if self.listed is not None:
            return int(np.count_nonzero(self.listed[:, 0] == 0))
        return -(-(self.pass_entries or self.schedule_entries) // self.step_size)

    def passes_done(self, step: int) -> int:
        """How many whole passes are done once that step is."""
        if self.listed is None:
            return self.cursor(step) // (self.pass_entries or self.schedule_entries)
        return int(self.listed[step, 0] if step < len(self.listed) else self.listed[-1, 0] + 1)

    def is_due(self, step: int, every: int | None) -> bool:
        """Listed passes may differ in length. Then the length of the first stands for each one's end."""
        if self.listed is not None and every == self.steps_per_pass:
            return self.passes_done(step) > self.passes_done(step - 1)
        return is_due(step, every)

    def epochs_for(self, steps: int, epochs: float | None) -> int:
        """How many a schedule needs for so many steps, if this one has `epochs`. None stands for 1."""
        if self.passes_end_steps or self.listed is not None:
            return -(-steps // self.steps_per_pass)
        return math.ceil((epochs or 1) * steps * self.step_size / self.schedule_entries)

    def cursor(self, step: int) -> int:
        """How many entries are done once `step` is."""
        return int(self.cursors(step))

    def cursors(self, steps: Any) -> Array:
        if self.listed is not None:
            return self._listed_cursors.take(steps, mode="clip")
        stretches, rest = divmod(steps, self._steps_of_a_stretch)
        return np.minimum(stretches * self._stretch + rest * self.step_size, self.schedule_entries)

    def step_of(self, entries: Any) -> Array:
        """Of one entry, or of each of an array."""
        if self.listed is not None:
            return self._listed_cursors.searchsorted(entries, "right")
        stretches, rest = divmod(entries, self._stretch)
        return stretches * self._steps_of_a_stretch + rest // self.step_size + 1

    def steps_of(self, entries: range) -> range:
        """The steps that take these entries, as far as the run goes."""
        return range(self.step_of(entries[0]), min(int(self.step_of(entries[-1])), self.steps) + 1)

    def entries(self, steps: Any) -> Array:
        """A step's indexes into the schedule, one row for each lane. For several steps, those come first."""
        steps = np.asarray(steps)
        starts, stops = (self.cursors(at)[..., None, None] for at in (steps - 1, steps))
        if self.listed is None or self.settings.split == "strided":
            indexes = starts + self._offsets
            return np.where(indexes < stops, indexes, EMPTY)
        sizes, places = self._lane_sizes(steps)[..., None], np.arange(self.lane_size)
        return np.where(places < sizes, starts + sizes.cumsum(-2) - sizes + places, EMPTY)

    def locate(self, entries: Array) -> tuple[Array, Array]:
        """The step and the lane of each entry: the inverse of `entries`."""
        steps = self.step_of(entries)
        offsets = entries - self.cursors(steps - 1)
        if self.settings.split == "strided":
            return steps, offsets % self.settings.lanes
        if self.listed is None:
            return steps, offsets // self.settings.micro_batch
        return steps, (self._lane_sizes(steps).cumsum(-1) <= offsets[..., None]).sum(-1)

    @cached_property
    def lane_size(self) -> int:
        """The most entries that a lane ever has."""
        if self.listed is None:
            return self.settings.micro_batch
        return -(-int(self.listed[:, 1:].max()) // self.lanes_of_a_batch)

    @property
    def _stretch(self) -> int:
        """The entries after which a step always ends."""
        return self.pass_entries if self.pass_entries and self.passes_end_steps else self.schedule_entries

    @property
    def _steps_of_a_stretch(self) -> int:
        return -(-self._stretch // self.step_size)

    @cached_property
    def _listed_cursors(self) -> Array:
        assert self.listed is not None
        return np.append(0, self.listed[:, 1:].sum(1).cumsum())

    @property
    def lanes_of_a_batch(self) -> int:
        """Among which one of the user's batches is divided. A step has several under a DistributedSampler."""
        return self.settings.lanes // (1 if self.listed is None else self.listed.shape[1] - 1)

    def _lane_sizes(self, steps: Array) -> Array:
        """Each batch is divided evenly among its lanes, and the first ones take what is left over."""
        assert self.listed is not None
        lanes, batches = self.lanes_of_a_batch, self.listed[steps - 1][..., 1:, None]
        return ((batches + np.arange(lanes)[::-1]) // lanes).reshape(*steps.shape, self.settings.lanes)

    @cached_property
    def _offsets(self) -> Array:
        order = np.arange(self.settings.lanes * self.lane_size)
        if self.settings.split == "strided":
            return order.reshape(-1, self.settings.lanes).T
        return order.reshape(self.settings.lanes, -1)
