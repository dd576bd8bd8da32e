"""A file of work that can be done again, such as blame's: nested tensors and plain values, with a checksum.

It is a safetensors file. One tensor holds all that isn't a tensor, and the last holds a hash of every byte before it.
"""

import io
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import xxhash
from torch import Tensor

from cm6.files import atomic_write
from cm6.store.checkpoint import NUMPY_TYPES
from cm6.store.nested import leaves, with_leaves
from cm6.store.tensor_files import Spread, safetensors_pieces

_HASH_BYTES, _CHUNK = 16, 1 << 22
_REST, _HASH = "~rest", "~~hash"  # With these names and types, the hash comes last.


def write_work(path: Path, value: Any, leader: bool = True) -> None:
    """Each process that holds a part of a Spread calls this, and the leader writes."""
    tensors = {name: leaf for name, leaf in leaves(value) if _lies_apart(leaf)}
    torch.save(with_leaves(value, lambda name, leaf: None if name in tensors else leaf), rest := io.BytesIO())
    tensors[_REST] = torch.frombuffer(rest.getbuffer(), dtype=torch.uint8)
    tensors[_HASH] = torch.zeros(_HASH_BYTES, dtype=torch.bool)
    pieces = safetensors_pieces(tensors)
    try:
        if leader:
            with atomic_write(path) as file:
                file.writelines(_with_hash_last(pieces))
    finally:  # Even if the disk is full, the others wait for their pieces to be taken.
        deque(pieces, 0)


def _lies_apart(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | Spread) and leaf.dtype != torch.complex128  # safetensors lacks that type.


def _with_hash_last(pieces: Iterator[bytes | memoryview]) -> Iterator[bytes | memoryview]:
    digest, earlier = xxhash.xxh3_128(), next(pieces)
    for piece in pieces:
        digest.update(earlier)
        yield earlier
        earlier = piece
    yield digest.digest()


def is_sound(path: Path) -> bool:
    """Is it there, with the bytes that were written?"""
    if not path.is_file():
        return False
    digest, length = xxhash.xxh3_128(), path.stat().st_size - _HASH_BYTES
    with path.open("rb") as file:
        for start in range(0, length, _CHUNK):
            digest.update(file.read(min(_CHUNK, length - start)))
        return file.read() == digest.digest()


def read_work(path: Path) -> Any:
    """Of a file that `is_sound`. Its tensors are whole, and mapped."""
    tensors = safetensors.torch.load_file(path)
    with torch.serialization.safe_globals(NUMPY_TYPES):
        rest = torch.load(io.BytesIO(tensors[_REST].numpy().data), "cpu", weights_only=True)
    return with_leaves(rest, tensors.get)
