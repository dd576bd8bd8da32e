"""Goes through nested dicts, lists and tuples of tensors, such as a state_dict: to copy, change or hash them."""

import hashlib
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from cm6.store.tensor_files import bytes_of
from cm6.types import Array

_CONTAINERS = dict, list, tuple


def snapshot(value: Any) -> Any:
    """A copy in host memory that later steps can't change."""
    if isinstance(value, dict):
        return {key: snapshot(item) for key, item in value.items()}
    if isinstance(value, list | tuple):  # The thousands of ints in a random state are spared a call each.
        return type(value)([item if type(item) is int else snapshot(item) for item in value])
    return _copied(value) if isinstance(value, Tensor | np.ndarray) else value


def _copied(leaf: Tensor | Array) -> Tensor:
    return torch.as_tensor(leaf).detach().to("cpu", copy=True)


def with_leaves(value: Any, change: Callable[[str, Any], Any], name: str = "") -> Any:
    """The same containers round what `change` makes of each of their `leaves`."""
    if not isinstance(value, _CONTAINERS):
        return change(name, value)
    prefix = f"{name}." if name else ""
    if isinstance(value, dict):
        return {key: with_leaves(item, change, f"{prefix}{key}") for key, item in value.items()}
    return type(value)([with_leaves(item, change, f"{prefix}{key}") for key, item in enumerate(value)])


def leaves(value: Any, name: str = "") -> list[tuple[str, Any]]:
    """Every tensor and plain value in nested containers, with its dotted name. A lane's random state has 1,250."""
    if not isinstance(value, _CONTAINERS):
        return [(name, value)]
    found: list[tuple[str, Any]] = []
    prefix = f"{name}." if name else ""
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if type(item) is int:
            found.append((f"{prefix}{key}", item))
        else:
            found += leaves(item, f"{prefix}{key}")
    return found


def content_hash(value: Any) -> str:
    """A SHA-256 of names, types, shapes and values. Unlike one of the file, it doesn't depend on pickling."""
    return _hashed(value, hashlib.sha256())


def quick_hash(value: Any) -> str:
    """The same by XXH3, for where training waits."""
    return _hashed(value, xxhash.xxh3_128())


def _hashed(value: Any, digest: Any) -> str:
    for name, leaf in sorted(leaves(value), key=itemgetter(0)):
        if type(leaf) is not int and isinstance(leaf, Tensor):  # The first is much the quicker to ask.
            digest.update(f"{name} {leaf.dtype} {tuple(leaf.shape)}\n".encode())
            digest.update(bytes_of(leaf))
        else:
            digest.update(f"{name} {leaf!r}\n".encode())
    return digest.hexdigest()
