"""Converts a user's own order of states, a composite schedule, into entries."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cm6.chess.rows import ORDINARY, SOURCES
from cm6.chess.schedule import Labels
from cm6.data.schedule import ENTRY
from cm6.errors import UserError
from cm6.types import Array

COMPOSITE = "composite"

_PACKED = np.dtype([("kind", "u1"), ("source", "u1"), ("row", "<u4"), ("exposure", "u1")])
_CHUNK = 1 << 18


def open_composite(path: Path) -> Array:
    size = path.stat().st_size
    if size == 0 or size % _PACKED.itemsize:
        raise UserError(
            f"{path} has {size:,} bytes, not one or more entries of 7. Write them with no header or padding."
        )
    return np.memmap(path, _PACKED, mode="r")


def composite_entries(packed: Array, labels: Labels) -> Iterator[Array]:
    groups = labels.ordinary_ids()
    groups += [np.flatnonzero((labels.kind != ORDINARY) & (labels.source == source)) for source in range(SOURCES)]
    sizes, all_ids = np.array(list(map(len, groups))), np.concatenate(groups)
    for start in range(0, len(packed), _CHUNK):
        chunk = packed[start : start + _CHUNK]
        known = (chunk["kind"] <= 1) & (chunk["source"] < SOURCES)
        group = np.where(known, SOURCES * chunk["kind"] + chunk["source"], 0)
        if (bad := ~known | (chunk["row"] >= sizes[group])).any():
            index = bad.argmax()
            kind, source, row, _ = chunk[index].tolist()
            limit = f"there are {sizes[group[index]]:,} such rows" if known[index] else "kind and source are 0 or 1"
            raise UserError(
                f"Entry {start + index} of the composite schedule names kind {kind}, source {source}, row {row}, "
                f"but {limit}. Write it again for these rows."
            )
        ids, entries = all_ids[(np.cumsum(sizes) - sizes)[group] + chunk["row"]], np.zeros(len(chunk), ENTRY)
        entries["record"], entries["ordinal"] = ids, chunk["exposure"]
        entries["tie"] = chunk["exposure"] % labels.tie_counts(ids)
        yield entries
