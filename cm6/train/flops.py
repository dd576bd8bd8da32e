"""How much arithmetic a row costs, and what share of the GPUs' peak a rate of rows is."""

import re

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from cm6.train.device import Hardware
from cm6.train.team import Team
from cm6.train.trial import Trial

# Dense bf16 TFLOP/s from NVIDIA's data sheets. The first name that a device's name contains applies.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
_BATCHES, _ROWS = 16, 2


def flops_per_row(trial: Trial) -> float:
    """The matrix products of a forward and a backward pass, as torch counts them.

    It is the mean over several batches, since a task such as a looped model may do more work on some. Call it
    before DDP has the task.
    """
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):  # It misses some fused kernels.
        for number in range(_BATCHES):
            trial.learn_nothing(number, _ROWS)
    return counter.get_total_flops() / (_BATCHES * _ROWS)


def peak_flops(hardware: Hardware, team: Team) -> float | None:
    """Of all the team's GPUs together, if it is known."""
    peak = next((peak for name, peak in _PEAK_TFLOPS.items() if re.search(rf"\b{name}\b", hardware.name)), None)
    if peak is None or not hardware.bf16:
        return None
    return 1e12 * peak * team.size * min(1, torch.cuda.device_count() / team.local_size)
