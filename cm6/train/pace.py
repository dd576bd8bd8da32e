"""Measures speed: the arithmetic that a row costs, the GPUs' peak, and where a launch's time goes."""

import re
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from cm6.store.dashboard import Scalars
from cm6.torch_private import fused_attention
from cm6.train.device import Hardware
from cm6.train.prefetch import Batch
from cm6.train.team import Team
from cm6.train.trial import Trial

# Dense bf16 TFLOP/s from NVIDIA's data sheets. The first name that a device's name contains applies.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
_BATCHES, _ROWS = 16, 2


def flops_per_row(trial: Trial) -> float:
    """The matrix products of a forward and a backward pass, as torch counts them.

    It is the mean over several batches, since a task such as a looped model may do more work on some. They run on the
    step's own kernels and are no larger than a lane, so they need no more memory. Call it before DDP has the task.
    """
    rows, formulas = min(_ROWS, trial.plan.settings.micro_batch), dict[Any, Any]()
    for forward, backward in fused_attention():
        formulas |= {forward: _attention, backward: lambda _, *shapes, **__: 2 * _attention(*shapes)}
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        for number in range(_BATCHES):
            trial.learn_nothing(number, rows)
    return counter.get_total_flops() / (_BATCHES * rows)


def _attention(query: torch.Size, key: torch.Size, value: torch.Size, *_: Any, **__: Any) -> int:
    """As if unfused. torch has no count for the CPU's kernel, and counts what a GPU's computes twice."""
    return 2 * query[:-1].numel() * key[-2] * (key[-1] + value[-1])


def peak_flops(hardware: Hardware, team: Team) -> float | None:
    """Of all the team's GPUs together, if it is known."""
    peak = next((peak for name, peak in _PEAK_TFLOPS.items() if re.search(rf"\b{name}\b", hardware.name)), None)
    if peak is None or not hardware.bf16:
        return None
    return 1e12 * peak * team.size * min(1, torch.cuda.device_count() / team.local_size)


class Pace:
    """From one report to the next."""

    def __init__(self, peak: float | None, row_flops: float | None) -> None:
        self.peak_rows = peak / row_flops if peak and row_flops else None
        self._since = time.perf_counter()
        self._seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def timing(self, what: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[what] += time.perf_counter() - started

    def next_of(self, batches: Iterator[Batch]) -> Batch:
        with self.timing("data"):
            return next(batches)

    def scalars(self, rows: int) -> Scalars:
        """The time is all that has passed, with validations and saves in it."""
        now = time.perf_counter()
        elapsed, self._since = now - self._since, now
        scalars = {"speed/rows_per_second": rows / elapsed, "speed/data_wait_share": self._seconds["data"] / elapsed}
        if self.peak_rows:
            scalars["speed/mfu"] = rows / elapsed / self.peak_rows
        if "save" in self._seconds:
            scalars["speed/checkpoint_stall_seconds"] = self._seconds["save"]
        self._seconds.clear()
        return scalars
