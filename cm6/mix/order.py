"""A mix's schedule: each part as an endless stream, and the streams of a stage evenly interleaved."""

from collections.abc import Iterator, Sequence

import numpy as np

from cm6.data.curriculum import Curriculum, showing_counts, take
from cm6.data.passes import MOST_SHOWINGS, content_of, pass_places
from cm6.data.schedule import ENTRY
from cm6.errors import UserError
from cm6.types import Array

_CHUNK = 1 << 18


class Stream:
    """A part's own schedule, and then its entries in a fresh order for each further pass."""

    def __init__(self, name: str, part: Curriculum, first_id: int, seed: int) -> None:
        self._name, self._part, self._first_id, self._seed = name, part, first_id, seed
        self._content, self._taken = content_of(part.manifest.hashes()), 0
        self._repeats = bool(showing_counts(part).max() > 1)
        self.seen = np.zeros(part.states, np.uint8)

    def take(self, count: int) -> Array:
        pieces, length = [np.empty(0, ENTRY)], len(self._part.schedule)
        while count:
            number, first = divmod(self._taken, length)
            places = np.arange(first, min(first + count, length))
            pieces.append(self._entries(pass_places(places, length, self._seed, self._content, number), number))
            self._taken, count = self._taken + len(places), count - len(places)
        return np.concatenate(pieces)

    def _entries(self, places: Array, number: int) -> Array:
        entries = take(self._part.schedule, places)
        ids = entries["record"].astype(np.int64)
        showings = self.seen[ids] + (_earlier_alike(ids) if self._repeats else np.int64(0))
        if showings.max() >= MOST_SHOWINGS:
            raise UserError(f"The mix would show a state of {self._name} over {MOST_SHOWINGS} times. Give it less.")
        np.add.at(self.seen, ids, np.uint8(1))
        if number:  # Each showing takes the tie after that of the one before.
            entries["tie"] = (entries["tie"] + showings - entries["ordinal"]) % self._part.tie_counts(ids)
        entries["record"], entries["ordinal"] = ids + self._first_id, showings
        return entries


def _earlier_alike(ids: Array) -> Array:
    """For each id, how often it has come before.

    >>> _earlier_alike(np.array([7, 3, 7, 7, 3])).tolist()
    [0, 0, 1, 2, 1]
    """
    order, counts = ids.argsort(kind="stable"), np.empty(len(ids), np.int64)
    counts[order] = np.arange(len(ids)) - ids[order].searchsorted(ids[order])
    return counts


def interleaved(streams: Sequence[Stream], counts: Sequence[int]) -> Iterator[Array]:
    """Entry j of a part's c has the place (2j + 1) / 2c in the stage, and the earlier part wins a draw."""
    slices = -(-sum(counts) // _CHUNK)
    for number in range(slices):
        spans = [range(*((2 * edge * c + slices - 1) // (2 * slices) for edge in (number, number + 1))) for c in counts]
        places = [(2 * np.arange(at.start, at.stop) + 1) / max(2 * c, 1) for at, c in zip(spans, counts, strict=True)]
        entries = np.concatenate([stream.take(len(at)) for stream, at in zip(streams, spans, strict=True)])
        yield entries.take(np.concatenate(places).argsort(kind="stable"))
