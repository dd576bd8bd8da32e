"""Which entries of the schedule each step and each lane takes."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np

from cm6.config.settings import BatchSettings, is_due
from cm6.data.curriculum import Curriculum
from cm6.errors import UserError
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

    The size of a lane may change on the way:

    >>> Plan(9, BatchSettings(lanes=2, micro_batch=1, changes=[{"step": 2, "micro_batch": 3}])).entries(2).tolist()
    [[2, 3, 4], [5, 6, 7]]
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
        if manifest.rows.steps == "listed" and "micro_batch" in settings.changed_by(2**63):
            raise UserError(
                "train.micro_batch can't change from a step on, because the run's schedule lists its batches, as for "
                "a DataLoader."
            )
        return cls(entries, settings, manifest.pass_entries, by_pass, curriculum.listed_steps())

    @property
    def step_size(self) -> int:
        """Of a full step before any change, or if they are listed, of a usual one."""
        return self.settings.lanes * self.settings.micro_batch

    @cached_property
    def lane_sizes(self) -> dict[int, int]:
        """Each `train.micro_batch`, by the step from which it holds."""
        changes = (change for change in self.settings.changes if "micro_batch" in change)
        return {1: self.settings.micro_batch} | {change["step"]: change["micro_batch"] for change in changes}

    def _micro_batch(self, steps: Any) -> Array:
        firsts, sizes = np.array(list(self.lane_sizes.items())).T
        return sizes[firsts.searchsorted(steps, "right") - 1]

    def spans(self, steps: range) -> list[range]:
        """Those steps, cut where the size of a lane changes. They may go backward."""
        firsts = (first if steps.step > 0 else first - 1 for first in self.lane_sizes)
        edges = [steps.start, *sorted((at for at in firsts if at in steps[1:]), reverse=steps.step < 0), steps.stop]
        return [range(start, stop, steps.step) for start, stop in pairwise(edges)]

    def before(self, step: int) -> "Plan":
        """Without the changes from that step on."""
        earlier = tuple(change for change in self.settings.changes if change["step"] < step)
        return replace(self, settings=self.settings.model_copy(update={"changes": earlier}))

    @cached_property
    def steps(self) -> int:
        return min(self._all_steps, self.settings.max_steps or self._all_steps)

    @cached_property
    def _all_steps(self) -> int:
        last = int(self.step_of(self.schedule_entries - 1))
        full = self.settings.lanes * int(self._micro_batch(last))
        is_short = self.listed is None and self.cursor(last) - self.cursor(last - 1) < full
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
        if self._table is not None:
            return self._table.take(steps, mode="clip")
        stretches, rest = divmod(steps, self._steps_of_a_stretch)
        return np.minimum(stretches * self._stretch + rest * self.step_size, self.schedule_entries)

    def step_of(self, entries: Any) -> Array:
        """Of one entry, or of each of an array."""
        if self._table is not None:
            return self._table.searchsorted(entries, "right")
        stretches, rest = divmod(entries, self._stretch)
        return stretches * self._steps_of_a_stretch + rest // self.step_size + 1

    def steps_of(self, entries: range) -> range:
        """The steps that take these entries, as far as the run goes."""
        return range(self.step_of(entries[0]), min(int(self.step_of(entries[-1])), self.steps) + 1)

    def entries(self, steps: Any) -> Array:
        """A step's indexes into the schedule, one row for each lane. The steps of a span come first."""
        steps = np.asarray(steps)
        starts, stops = (self.cursors(at)[..., None, None] for at in (steps - 1, steps))
        if self.listed is None or self.settings.split == "strided":
            indexes = starts + self._offsets(self._width(steps))
            return np.where(indexes < stops, indexes, EMPTY)
        sizes, places = self._listed_lanes(steps)[..., None], np.arange(self._width(steps))
        return np.where(places < sizes, starts + sizes.cumsum(-2) - sizes + places, EMPTY)

    def locate(self, entries: Array) -> tuple[Array, Array]:
        """The step and the lane of each entry: the inverse of `entries`."""
        steps = self.step_of(entries)
        offsets = entries - self.cursors(steps - 1)
        if self.settings.split == "strided":
            return steps, offsets % self.settings.lanes
        if self.listed is None:
            return steps, offsets // self._micro_batch(steps)
        return steps, (self._listed_lanes(steps).cumsum(-1) <= offsets[..., None]).sum(-1)

    def _width(self, steps: Array) -> int:
        """The places of a lane in the steps of one span."""
        if self.listed is not None:
            return self._widest_listed
        return int(self._micro_batch(steps.flat[0])) if self.settings.changes else self.settings.micro_batch

    @cached_property
    def _widest_listed(self) -> int:
        assert self.listed is not None
        return -(-int(self.listed[:, 1:].max()) // self.lanes_of_a_batch)

    @property
    def _stretch(self) -> int:
        """The entries after which a step always ends."""
        return self.pass_entries if self.pass_entries and self.passes_end_steps else self.schedule_entries

    @property
    def _steps_of_a_stretch(self) -> int:
        return -(-self._stretch // self.step_size)

    @cached_property
    def _table(self) -> Array | None:
        """The cursor after each step, from step 0, unless the steps are regular enough to work it out."""
        if self.listed is not None:
            return np.append(0, self.listed[:, 1:].sum(1).cumsum())
        if list(self.lane_sizes.items()) == [(1, self.settings.micro_batch)]:
            return None
        parts, cursor, step = [np.zeros(1, np.int64)], 0, 1
        for micro_batch, stop in zip(self.lane_sizes.values(), [*list(self.lane_sizes)[1:], math.inf], strict=True):
            size = self.settings.lanes * micro_batch
            while step < stop and cursor < self.schedule_entries:
                end = min((cursor // self._stretch + 1) * self._stretch, self.schedule_entries)
                count = int(min(-(-(end - cursor) // size), stop - step))
                parts.append(np.minimum(cursor + size * np.arange(1, count + 1), end))
                cursor, step = int(parts[-1][-1]), step + count
        return np.concatenate(parts)

    @property
    def lanes_of_a_batch(self) -> int:
        """Among which one of the user's batches is divided. A step has several under a DistributedSampler."""
        return self.settings.lanes // (1 if self.listed is None else self.listed.shape[1] - 1)

    def _listed_lanes(self, steps: Array) -> Array:
        """Each batch is divided evenly among its lanes, and the first ones take what is left over."""
        assert self.listed is not None
        lanes, batches = self.lanes_of_a_batch, self.listed[steps - 1][..., 1:, None]
        return ((batches + np.arange(lanes)[::-1]) // lanes).reshape(*steps.shape, self.settings.lanes)

    def _offsets(self, width: int) -> Array:
        order = np.arange(self.settings.lanes * width)
        if self.settings.split == "strided":
            return order.reshape(-1, self.settings.lanes).T
        return order.reshape(self.settings.lanes, -1)
