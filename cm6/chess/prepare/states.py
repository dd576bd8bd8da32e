"""A state as one record on its way into a curriculum, and the scratch file that holds those records."""

import errno
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cm6.chess import context
from cm6.chess.readers.encoder import Rows
from cm6.chess.rows import INPUT_SLOTS, ORIGIN, TARGETS, set_targets
from cm6.types import Array

# The slots that are in use, each in as few bytes as its tokens need. The scratch file's size sets the speed.
_PARTS = {
    "squares": ("u1", slice(0, context.TURN.slot)),
    "rules": ("u1", slice(context.TURN.slot, context.PLAYER_SLOTS.start)),
    "players": ("<u2", context.PLAYER_SLOTS),
    "history": ("u1", context.HISTORY_SLOTS),
}
STATE = np.dtype(
    [
        ("origin", ORIGIN),
        *((name, kind, slots.stop - slots.start) for name, (kind, slots) in _PARTS.items()),
        ("y", "<u2", TARGETS),
        *((label, "u1") for label in ("source", "phase", "kind")),
    ],
    align=True,
)

_CHUNK = 1 << 13


def new_states(rows: Rows) -> Array:
    states = np.zeros(len(rows.x), STATE)
    for name, (_, slots) in _PARTS.items():
        states[name] = rows.x[:, slots]
    states["y"], states["phase"] = rows.y, rows.phase
    return states


def inputs_of(states: Array) -> Array:
    x = np.full((len(states), INPUT_SLOTS), context.UNKNOWN, np.uint16)
    for name, (_, slots) in _PARTS.items():
        x[:, slots] = states[name]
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
