"""Trajectories of a looped trunk, and how its blocks are told where on one they are. After LoopFormer.

A trajectory is a list of step sizes in units of 1/L, which sum to L. The stack of blocks runs once for each.
"""

import math
import random
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.nn import functional

_FREQUENCIES = 16


def short_trajectory(loops: int) -> list[int]:
    """One of fewer than `loops` steps, from Python's global generator, which during a step is the lane's."""
    sizes: list[int] = []
    for later_steps in reversed(range(1, random.randint(1, loops - 1))):
        sizes.append(random.choice(range(1, loops - sum(sizes) - later_steps + 1)))
    return [*sizes, loops - sum(sizes)]


def with_elapsed(sizes: list[int]) -> list[tuple[int, int]]:
    """Each step as the units before it and its own, which is the form that the trunk takes.

    >>> with_elapsed([3, 1, 2])
    [(0, 3), (3, 1), (4, 2)]
    """
    return list(zip(accumulate(sizes[:-1], initial=0), sizes, strict=True))


def even_trajectory(loops: int, steps: int, device: torch.device) -> Tensor:
    """As even as the grid allows, with the larger steps first. Made on the device, so that nothing waits for a copy.

    >>> even_trajectory(8, 3, torch.device("cpu")).tolist()
    [[0, 3], [3, 3], [6, 2]]
    """
    size, larger = divmod(loops, steps)
    step_S = torch.arange(steps, device=device)
    return torch.stack([size * step_S + step_S.clamp(max=larger), size + (step_S < larger).long()], 1)


class Modulation(nn.Module):
    """From elapsed time and step size, a scale for each sublayer's normalized input and a gate for its output."""

    def __init__(self, width: int, layers: int, loops: int) -> None:
        super().__init__()
        self.loops, self.shape = loops, (layers, 4, width)
        self.elapsed, self.size = (
            nn.Sequential(nn.Linear(2 * _FREQUENCIES, width), nn.SiLU(), nn.Linear(width, width)) for _ in range(2)
        )
        self.out = nn.Linear(width, math.prod(self.shape))
        nn.init.zeros_(self.out.weight)  # Scales and gates start at 1, so training starts from a plain loop.
        nn.init.zeros_(self.out.bias)

    def forward(self, trajectory_S2: Tensor) -> Tensor:
        # From a quarter turn over the whole trajectory to a half turn in one unit.
        turns_F = (2 * self.loops) ** torch.linspace(0, 1, _FREQUENCIES, device=trajectory_S2.device) / 4
        angles_S2F = 2 * math.pi * turns_F * (trajectory_S2[..., None] / self.loops)
        features_S2F = torch.cat([angles_S2F.sin(), angles_S2F.cos()], 2)
        both_SD = self.elapsed(features_S2F[:, 0]) + self.size(features_S2F[:, 1])
        return 1 + self.out(functional.silu(both_SD)).float().unflatten(1, self.shape)
