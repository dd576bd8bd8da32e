"""The one way to shuffle and to repeat: a schedule comes first as it is, and then in a fresh order for each pass."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from cm6.data.curriculum import Curriculum, showing_counts, take
from cm6.data.manifest import ENTRY, SCHEDULE, entry_type
from cm6.errors import UserError
from cm6.hashing import key_of, mix
from cm6.types import Array
from cm6.upgrades import order_salt

MOST_SHOWINGS = 1_000_000
MOST_ENTRIES = 10**11

_ROUNDS = 8
_CHUNK = 1 << 18


def check_passes(passes: float) -> None:
    if not isinstance(passes, int | float | np.number) or not 0 < passes <= MOST_SHOWINGS:
        raise UserError(f"--passes must be above 0, and at most {MOST_SHOWINGS:,}, not {passes!r}.")


class Stream:
    """The first `total` entries of a curriculum's endless passes."""

    def __init__(self, name: str, part: Curriculum, total: int, seed: int, first_id: int = 0) -> None:
        self._part, self._first_id, self._taken = part, first_id, 0
        self._key = f"{seed}:{order_salt(part.manifest.format, content_of(part.manifest.hashes()))}"
        in_a_pass, passes = int(showing_counts(part).max()), total / len(part.schedule)
        if (most := math.ceil(passes) * in_a_pass) > MOST_SHOWINGS:
            raise UserError(
                f"{passes:,.2f} epochs of {name} would train on a sample {most:,} times, and the limit is "
                f"{MOST_SHOWINGS:,}. Use fewer epochs."
            )
        self._repeats, self.entry_type = in_a_pass > 1, entry_type(wide=most > np.iinfo(ENTRY["ordinal"]).max)
        self.seen = np.zeros(part.states, self.entry_type["ordinal"])

    def take(self, count: int) -> Array:
        pieces, length = [np.empty(0, self.entry_type)], len(self._part.schedule)
        while count:
            number, first = divmod(self._taken, length)
            places = np.arange(first, min(first + count, length))
            pieces.append(self._entries(shuffled(places, length, f"{self._key}:{number}") if number else places))
            self._taken, count = self._taken + len(places), count - len(places)
        return np.concatenate(pieces)

    def _entries(self, places: Array) -> Array:
        entries = take(self._part.schedule, places).astype(self.entry_type)
        ids = entries["record"].astype(np.int64)
        showings = self.seen[ids] + (earlier_alike(ids) if self._repeats else np.int64(0))
        np.add.at(self.seen, ids, self.seen.dtype.type(1))
        if self._taken >= len(self._part.schedule):  # Each showing takes the tie after that of the one before.
            entries["tie"] = (entries["tie"] + showings - entries["ordinal"]) % self._part.tie_counts(ids)
        entries["record"], entries["ordinal"] = ids + self._first_id, showings
        return entries


def earlier_alike(ids: Array) -> Array:
    """For each id, how often it has come before.

    >>> earlier_alike(np.array([7, 3, 7, 7, 3])).tolist()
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


def shuffled(places: Array, length: int, key: str) -> Array:
    """The items at these places in a permutation of `length`. Unlike a sort, it needs no memory for the others.

    A Feistel network permutes the numbers of an even count of bits. One that lands past `length` goes round again.

    >>> sorted(shuffled(np.arange(7), 7, "any key").tolist())
    [0, 1, 2, 3, 4, 5, 6]
    """
    half = np.uint64(max(2, ((length - 1).bit_length() + 1) // 2))
    low_bits = (np.uint64(1) << half) - np.uint64(1)
    items, astray = places.astype(np.uint64), np.arange(len(places))
    salts = np.array([key_of(f"{key}:{number}") for number in range(_ROUNDS)], np.uint64)
    while len(astray):
        left, right = items[astray] >> half, items[astray] & low_bits
        for salt in salts:
            left, right = right, left ^ (mix(right, salt) & low_bits)
        items[astray] = left << half | right
        astray = astray[items[astray] >= length]
    return items.astype(np.int64)


def content_of(hashes: Mapping[str, str]) -> str:
    """One hash for the rows that are trained on, from the hashes of a curriculum's files."""
    names = [name for name in sorted(hashes) if name != SCHEDULE and not name.rpartition("/")[2].startswith("val")]
    return hashlib.sha256("".join(f"{name} {hashes[name]}\n" for name in names).encode()).hexdigest()
