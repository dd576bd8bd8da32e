"""Gathers batches on a background thread, ahead of the device, and decides what stands in their empty places."""

import itertools
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from cm6.data.curriculum import Curriculum
from cm6.data.gather import gather, is_fed, lane_digests
from cm6.data.manifest import RowFormat
from cm6.data.plan import Plan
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
    digests: list[str]  # of each lane's rows, with the curriculum's blank row in an empty place


@dataclass(frozen=True)
class Batch:
    """One step's rows for one process. A tensor's first axis is the process's lanes, and its second the micro-batch."""

    step: int
    step_rows: int  # over all lanes, with the withheld ones
    fed_rows: int  # and without them
    lanes_with_rows: list[int]  # of all processes
    rows: list[int]  # The task gets the first so many of each lane.
    tensors: dict[str, Tensor]
    marks: Tensor | None  # 1, or 0 for padding, if there is any
    fed: Fed


@dataclass(frozen=True)
class Feeder:
    curriculum: Curriculum
    plan: Plan
    lanes: range
    padding: Padding
    device: torch.device

    @contextmanager
    def batches(self, first_step: int) -> Iterator[Iterator[Batch]]:
        """From `first_step` to the end of the plan."""
        values = self.plan.step_size * sum(map(math.prod, self.curriculum.manifest.rows.shapes.values()))
        steps, together = range(first_step, self.plan.steps + 1), max(1, min(_JOB_STEPS, _JOB_VALUES // (values or 1)))
        jobs = (partial(self._gather, steps[start : start + together]) for start in range(0, len(steps), together))
        with ThreadPoolExecutor(1, "gather") as thread, closing(Workers(thread, _JOBS_AHEAD).run(jobs)) as done:
            yield itertools.chain.from_iterable(done)

    def _gather(self, steps: range) -> list[Batch]:
        entries = np.stack([self.plan.entries(step) for step in steps])
        fed, found = is_fed(self.curriculum, entries), gather(self.curriculum, entries[:, self.lanes])
        tensors = _host_tensors(found.rows, self.curriculum.manifest.rows, self.device)
        batches, by_lane, given = [], fed.sum(2).tolist(), np.ones(found.ids.shape, bool)
        for index, step in enumerate(steps):
            own, marks = {name: tensor[index] for name, tensor in tensors.items()}, None
            arrays, ids = {name: tensor.numpy() for name, tensor in own.items()}, found.ids[index]
            record = Fed(ids, found.ties[index], given[index], lane_digests(arrays))
            if sum(by_lane[index]) < self.plan.step_size:
                given[index] = self._fill(arrays, ids >= 0, entries[index][fed[index]][:1])
                marks = _host_tensor(ids >= 0, "float32", self.device) if (given[index] & (ids < 0)).any() else None
            with_rows = [lane for lane, count in enumerate(by_lane[index]) if count]
            step_rows, rows = self.plan.cursor(step) - self.plan.cursor(step - 1), given[index].sum(1).tolist()
            batches.append(Batch(step, step_rows, sum(by_lane[index]), with_rows, rows, own, marks, record))
        return batches

    def _fill(self, arrays: Rows, real: Array, first_fed: Array) -> Array:
        """Replace the blank rows, and return the places that the task gets a row for."""
        if self.padding == "none" or (self.padding == "copies" and not len(first_fed)):
            for array in arrays.values():
                for lane, places in enumerate(real):
                    array[lane, : places.sum()] = array[lane, places]
            return real
        if self.padding == "copies":
            for name, row in gather(self.curriculum, first_fed).rows.items():
                arrays[name][~real] = row
        return np.ones_like(real)


def on_device(rows: Rows, form: RowFormat, device: torch.device) -> dict[str, Tensor]:
    return {name: tensor.to(device, non_blocking=True) for name, tensor in _host_tensors(rows, form, device).items()}


def _host_tensors(rows: Rows, form: RowFormat, device: torch.device) -> dict[str, Tensor]:
    return {name: _host_tensor(rows[name], dtype, device) for name, dtype in form.dtypes.items()}


def _host_tensor(array: Array, dtype: str, device: torch.device) -> Tensor:
    """A copy that can go to `device` without blocking. torch reuses a pinned buffer only once its transfer is done."""
    if device.type == "cuda":
        torch.cuda.set_device(device)  # A new thread starts on GPU 0, and pinning would open a context there.
    tensor = torch.empty(array.shape, dtype=getattr(torch, dtype), pin_memory=device.type == "cuda")
    np.copyto(tensor.numpy(), array)
    return tensor
