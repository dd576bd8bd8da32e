"""A batch is any nest of tensors and plain values: how to go through one, hash it and move it."""

import copy
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from cm6.errors import UserError
from cm6.store.nested import quick_hash
from cm6.types import Array

_PLAIN = str | bytes | int | float | complex | np.generic | np.ndarray | PurePath | None


def mapped(function: Callable[[Any], Any], batch: Any) -> Any:
    """With the function applied to each leaf, and each container of its own type, such as a BatchEncoding."""
    if isinstance(batch, Tensor | _PLAIN):
        return function(batch)
    if isinstance(batch, PackedSequence):  # Its sizes stay on the host, as an array does.
        data, sizes, *orders = map(function, (batch.data, batch.batch_sizes.numpy(), *batch[2:]))
        return PackedSequence(data, torch.from_numpy(sizes), *orders)
    if isinstance(batch, list | tuple):
        items = [mapped(function, item) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if isinstance(batch, Mapping):
        twin: Any = copy.copy(batch) if hasattr(batch, "__setitem__") else {}
        for name, item in batch.items():
            twin[name] = mapped(function, item)
        return twin
    if callable(batch) or not hasattr(batch, "__dict__"):
        raise UserError(f"A batch holds a {type(batch).__name__}. Let collate give only tensors, numbers and text.")
    vars(twin := copy.copy(batch)).update(mapped(function, vars(batch)))
    return twin


def leaves_of(batch: Any) -> list[Any]:
    found: list[Any] = []
    mapped(lambda leaf: found.append(leaf) or leaf, batch)  # type: ignore[func-returns-value]
    return found


def batch_hash(batch: Any) -> str:
    return quick_hash([_hashable(leaf) for leaf in leaves_of(batch)])


def _hashable(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return torch.tensor(leaf) if leaf.dtype.kind in "biufc" else leaf.tolist()
    return leaf.to_dense() if isinstance(leaf, Tensor) else leaf


def moved(batch: Any, device: torch.device) -> Any:
    """Always a copy, since kernels go by alignment, and that would depend on the lanes and workers of a process."""
    return mapped(
        lambda leaf: leaf.to(device, non_blocking=True, copy=True) if isinstance(leaf, Tensor) else leaf, batch
    )


def host_tensor(array: Array, dtype: str, device: torch.device) -> Tensor:
    """A copy that can go to `device` without blocking. torch reuses a pinned buffer only once its transfer is done."""
    if device.type == "cuda":
        torch.cuda.set_device(device)  # A new thread starts on GPU 0, and pinning would open a context there.
    tensor = torch.empty(array.shape, dtype=getattr(torch, dtype), pin_memory=device.type == "cuda")
    np.copyto(tensor.numpy(), array)
    return tensor
