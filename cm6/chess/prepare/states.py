"""States on their way into a curriculum: their record, its hashes, the scratch file, and a seeded choice of them."""

import errno
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cm6.chess import context, packed
from cm6.chess.context import CONTEXT_SLOTS, NO_RESULT, ORIGIN, OUTCOME, TARGETS, from_movers_side, set_targets
from cm6.chess.readers import bitboards as bb
from cm6.chess.readers.compiled import compiled
from cm6.chess.readers.encoder import contexts, phases
from cm6.chess.readers.lines import Lines
from cm6.hashing import mix, pair_weights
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

_POSITION_BYTES = packed.FIELDS_AT + 3
_EMPTY = context.PIECE.first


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


def hashes_of(contexts: Array) -> tuple[Array, Array]:
    """`position_hashes` and `context_hashes`, without unpacking: each byte adds a term that a table can hold."""
    positions, wholes = _sums(np.ascontiguousarray(contexts), _TERMS, _HISTORY_WEIGHTS, _UNUSED)
    return mix(positions), mix(wholes)


def _terms() -> Array:
    """By byte and value."""
    x = packed.unpack(np.arange(256, dtype=np.uint8).repeat(packed.BYTES).reshape(256, -1))
    weighted = x[:, :CONTEXT_SLOTS].T * _WEIGHTS[:, None]
    return np.concatenate([weighted[0:64:2] + weighted[1:64:2], weighted[64 : context.SOURCE.slot + 1]])


_WEIGHTS = np.outer(pair_weights(CONTEXT_SLOTS // 2), np.array([1, 1 << 16], np.uint64)).ravel()
_TERMS, _HISTORY_WEIGHTS = _terms(), _WEIGHTS[context.HISTORY_SLOTS].reshape(-1, 3)
_UNUSED = (context.UNKNOWN * _WEIGHTS[context.SOURCE.slot + 1 : context.HISTORY_SLOTS.start]).sum()


@compiled
def _sums(contexts: Array, terms: Array, history_weights: Array, unused: np.uint64) -> Array:
    sums = np.empty((2, len(contexts)), np.uint64)
    for row in range(len(contexts)):
        total = np.uint64(0)
        for byte in range(packed.HISTORY_AT):
            if byte == _POSITION_BYTES:
                sums[0, row] = total
            total += terms[byte, contexts[row, byte]]
        for age in range(context.HISTORY_MOVES):
            at = packed.HISTORY_AT + 2 * age
            move = np.int64(contexts[row, at]) | np.int64(contexts[row, at + 1]) << 8
            for part, token in enumerate((move & 63, move >> 6 & 63, _EMPTY + (move >> 12))):
                total += np.uint64(token if move else context.UNKNOWN) * history_weights[age, part]
        sums[1, row] = total + unused
    return sums


@dataclass(frozen=True)
class Handles:
    """What stays in memory of states that are in the scratch file."""

    key: Array  # a seeded hash of the context or the position
    precedence: Array  # among states with one key, the lowest stays
    place: Array

    @staticmethod
    def joined(parts: Sequence["Handles"]) -> "Handles":
        parts = [Handles(np.zeros(0, np.uint64), np.zeros(0, np.uint64), np.zeros(0, np.int64)), *parts]
        return Handles(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def __len__(self) -> int:
        return len(self.key)

    def __getitem__(self, which: Array | slice) -> "Handles":
        return Handles(self.key[which], self.precedence[which], self.place[which])


def keys_of(hashes: Array, seed: int) -> Array:
    return mix(hashes, mix(np.array([seed])))


class Sample:
    """At most `limit` states, one for each key.

    It keeps the lowest keys. Every distinct state is thus as likely to stay as any other, wherever it comes in the
    input and however often, and memory follows `limit` rather than the input.
    """

    def __init__(self, limit: int) -> None:
        self.threshold = np.iinfo(np.uint64).max if limit else 0  # No state with a higher key can stay.
        self._limit = limit
        self._parts = [Handles.joined([])]
        self._held = 0

    def offer(self, handles: Handles) -> None:
        self._parts.append(handles)
        self._held += len(handles)
        if self._held > 1.5 * self._limit:
            self.chosen()

    def chosen(self) -> Handles:
        """By ascending key, so that any prefix is itself a fair choice."""
        if len(self._parts) > 1:
            held = Handles.joined(self._parts)
            self._parts.clear()
            held = held[first_of_each(held.key, held.precedence)[: self._limit]]
            self._parts, self._held = [held], len(held)
            if 0 < len(held) == self._limit:
                self.threshold = int(held.key[-1])
        return self._parts[0]


def first_of_each(keys: Array, precedence: Array) -> Array:
    """For each distinct key, in ascending order, the index with the lowest precedence, and then the earliest."""
    order, first = sort_hashes(keys, precedence)
    return order[first]


def sort_hashes(keys: Array, precedence: Array) -> tuple[Array, Array]:
    """Their order, and flags for the first of each key in it.

    Their first bits nearly always decide. With an index in place of the last, a plain sort does, which is far faster.
    """
    bits = np.uint64(len(keys).bit_length())
    marked = keys >> bits << bits | np.arange(len(keys), dtype=np.uint64)
    marked.sort()
    order, first = (marked & ~(~np.uint64(0) << bits)).view(np.int64), np.ones(len(keys), bool)
    marked >>= bits
    first[1:] = marked[1:] != marked[:-1]
    shared = np.flatnonzero(~(first & np.roll(first, -1)))  # Only these need the slow sort.
    rivals = order[shared]
    order[shared] = rivals = rivals[np.lexsort((precedence[rivals], keys[rivals]))]
    first[shared[1:]] = keys[rivals[1:]] != keys[rivals[:-1]]
    return order, first
