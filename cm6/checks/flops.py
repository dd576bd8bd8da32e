"""Counts the arithmetic that a row costs, and knows the most that a GPU can do."""

import re
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from cm6.checks.preflight import Preflight
from cm6.distributed.world import World
from cm6.hardware.device import Hardware
from cm6.torch_private import fused_attention

# Dense bf16 TFLOP/s from NVIDIA's data sheets. The first name that a device's name contains applies.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
_BATCHES, _ROWS = 16, 2


def flops_per_row(preflight: Preflight) -> float:
    """The matrix products of a forward and a backward pass, as torch counts them.

    It is the mean over several batches, since a task such as a looped model may do more work on some. They run on the
    step's own kernels and are no larger than a lane, so they need no more memory. Call it before DDP has the task.
    """
    rows, formulas = min(_ROWS, preflight.plan.settings.micro_batch), dict[Any, Any]()
    for forward, backward in fused_attention():
        formulas |= {forward: _attention, backward: lambda _, *shapes, **__: 2 * _attention(*shapes)}
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        for number in range(_BATCHES):
            preflight.rehearse(number, rows)
    return counter.get_total_flops() / (_BATCHES * rows)


def _attention(query: torch.Size, key: torch.Size, value: torch.Size, *_: Any, **__: Any) -> int:
    """As if unfused. torch has no count for the CPU's kernel, and counts what a GPU's computes twice."""
    return 2 * query[:-1].numel() * key[-2] * (key[-1] + value[-1])


def peak_flops(hardware: Hardware, world: World) -> float | None:
    """Of all the processes' GPUs together, if it is known."""
    peak = next((peak for name, peak in _PEAK_TFLOPS.items() if re.search(rf"\b{name}\b", hardware.name)), None)
    if peak is None or not hardware.bf16:
        return None
    return 1e12 * peak * world.size * min(1, torch.cuda.device_count() / world.local_size)
