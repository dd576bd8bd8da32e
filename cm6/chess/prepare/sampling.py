"""A seeded choice of states from a stream that is too long to keep."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cm6.hashing import mix
from cm6.types import Array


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
    order = np.argsort(keys)
    ordered = keys[order]
    first = np.ones(len(keys), bool)
    first[1:] = ordered[1:] != ordered[:-1]
    # Few keys come twice, and only those need the slow sort.
    shared = np.flatnonzero(~(first & np.roll(first, -1)))
    rivals = order[shared]
    order[shared] = rivals[np.lexsort((rivals, precedence[rivals], ordered[shared]))]
    return order[first]
