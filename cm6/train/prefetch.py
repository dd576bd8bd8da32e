"""Gathers batches on a background thread, ahead of the device."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cm6.chess.rows import Array
from cm6.data.folder import Curriculum
from cm6.data.gather import gather
from cm6.data.plan import EMPTY, Plan
from cm6.parallel import Workers

_STEPS_AHEAD = 4


@dataclass(frozen=True)
class Batch:
    """One step's rows for one process. The first axis is the process's lanes, the second the micro-batch."""

    ids: Array
    ties: Array
    x: Tensor
    y: Tensor
    weight: Tensor  # 1 / the step's number of targets over all lanes; 0 for a blank row


@contextmanager
def prefetch(
    curriculum: Curriculum, plan: Plan, lanes: range, first_step: int, device: torch.device
) -> Iterator[Iterator[Batch]]:
    """Yield the batches from `first_step` to the end of the plan."""
    jobs = (partial(_batch, curriculum, plan, lanes, step, device) for step in range(first_step, plan.steps + 1))
    with ThreadPoolExecutor(1, "gather") as thread, closing(Workers(thread, _STEPS_AHEAD).run(jobs)) as batches:
        yield batches


def _batch(curriculum: Curriculum, plan: Plan, lanes: range, step: int, device: torch.device) -> Batch:
    rows = gather(curriculum, plan.entries(step)[lanes.start : lanes.stop])
    weight = (rows.ids != EMPTY) / (rows.y.shape[-1] * (plan.cursor(step) - plan.cursor(step - 1)))
    x, y = (host_tensor(slots, torch.int32, device) for slots in (rows.x, rows.y))
    return Batch(rows.ids, rows.ties, x, y, host_tensor(weight, torch.float32, device))


def host_tensor(array: Array, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A copy that can go to `device` without blocking. torch reuses a pinned buffer only once its transfer is done."""
    if device.type == "cuda":
        torch.cuda.set_device(device)  # A new thread starts on GPU 0, and pinning would open a context there.
    tensor = torch.empty(array.shape, dtype=dtype, pin_memory=device.type == "cuda")
    np.copyto(tensor.numpy(), array)
    return tensor
