"""A state as one record on its way into a curriculum, and the scratch file that holds those records."""

import errno
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cm6.chess import packed
from cm6.chess.context import position_hashes
from cm6.chess.readers.encoder import Rows
from cm6.chess.rows import NO_EVAL, NO_RESULT, ORIGIN, OUTCOME, TARGETS, set_targets
from cm6.types import Array

STATE = np.dtype(
    [
        ("position", "<u8"),
        ("origin", ORIGIN),
        ("context", "u1", packed.BYTES),
        ("y", "u1", TARGETS),
        ("outcome", OUTCOME),
        *((label, "u1") for label in ("source", "phase", "kind")),
    ],
    align=True,
)

_CHUNK = 1 << 13


def new_states(rows: Rows, positions: Array | None = None) -> Array:
    """`positions` has their hashes, if those are at hand."""
    states = np.zeros(len(rows.x), STATE)
    states["position"] = position_hashes(rows.x) if positions is None else positions
    states["context"], states["y"], states["phase"] = packed.pack(rows.x), rows.y, rows.phase
    states["outcome"]["result"], states["outcome"]["eval"] = NO_RESULT, NO_EVAL
    return states


def inputs_of(states: Array) -> Array:
    x = packed.unpack(states["context"])
    set_targets(x, states["y"])
    return x


class Scratch:
    """A file of states that any process may append to, so that memory holds only their places in it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.touch()

    def append(self, states: Array) -> Array:
        """Store the states and return their places. One write is never interleaved with another process's."""
        with self.path.open("ab", buffering=0) as file:
            if file.write(np.ascontiguousarray(states).view(np.uint8).data) != states.nbytes:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self.path))
            stop = file.tell() // STATE.itemsize
        return np.arange(stop - len(states), stop)

    def read(self, places: Array) -> Array:
        return self._states().take(places)

    def chunks(self, places: Array, size: int = _CHUNK) -> Iterator[Array]:
        states = self._states()
        return (states.take(places[start : start + size]) for start in range(0, len(places), size))

    def _states(self) -> Array:
        count = self.path.stat().st_size // STATE.itemsize
        return np.asarray(np.memmap(self.path, STATE, "r", shape=count)) if count else np.zeros(0, STATE)
