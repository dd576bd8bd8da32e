"""How much arithmetic a row costs, and what share of the GPUs' peak a rate of rows is."""

import re

import torch
from torch.utils.flop_counter import FlopCounterMode

from cm6.config.settings import ModelSettings
from cm6.data.manifest import RowFormat
from cm6.nn.loops import even_trajectory
from cm6.nn.scorer import Scorer, build_model
from cm6.train.device import Hardware
from cm6.train.team import Team

# Dense bf16 TFLOP/s from NVIDIA's data sheets. The first name that a device's name contains applies.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


def flops_per_row(settings: ModelSettings, rows: RowFormat) -> int:
    """The matrix products of a forward and a backward pass, as torch counts them. A short trajectory counts as half."""
    model = build_model(settings.model_copy(update={"attention": "matmul", "dropout": 0.0}), rows, seed=0)
    x, y = (torch.zeros(1, size, dtype=torch.int64) for size in (rows.inputs, rows.targets))
    short = even_trajectory(settings.loops, settings.loops // 2, x.device) if settings.loops else None
    with FlopCounterMode(display=False) as counter:
        Scorer(model, rows, bf16=False)(x, y, short)[2].sum().backward()
    return counter.get_total_flops()


def peak_flops(hardware: Hardware, team: Team) -> float | None:
    """Of all the team's GPUs together, if it is known."""
    peak = next((peak for name, peak in _PEAK_TFLOPS.items() if re.search(rf"\b{name}\b", hardware.name)), None)
    if peak is None or not hardware.bf16:
        return None
    return 1e12 * peak * team.size * min(1, torch.cuda.device_count() / team.local_size)
