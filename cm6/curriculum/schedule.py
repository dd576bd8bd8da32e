"""Builds schedule.bin, the only source of sample order. docs/formats.md gives the rule."""

import hashlib
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cm6.errors import UserError
from cm6.rows import INPUT_SLOTS, ORDINARY, SERIALIZED_SLOTS, SHOWINGS, SOURCES, TARGETS, Array

ENTRY = np.dtype([("record", "<u8"), ("ordinal", "u1"), ("tie", "<u2")])
DEFAULT_SEED = 20261029

_CHUNK = 1 << 18
_THEORY_KEY = 100


def write_schedule(path: Path, source: Array, kind: Array, offsets: Array, seed: int) -> dict[str, int | str]:
    """Write the schedule for these labels to a new file, and return its summary."""
    ordinary = [np.flatnonzero((kind == ORDINARY) & (source == pool)) for pool in range(SOURCES)]
    theory = np.flatnonzero(kind != ORDINARY)
    pairs = len(ordinary[0])
    if pairs != len(ordinary[1]):
        raise UserError(f"The sources have {pairs:,} and {len(ordinary[1]):,} ordinary states. Cut them to one size.")
    with path.open("xb") as file:
        for stage in range(SHOWINGS):
            start, stop = pairs * stage // SHOWINGS, pairs * (stage + 1) // SHOWINGS
            middle = start + (stop - start) // 2
            for chunks in (
                _pairs(ordinary, seed, start, middle),
                _window(theory, offsets, seed, stage),
                _pairs(ordinary, seed, middle, stop),
            ):
                file.writelines(chunk.tobytes() for chunk in chunks)
    entries = SOURCES * pairs + SHOWINGS * len(theory)
    return {
        "seed": seed,
        "theory_layout": "windows",
        "unique_states": len(kind),
        "ordinary_positions_per_source": pairs,
        "theory_states": len(theory),
        "decision_exposures": entries,
        "prediction_targets": entries * TARGETS,
        "input_slots": entries * INPUT_SLOTS,
        "unique_serialized_slots": len(kind) * SERIALIZED_SLOTS,
        "schedule_bytes": entries * ENTRY.itemsize,
    }


def _pairs(ordinary: list[Array], seed: int, start: int, stop: int) -> Iterator[Array]:
    streams = [_permuted(ids, seed + pool, start, stop) for pool, ids in enumerate(ordinary)]
    for ids in zip(*streams, strict=True):
        entries = np.zeros(SOURCES * len(ids[0]), ENTRY)
        entries["record"] = np.column_stack(ids).ravel()
        yield entries


def _window(theory: Array, offsets: Array, seed: int, showing: int) -> Iterator[Array]:
    for ids in _permuted(theory, seed + _THEORY_KEY, 0, len(theory)):
        tie_counts = (offsets[ids + 1] - offsets[ids]).astype(np.int64)
        entries = np.zeros(len(ids), ENTRY)
        entries["record"] = ids
        entries["ordinal"] = showing
        entries["tie"] = (ids + seed % tie_counts + showing) % tie_counts
        yield entries


def _permuted(items: Array, key: int, start: int, stop: int) -> Iterator[Array]:
    """Places `start` to `stop` of the affine permutation of `items` under `key`, in chunks."""
    size = len(items)
    if size == 0:
        return
    shift = _number(f"{key}:b") % size
    stride = 1 + _number(f"{key}:a") % size
    while math.gcd(stride, size) != 1:
        stride = (stride + 1) % size or 1
    for first in range(start, stop, _CHUNK):
        places = np.arange(min(_CHUNK, stop - first))
        yield items[((stride * first + shift) % size + stride * places) % size]


def _number(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")
