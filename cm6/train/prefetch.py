"""Gathers batches on a background thread, ahead of the device."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cm6.data.content import lane_digests
from cm6.data.curriculum import Curriculum
from cm6.data.gather import gather
from cm6.data.manifest import RowFormat
from cm6.data.plan import Plan
from cm6.parallel import Workers
from cm6.types import Array, Rows

_STEPS_AHEAD = 4


@dataclass(frozen=True)
class Batch:
    """One step's rows for one process. The first axis is the process's lanes, the second the micro-batch."""

    step: int
    step_rows: int  # over all lanes, with the withheld ones
    ids: Array
    ties: Array
    tensors: dict[str, Tensor]
    real: Tensor  # 1, or 0 for a blank row
    digests: list[str]  # of each lane's tensors


@contextmanager
def prefetch(
    curriculum: Curriculum, plan: Plan, lanes: range, first_step: int, device: torch.device
) -> Iterator[Iterator[Batch]]:
    """Yield the batches from `first_step` to the end of the plan."""
    jobs = (partial(_batch, curriculum, plan, lanes, step, device) for step in range(first_step, plan.steps + 1))
    with ThreadPoolExecutor(1, "gather") as thread, closing(Workers(thread, _STEPS_AHEAD).run(jobs)) as batches:
        yield batches


def _batch(curriculum: Curriculum, plan: Plan, lanes: range, step: int, device: torch.device) -> Batch:
    found = gather(curriculum, plan.entries(step)[lanes.start : lanes.stop])
    tensors = _host_tensors(found.rows, curriculum.manifest.rows, device)
    real = _host_tensor(found.ids >= 0, "float32", device)
    digests = lane_digests({name: tensor.numpy() for name, tensor in tensors.items()})
    return Batch(step, plan.cursor(step) - plan.cursor(step - 1), found.ids, found.ties, tensors, real, digests)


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
