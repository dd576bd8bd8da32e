"""A state as one record on its way into a curriculum, and the scratch file that holds those records."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cm6.context import POSITION_SLOTS
from cm6.hashing import hash_slots, mix
from cm6.readers.encoder import Rows
from cm6.rows import CONTEXT_SLOTS, INPUT_SLOTS, ORIGIN, TARGETS, Array

STATE = np.dtype(
    [
        ("x", "<u2", INPUT_SLOTS),
        ("y", "<u2", TARGETS),
        ("source", "u1"),
        ("phase", "u1"),
        ("kind", "u1"),
        ("origin", ORIGIN),
        ("context", "<u8"),  # hashes
        ("position", "<u8"),
        ("precedence", "<u8"),  # among equals, the lowest stays
    ]
)

# What stays in memory of a state that is in the scratch file.
HANDLE = np.dtype([("key", "<u8"), ("precedence", "<u8"), ("place", "<i8")])

_CHUNK = 1 << 16


def new_states(rows: Rows) -> Array:
    states = np.zeros(len(rows.x), STATE)
    states["x"], states["y"], states["phase"] = rows.x, rows.y, rows.phase
    states["origin"]["ply"] = rows.ply
    states["context"] = context_hashes(rows.x)
    states["position"] = hash_slots(rows.x[:, POSITION_SLOTS])
    return states


def context_hashes(x: Array) -> Array:
    return hash_slots(x[:, :CONTEXT_SLOTS])


class Scratch:
    """An append-only file of states, so that memory holds 24 bytes of each instead of 289."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._count = 0

    def append(self, states: Array) -> Array:
        """Store the states and return their places."""
        with self._path.open("ab") as file:
            file.write(states.tobytes())
        self._count += len(states)
        return np.arange(self._count - len(states), self._count)

    def read(self, places: Array) -> Array:
        return self._states()[places]

    def column(self, name: str, places: Array) -> Array:
        return self._states()[name][places]

    def chunks(self, places: Array, size: int = _CHUNK) -> Iterator[Array]:
        return (self.read(places[start : start + size]) for start in range(0, len(places), size))

    def _states(self) -> Array:
        return np.asarray(np.memmap(self._path, STATE, mode="r")) if self._count else np.zeros(0, STATE)


class Sample:
    """A seeded choice of at most `limit` states from a stream, one for each value of the hash named `by`.

    It keeps the states whose seeded hash is lowest. Every distinct state is thus as likely to stay as any other,
    wherever it comes in the input and however often, and memory follows `limit` rather than the input.
    """

    def __init__(self, scratch: Scratch, by: str, limit: int, seed: int) -> None:
        self._scratch, self._by, self._limit = scratch, by, limit
        self._salt = mix(np.array([seed]))
        self._threshold = np.iinfo(np.uint64).max if limit else 0
        self._parts = [np.zeros(0, HANDLE)]
        self._held = 0
        self.offered = 0

    def offer(self, states: Array) -> None:
        self.offered += len(states)
        keys = mix(states[self._by], self._salt)
        wanted = keys <= self._threshold
        handles = np.zeros(np.count_nonzero(wanted), HANDLE)
        handles["key"], handles["precedence"] = keys[wanted], states["precedence"][wanted]
        handles["place"] = self._scratch.append(states[wanted])
        self._parts.append(handles)
        self._held += len(handles)
        if self._held > 1.5 * self._limit:
            self._compact()

    def places(self) -> Array:
        """The chosen states' places in the scratch file. Any prefix is itself a fair choice."""
        self._compact()
        return self._parts[0]["place"]

    def _compact(self) -> None:
        handles = np.concatenate(self._parts)
        handles = handles[first_of_each(handles["key"], handles["precedence"])[: self._limit]]
        self._parts, self._held = [handles], len(handles)
        if 0 < len(handles) == self._limit:
            self._threshold = handles["key"][-1]


def first_of_each(keys: Array, precedence: Array) -> Array:
    """For each distinct key, in ascending order, the index with the lowest precedence, and then the earliest."""
    order = np.lexsort((precedence, keys))
    keys = keys[order]
    first = np.ones(len(keys), bool)
    first[1:] = keys[1:] != keys[:-1]
    return order[first]
