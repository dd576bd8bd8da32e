"""Gathers batches on a background thread, ahead of the device, and decides what stands in their empty places."""

import itertools
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
from torch import Tensor

from cm6.data.curriculum import Curriculum
from cm6.data.gather import Chains, gather, in_parts, is_fed, lane_digests
from cm6.data.manifest import TICKET
from cm6.data.plan import EMPTY, Plan
from cm6.feed.batches import host_tensor
from cm6.feed.loader import Loader
from cm6.parallel import Workers
from cm6.types import Array, Rows

# What a task gets for a place that is empty or withheld: nothing, a copy of a row that the step feeds, or the
# curriculum's blank row. That is for the built-in tasks, whose kinds of rows make one up.
Padding = Literal["none", "copies", "blank"]

_JOBS_AHEAD = 4
_JOB_VALUES, _JOB_STEPS = 1 << 17, 32  # Small steps are gathered together: a job costs the trainer's thread time too.


@dataclass(frozen=True)
class Fed:
    """What the record keeps of a batch. The arrays are by lane and place."""

    ids: Array
    ties: Array
    given: Array  # Does the task get a row for it?
    digests: list[str]  # of each lane's rows, with the blank row in an empty place. Of a dataset, of its batch


@dataclass(frozen=True)
class StepInputs:
    """One step's rows for one process, as the backward pass takes them."""

    step: int
    step_rows: int  # over all lanes, with the withheld ones
    fed_rows: int  # and without them
    lanes_with_rows: list[int]  # of all processes
    rows: list[int]  # that the task gets, by this process's lane
    inputs: list[Any]  # and what it gets
    marks: Tensor | None  # 1, or 0 for padding, if there is any

    @staticmethod
    def of_one_lane(batch: Any, rows: int) -> "StepInputs":
        return StepInputs(0, rows, rows, [0], [rows], [batch], None)


@dataclass(frozen=True)
class Batch(StepInputs):
    """Those of a step of the schedule, on the host."""

    fed: Fed


@dataclass(frozen=True)
class Feeder:
    curriculum: Curriculum
    plan: Plan
    lanes: range
    padding: Padding
    loader: Loader

    def batches(self, first_step: int, last_step: int | None = None) -> AbstractContextManager[Iterator[Batch]]:
        """By default, to the end of the plan."""
        return self.batches_of(range(first_step, (self.plan.steps if last_step is None else last_step) + 1))

    @contextmanager
    def batches_of(self, steps: range) -> Iterator[Iterator[Batch]]:
        """The steps may go backward."""
        values = self.plan.step_size * sum(map(math.prod, self.curriculum.manifest.rows.shapes.values()))
        together = max(1, min(_JOB_STEPS, _JOB_VALUES // (values or 1)))
        jobs = (partial(self._gather, part) for part in in_parts(self.plan, steps, together))
        with ThreadPoolExecutor(1, "gather") as thread, closing(Workers(thread, _JOBS_AHEAD).run(jobs)) as done:
            batches = itertools.chain.from_iterable(done)
            with self._with_items(batches) if self.loader.datasets else nullcontext(batches) as whole:
                yield whole

    @contextmanager
    def _with_items(self, batches: Iterator[Batch]) -> Iterator[Iterator[Batch]]:
        """In place of their tickets."""

        def with_items(batch: Batch) -> Batch:
            inputs, digests = zip(*itertools.islice(fetched, len(self.lanes)), strict=True)
            return replace(batch, inputs=list(inputs), fed=replace(batch.fed, digests=list(digests)))

        batches, ahead = itertools.tee(batches)
        jobs = (lane[TICKET].numpy().copy() for batch in ahead for lane in batch.inputs)
        with self.loader.fetching(jobs, at_once=len(self.lanes)) as fetched:
            yield map(with_items, batches)

    def read_again(self, chains: Chains, after_step: int, last_step: int) -> Chains:
        with self.batches(after_step + 1, last_step) as batches:
            for batch in batches:
                chains = chains.extended(batch.fed.digests)
        return chains

    def _gather(self, steps: range) -> list[Batch]:
        entries = self.plan.entries(steps)
        fed, found = is_fed(self.curriculum, entries), gather(self.curriculum, entries[:, self.lanes])
        tensors = self.loader.on_host(found.rows)
        batches, by_lane, given = [], fed.sum(2).tolist(), np.ones(found.ids.shape, bool)
        scheduled = (entries != EMPTY).sum((1, 2)).tolist()
        for index, step in enumerate(steps):
            own, marks = {name: tensor[index] for name, tensor in tensors.items()}, None
            arrays, ids = {name: tensor.numpy() for name, tensor in own.items()}, found.ids[index]
            record = Fed(ids, found.ties[index], given[index], lane_digests(arrays))
            if sum(by_lane[index]) < entries[index].size:
                given[index] = self._fill(arrays, ids, entries[index][fed[index]][:1])
                if (given[index] & (ids < 0)).any():
                    marks = host_tensor(ids >= 0, "float32", self.loader.device)
            with_rows = [lane for lane, count in enumerate(by_lane[index]) if count]
            step_rows, rows = scheduled[index], given[index].sum(1).tolist()
            inputs = [{name: tensor[lane, :count] for name, tensor in own.items()} for lane, count in enumerate(rows)]
            batches.append(Batch(step, step_rows, sum(by_lane[index]), with_rows, rows, inputs, marks, record))
        return batches

    def _fill(self, arrays: Rows, ids: Array, first_fed: Array) -> Array:
        """Replace the blank rows, and return the places that the task gets a row for."""
        real = ids >= 0
        if self.padding == "none" or (self.padding == "copies" and not len(first_fed)):
            for array in arrays.values():
                for lane, places in enumerate(real):
                    array[lane, : places.sum()] = array[lane, places]
            return real
        if self.padding == "copies" and not real.all():
            for name, row in gather(self.curriculum, first_fed).rows.items():
                arrays[name][~real] = row
        return np.ones_like(real) if self.plan.listed is None else ids != EMPTY  # Listed batches keep their sizes.
