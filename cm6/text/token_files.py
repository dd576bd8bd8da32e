"""One file of tokens: where they start, their type and their number, by its header or else by their looks."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import BinaryIO

import numpy as np

from cm6.errors import UserError
from cm6.types import Array

DTYPES = ("uint8", "uint16", "uint32", "int32", "int64")

# llm.c's header is 256 int32: a date as the magic number, a version, the number of tokens, and then zeros.
_LLMC_BYTES = 1024
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLMC_DATES = range(20240000, 20400000)  # Its weights, tokenizers and questions start alike.

_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, as torch.save and numpy.savez write",
    b"\x1f\x8b\x08": "compressed with gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ\x00": "compressed with xz",
    b"\x80\x04\x95": "a pickle",
    b"\x80\x05\x95": "a pickle",
    b"version https://git-lfs": "a Git LFS pointer",
}

_CHUNK = 1 << 22
_SAMPLE = 1 << 16

_FEWEST = 32  # tokens that show a pattern


@dataclass(frozen=True)
class Shard:
    path: Path
    dtype: np.dtype[np.integer]
    offset: int  # in bytes
    length: int  # in tokens
    assumed: bool = False  # Neither a header nor the user gave the type.

    def chunks(self, size: int = _CHUNK) -> Iterator[Array]:
        """Plain reads, because a thousand mapped shards would hold a thousand open files."""
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, self.length, size):
                count = min(size, self.length - start)
                if len(chunk := np.fromfile(file, self.dtype, count)) < count:
                    raise UserError(f"{self.path} shrank while it was read. Prepare it once it is fully written.")
                yield chunk

    def doubt(self) -> str | None:
        """Why the tokens don't look like this type, if they don't."""
        return misfit(next(self.chunks(_SAMPLE))) if self.length else None


def has_header(path: Path) -> bool:
    start = _start(path)
    return start.startswith(np.lib.format.MAGIC_PREFIX) or _is_llmc(start)


def open_shard(path: Path, dtype: str | None) -> Shard:
    """`dtype` is what the user says that the file holds."""
    if not has_header(path):
        return _flat(path, dtype)
    with path.open("rb") as file:
        shard = _llmc(path, file) if _is_llmc(_start(path)) else _npy(path, file)
        size = file.seek(0, os.SEEK_END)
    if dtype not in (None, shard.dtype.name):
        raise UserError(f"The header of {path} says {shard.dtype.name}, and --dtype says {dtype}. Leave the flag out.")
    if size != (expected := shard.offset + shard.length * shard.dtype.itemsize):
        fault = "is cut off" if size < expected else "goes on past its end"
        raise UserError(
            f"{path} {fault}: it has {size:,} bytes, and its header's {shard.length:,} tokens of {shard.dtype.name} "
            f"make {expected:,}. Fetch or write it again."
        )
    return shard


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_LLMC_BYTES)


def _is_llmc(start: bytes) -> bool:
    magic = int.from_bytes(start[:4], "little")
    padded = len(start) == _LLMC_BYTES and not any(start[_LLMC_BYTES // 2 :])
    return (magic, int.from_bytes(start[4:8], "little")) in _LLMC_DTYPES or (magic in _LLMC_DATES and padded)


def _llmc(path: Path, file: BinaryIO) -> Shard:
    magic, version, length = (int.from_bytes(file.read(4), "little") for _ in range(3))
    if (magic, version) not in _LLMC_DTYPES:
        known = " and ".join(f"{magic} version {version}" for magic, version in _LLMC_DTYPES)
        raise UserError(
            f"{path} has a header like llm.c's, with the magic number {magic} and version {version}. "
            f"Token files have {known}. Give shards of tokens."
        )
    return Shard(path, np.dtype(_LLMC_DTYPES[magic, version]), _LLMC_BYTES, length)


def _npy(path: Path, file: BinaryIO) -> Shard:
    npy = np.lib.format
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
    except (ValueError, SyntaxError, TokenError) as error:
        raise UserError(f"{path} has a .npy header that is cut off or damaged. Fetch or write it again.") from error
    if dtype.kind not in "iu":
        raise UserError(f"The .npy header of {path} says {dtype}. Save the tokens as integers.")
    if not shape or sum(size != 1 for size in shape) > 1:
        raise UserError(
            f"{path} has the shape {shape}, but a token file must have one dimension. "
            "Save it with ravel(), or keep its rows apart with `cm6 prepare arrays`."
        )
    return Shard(path, dtype, file.tell(), int(np.prod(shape)))


def _flat(path: Path, dtype: str | None) -> Shard:
    start, size = _start(path), path.stat().st_size
    if dtype is None:
        for signature, what in _OTHER_FORMATS.items():
            if start.startswith(signature):
                raise UserError(
                    f"{path} is {what}. Give the tokens themselves, or, if this file really holds raw tokens, give "
                    f"their type with --dtype."
                )
        if path.suffix == ".npy":
            raise UserError(f"{path} has no .npy header. If it is flat tokens, give their type with --dtype.")
        if size % 2:
            raise UserError(f"{path} has an odd number of bytes, so it is cut off, or needs --dtype uint8.")
    form = np.dtype(dtype or "uint16").newbyteorder("<")
    if size % form.itemsize:
        raise UserError(
            f"{path} has {size:,} bytes, so it is cut off or not {dtype}. Write it again, or correct --dtype."
        )
    return Shard(path, form, 0, size // form.itemsize, assumed=dtype is None)


def misfit(tokens: Array) -> str | None:
    """What gives the width away, if anything does.

    >>> misfit(np.arange(1000, dtype="<u4").view("<u2"))
    'every other token is 0 or close to it, as when the tokens are wider'
    >>> misfit(np.frombuffer(b"the quick brown fox jumps over the lazy dog. " * 20, "<u2"))
    "each token's halves look like two tokens, as when the tokens are narrower"
    >>> misfit(np.arange(1000, dtype="<u2"))
    """
    if len(tokens) < _FEWEST:
        return None
    signed = tokens.view(f"<i{tokens.itemsize}").astype(np.int64)  # The upper half of a negative token is -1.
    if _are_upper_halves(signed[1::2], signed[::2]) or _are_upper_halves(signed[::2], signed[1::2]):
        return "every other token is 0 or close to it, as when the tokens are wider"
    if tokens.itemsize in (2, 4) and _are_pairs(np.unique(tokens)):
        return "each token's halves look like two tokens, as when the tokens are narrower"
    return None


def _are_upper_halves(upper: Array, lower: Array) -> bool:
    """An upper half counts whole multiples of what a lower one holds, so it has few values, and small ones."""
    if not upper.any():
        return bool(lower.any())
    return bool(np.abs(upper).max() < 256 < np.abs(lower).max()) and 4 * len(np.unique(upper)) <= len(np.unique(lower))


def _are_pairs(distinct: Array) -> bool:
    """Real tokens have lower halves of every value. Pairs of narrower ones draw both halves from one small set."""
    halves = distinct.view(f"<u{distinct.itemsize // 2}")
    lower, upper = set(halves[::2].tolist()), set(halves[1::2].tolist())
    values = 256**halves.itemsize
    by_chance = values * (1 - (1 - 1 / values) ** len(distinct))
    return len(lower) < 0.9 * by_chance and 3 * len(lower & upper) > 2 * len(lower | upper)
