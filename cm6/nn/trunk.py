"""The pre-norm transformer that both models share. It may run in loops, after LoopFormer.

A trajectory is a list of step sizes in units of 1/L, which sum to L. The stack of blocks runs once for each.
"""

import math
import random
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from cm6.config.settings import Shape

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


class Attention(nn.Module):
    """With a starting bias, every token sees every other through it. Without one, attention is causal or masked."""

    def __init__(self, settings: Shape, bias_HTT: Tensor | None) -> None:
        super().__init__()
        self.heads, self.kernel = settings.heads, settings.attention
        self.qkv = nn.Linear(settings.width, 3 * settings.width, bias=False)
        self.out = nn.Linear(settings.width, settings.width, bias=False)
        self.bias = None if bias_HTT is None else nn.Parameter(bias_HTT)

    def forward(self, h_BTD: Tensor, mask_TT: Tensor | None) -> Tensor:
        q_BHTK, k_BHTK, v_BHTK = self.qkv(h_BTD).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        bias = mask_TT if self.bias is None else self.bias.to(q_BHTK.dtype)[None]
        if self.kernel == "sdpa" or (self.kernel == "auto" and _fusing_pays(q_BHTK, bias)):
            mixed_BHTK = functional.scaled_dot_product_attention(q_BHTK, k_BHTK, v_BHTK, bias, is_causal=bias is None)
        else:
            if bias is None:
                tokens = h_BTD.shape[1]
                bias = q_BHTK.new_full((tokens, tokens), -math.inf).triu(1)
            scores_BHTT = (q_BHTK * q_BHTK.shape[-1] ** -0.5) @ k_BHTK.mT
            mixed_BHTK = scores_BHTT.add_(bias).softmax(-1) @ v_BHTK
        return self.out(mixed_BHTK.transpose(1, 2).flatten(2))


def _fusing_pays(q_BHTK: Tensor, bias: Tensor | None) -> bool:
    """Has torch a fused kernel for this? Without one, `scaled_dot_product_attention` is slower than plain products.

    In strict deterministic mode torch rules out cuDNN's, and sums the keys of its other two in one order. The one
    that takes a bias writes that gradient for each row apart, with no atomic additions, and is for CUDA only.
    On a CPU, the backward pass in bf16 takes nearly twice as long as that of plain products.
    """
    return q_BHTK.shape[-1] % 8 == 0 if q_BHTK.is_cuda else bias is None and q_BHTK.dtype == torch.float32


class Block(nn.Module):
    def __init__(self, settings: Shape, bias_HTT: Tensor | None) -> None:
        super().__init__()
        width = settings.width
        self.attention_norm = nn.LayerNorm(width)
        self.attention = Attention(settings, bias_HTT)
        self.mlp_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, settings.mlp_ratio * width, bias=False)
        self.down = nn.Linear(settings.mlp_ratio * width, width, bias=False)
        self.dropout = nn.Dropout(settings.dropout)

    def forward(self, h_BTD: Tensor, mask_TT: Tensor | None, modulation_4D: Tensor | None) -> Tensor:
        def times(value_BTD: Tensor, row: int) -> Tensor:
            return value_BTD if modulation_4D is None else value_BTD * modulation_4D[row]

        h_BTD = h_BTD + times(self.dropout(self.attention(times(self.attention_norm(h_BTD), 0), mask_TT)), 1)
        return h_BTD + times(self.dropout(self.down(functional.gelu(self.up(times(self.mlp_norm(h_BTD), 2))))), 3)


class Trunk(nn.Module):
    def __init__(self, settings: Shape, biases_LHTT: Tensor | None = None) -> None:
        super().__init__()
        biases = [None if biases_LHTT is None else biases_LHTT[layer].clone() for layer in range(settings.layers)]
        self.blocks = nn.ModuleList(Block(settings, bias) for bias in biases)
        self.norm = nn.LayerNorm(settings.width)
        self.modulation = Modulation(settings.width, settings.layers, settings.loops) if settings.loops else None
        self.budget = settings.loops or 1  # how often the blocks run when no trajectory is given

    def forward(self, h_BTD: Tensor, mask_TT: Tensor | None = None, trajectory_S2: Tensor | None = None) -> Tensor:
        passes: Any = [[None] * len(self.blocks)]
        if self.modulation is not None:
            if trajectory_S2 is None:
                trajectory_S2 = even_trajectory(self.modulation.loops, self.budget, h_BTD.device)
            passes = self.modulation(trajectory_S2)
        for modulation_L4D in passes:
            for block, modulation_4D in zip(self.blocks, modulation_L4D, strict=True):
                h_BTD = block(h_BTD, mask_TT, modulation_4D)
        return self.norm(h_BTD)

    def matrices(self) -> list[torch.nn.Parameter]:
        """The weights that Muon is for."""
        return [weight for weight in self.blocks.parameters() if weight.ndim == 2]
