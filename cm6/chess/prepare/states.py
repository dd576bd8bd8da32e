"""A state as one record on its way into a curriculum, and the scratch file that holds those records."""

import errno
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cm6.chess import packed
from cm6.chess.prepare.keys import hashes_of
from cm6.chess.readers import bitboards as bb
from cm6.chess.readers.encoder import contexts, phases
from cm6.chess.readers.lines import Lines
from cm6.chess.rows import NO_RESULT, ORIGIN, OUTCOME, TARGETS, from_movers_side, set_targets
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


def new_states(lines: Lines, sources: Array | int = 0, results: Array | int = NO_RESULT) -> tuple[Array, Array]:
    """A state for each move, and the hash of its context. `sources` and `results` are by line, or for all."""
    states, packed_contexts = np.zeros(len(lines.ply), STATE), contexts(lines, sources)
    states["context"], states["y"], states["phase"] = packed_contexts, lines.targets.T, phases(lines)
    states["position"], hashes = hashes_of(packed_contexts)
    states["source"], results = (np.broadcast_to(by_line, len(lines))[lines.line] for by_line in (sources, results))
    states["outcome"] = from_movers_side(results, lines.evals, bb.black_to_move(lines.boards))
    states["origin"]["ply"] = lines.ply
    return states, hashes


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
