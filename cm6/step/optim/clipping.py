"""Clips the gradient by its norm, as `torch.nn.utils.clip_grad_norm_` does."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from cm6.distributed.dtensors import exact_norm, own_rows
from cm6.torch_private import scale_each


def clip_factor(norm: Tensor, limit: float | None) -> Tensor:
    """What a gradient of that norm is multiplied by."""
    return ((limit or math.inf) / (norm + 1e-6)).clamp(max=1)


def clip_gradients(gradients: Sequence[Tensor], limit: float | None, shards_in: dist.ProcessGroup | None) -> Tensor:
    """Return the norm before clipping. `shards_in` is the group over which the gradients are sharded, if they are."""
    norm = exact_norm(gradients, shards_in) if shards_in and gradients else torch.nn.utils.get_total_norm(gradients)
    if limit and gradients:
        scale_each(list(map(own_rows, gradients)) if shards_in else gradients, clip_factor(norm, limit))
    return norm
