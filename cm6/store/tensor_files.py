"""Tensors in safetensors files, written one at a time, so that no process has to hold them all."""

import itertools
import json
import math
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from cm6.files import Guard, atomic_write

# In the order in which safetensors stores them, which keeps each tensor aligned.
_TYPES = {torch.int64: "I64", torch.float64: "F64", torch.complex64: "C64", torch.float32: "F32", torch.int32: "I32"}
_TYPES |= {torch.bfloat16: "BF16", torch.float16: "F16", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8"}
_TYPES |= {torch.bool: "BOOL"}


@dataclass(frozen=True)
class Spread:
    """A tensor whose rows are divided among the processes as by `chunk`. Each has its own in host memory."""

    own: Tensor
    shape: torch.Size
    group: dist.ProcessGroup

    @property
    def dtype(self) -> torch.dtype:
        return self.own.dtype

    def same_rows_of(self, whole: Tensor) -> Tensor:
        start = self.group.rank() * -(-self.shape[0] // self.group.size())
        return whole[start : start + len(self.own)]

    def pieces(self) -> Iterator[Tensor]:
        """The leader gets them in order, and every other process sends its own."""
        if self.group.rank():
            if len(self.own):
                dist.send(self.own, 0, self.group)
            return
        yield self.own
        for rank, start in enumerate(range(len(self.own), self.shape[0], len(self.own) or 1), 1):
            piece = torch.empty_like(self.own[: self.shape[0] - start])
            dist.recv(piece, rank, self.group)
            yield piece


Stored = Mapping[str, Tensor | Spread]


def bytes_of(tensor: Tensor) -> memoryview:
    plain = tensor.detach().view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor.detach()  # NumPy has none.
    return np.ascontiguousarray(plain.cpu().numpy()).reshape(-1).view(np.uint8).data


def safetensors_pieces(tensors: Stored, metadata: dict[str, str] | None = None) -> Iterator[bytes | memoryview]:
    """The bytes of `safetensors.torch.save`, which would hold them all at once, and refuse tied weights."""
    order = sorted(tensors.items(), key=lambda pair: (list(_TYPES).index(pair[1].dtype), pair[0]))
    ends = list(itertools.accumulate((math.prod(one.shape) * one.dtype.itemsize for _, one in order), initial=0))
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    for (name, tensor), offsets in zip(order, itertools.pairwise(ends), strict=True):
        header[name] = {"dtype": _TYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for _, tensor in order:
        yield from map(bytes_of, tensor.pieces() if isinstance(tensor, Spread) else [tensor])


def write_files(files: Mapping[Path, Stored], guard: Guard, leader: bool = True) -> None:
    """Each process that holds a part of them calls this, and the leader writes."""
    streams = {path: safetensors_pieces(tensors) for path, tensors in files.items()}
    try:
        for path, pieces in streams.items() if leader else ():
            with atomic_write(path, guard) as file:
                file.writelines(pieces)
    finally:  # Even if the disk is full, the others wait for their pieces to be taken.
        deque(itertools.chain(*streams.values()), 0)
