"""Muon for all matrices of one shape at once, together with the clipping of the gradient.

The rule and its constants are those of `torch.optim.Muon`, which takes one matrix at a time and always works in bf16.
In a tensor's name, N is the matrices of a stack, R their rows, C their columns and S the smaller of those two.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from cm6.config.settings import UpdateSettings
from cm6.distributed.dtensors import own_rows, sharded_like
from cm6.step.optim.clipping import clip_factor
from cm6.torch_private import add_each, copy_into, mark_static, scale_each

Compiler = Callable[[Any], Any]

ROUNDS = 5
COEFFICIENTS = _A, _B, _C = 3.4445, -4.775, 2.0315  # A round takes each singular value s to A·s + B·s³ + C·s⁵.


class BatchedMuon(Optimizer):
    """Each shape is a parameter group, whose momentum is one stack in the state of its first matrix."""

    def __init__(
        self, matrices: Sequence[nn.Parameter], settings: UpdateSettings, bf16: bool, compiler: Compiler | None = None
    ) -> None:
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.shape, matrix.dtype].append(matrix)
        super().__init__([{"params": group} for group in by_shape.values()], {"lr": settings.muon_lr})
        for group in by_shape.values():
            self.state[group[0]]["momentum"] = group[0].new_zeros(len(group), *group[0].shape)
        self._places: dict[Tensor, tuple[Tensor, int]] = {
            matrix: (group[0], index) for group in by_shape.values() for index, matrix in enumerate(group)
        }
        self.settings, self._dtype = settings, torch.bfloat16 if bf16 else torch.float32
        self._lr = torch.zeros((), device=matrices[0].device)  # A number would be compiled in.
        self._update = compiler(_update) if compiler else _update

    @torch.no_grad()
    def step(self, other_gradients: Sequence[Tensor], unused: Sequence[Tensor] = ()) -> Tensor:  # type: ignore[override]
        """Return the norm of the whole gradient. Its other parts are clipped in place, for another optimizer.

        Matrices that are `unused` or have no gradient go through the same work, so that a compiled update serves every
        step, and are then put back.
        """
        groups, settings = [group["params"] for group in self.param_groups], self.settings
        lacking = [matrix for matrix in self._places if matrix.grad is None]
        for matrix in lacking:
            matrix.grad = torch.zeros_like(matrix)
        still = [part for matrix in (*unused, *lacking) for part in self._state_of(matrix)]
        kept = [part.clone() for part in still]
        norm, clip = self._update(
            groups,
            [[matrix.grad for matrix in group] for group in groups],
            [mark_static(self.state[group[0]]["momentum"]) for group in groups],
            other_gradients,
            self._lr.fill_(self.param_groups[0]["lr"]),
            (settings.clip_norm, settings.muon_momentum, settings.weight_decay),
            self._dtype,
        )
        if other_gradients:
            scale_each(other_gradients, clip)
        if still:
            copy_into(still, kept)
        for matrix in lacking:
            matrix.grad = None
        return norm.clone()  # A CUDA graph would overwrite it.

    def holds(self, weight: Tensor) -> bool:
        return weight in self._places

    def _state_of(self, weight: Tensor) -> list[Tensor]:
        """It and its momentum, if it is one of these matrices."""
        return [weight, self.momentum_of(weight)] if weight in self._places else []

    def momentum_of(self, matrix: Tensor) -> Tensor:
        first, index = self._places[matrix]
        return self.state[first]["momentum"][index]


class ShardedMuon(Optimizer):
    """The momenta are sharded like the matrices. The rounds need a whole one, so the processes take one each."""

    def __init__(self, matrices: Sequence[nn.Parameter], settings: UpdateSettings, bf16: bool) -> None:
        super().__init__(matrices, {"lr": settings.muon_lr})
        self.settings, self._dtype = settings, torch.bfloat16 if bf16 else torch.float32

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,), settings = self.param_groups, self.settings
        used = [matrix for matrix in group["params"] if matrix.grad is not None]
        world = group["params"][0].device_mesh.get_group()
        for start in range(0, len(used), world.size()):
            matrices = used[start : start + world.size()]
            wholes = [self._lead(matrix).full_tensor().contiguous() for matrix in matrices]
            if (rank := world.rank()) < len(matrices):
                wholes[rank] = orthogonalize([wholes[rank][None]])[0][0]
            for owner, (matrix, direction) in enumerate(zip(matrices, wholes, strict=True)):
                dist.broadcast(direction, owner, world)
                rate = group["lr"] * math.sqrt(max(1, matrix.shape[0] / matrix.shape[1]))
                change = own_rows(sharded_like(matrix, direction)).float() * rate
                own_rows(matrix).mul_(1 - group["lr"] * settings.weight_decay).sub_(change)

    def _lead(self, matrix: Any) -> Any:
        state, share = self.state[matrix], self.settings.muon_momentum
        if not state:
            state["momentum_buffer"] = torch.zeros_like(matrix)
        return matrix.grad.lerp(state["momentum_buffer"].lerp_(matrix.grad, 1 - share), share).to(self._dtype)


def _update(
    groups: list[list[Tensor]],
    gradients: list[list[Tensor]],
    momenta: list[Tensor],
    others: Sequence[Tensor],
    lr: Tensor,
    constants: tuple[float | None, float, float],
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    clip_norm, momentum, weight_decay = constants
    stacks = [torch.stack(group) for group in gradients]
    wholes = [*stacks, torch.cat([other.flatten() for other in others])] if others else stacks
    magnitudes = [whole.abs() if whole.is_complex() else whole for whole in wholes]
    norm = torch.stack([whole.float().square().sum() for whole in magnitudes]).sum().sqrt()
    clip = clip_factor(norm, clip_norm)
    leads = []
    for gradient_NRC, momentum_NRC in zip(stacks, momenta, strict=True):
        clipped_NRC = gradient_NRC * clip
        momentum_NRC.lerp_(clipped_NRC, 1 - momentum)
        leads.append(clipped_NRC.lerp(momentum_NRC, momentum).to(dtype))  # Nesterov's
    changes: list[Tensor] = []
    for group, direction_NRC in zip(groups, orthogonalize(leads), strict=True):
        rows, columns = group[0].shape
        changes += (direction_NRC.float() * (-lr * math.sqrt(max(1, rows / columns)))).unbind()
    matrices = [matrix for group in groups for matrix in group]
    scale_each(matrices, 1 - lr * weight_decay)
    add_each(matrices, changes)
    return norm, clip


def orthogonalize(stacks: Sequence[Tensor]) -> list[Tensor]:
    """Bring every matrix's singular values near 1, by Newton-Schulz rounds.

    A round multiplies a matrix by a polynomial of its Gram matrix. Those are as large as its shorter side, so
    stacks of several shapes work them out together.
    """
    stacks = [x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-7) for x in stacks]
    # All rounds from one Gram matrix take two thirds of the arithmetic, but magnify its rounding errors by A¹⁰.
    # fp32 bears that. bf16 would not, nor would the TF32 that a GPU may put in its place.
    at_once = ROUNDS if stacks[0].is_cpu and stacks[0].dtype == torch.float32 else 1
    for side in sorted({min(x.shape[1:]) for x in stacks}):
        alike = [index for index, x in enumerate(stacks) if min(x.shape[1:]) == side]
        for _ in range(ROUNDS // at_once):
            factors = _factor(torch.cat([_gram(stacks[index]) for index in alike]), at_once)
            for index, factor_NSS in zip(alike, factors.split([len(stacks[index]) for index in alike]), strict=True):
                x_NRC = stacks[index]
                stacks[index] = factor_NSS @ x_NRC if x_NRC.shape[1] == side else x_NRC @ factor_NSS.mT
    return stacks


def _gram(x_NRC: Tensor) -> Tensor:
    return x_NRC @ x_NRC.mT if x_NRC.shape[1] <= x_NRC.shape[2] else x_NRC.mT @ x_NRC


def _factor(gram_NSS: Tensor, rounds: int) -> Tensor:
    """What so many rounds multiply a matrix by."""
    eye_SS = torch.eye(gram_NSS.shape[1], dtype=gram_NSS.dtype, device=gram_NSS.device)
    first_NSS = (gram_NSS @ gram_NSS).mul_(_C).add_(gram_NSS, alpha=_B).add_(eye_SS, alpha=_A)
    if rounds == 1:
        return first_NSS
    return _factor(first_NSS @ gram_NSS @ first_NSS, rounds - 1) @ first_NSS
