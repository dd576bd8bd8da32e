"""Several passes over a schedule: itself first, and then its entries in a fresh order each time."""

import hashlib
from collections.abc import Iterator, Mapping

import numpy as np

from cm6.data.manifest import SCHEDULE
from cm6.errors import UserError
from cm6.hashing import key_of, mix
from cm6.types import Array

MOST_SHOWINGS = 255  # what `ordinal` and the ledger's counters hold

_ROUNDS = 8
_CHUNK = 1 << 18


def entry_count(length: int, passes: float) -> int:
    """Of so many passes over `length` entries, to the nearest whole one."""
    if (
        not isinstance(passes, int | float | np.number)
        or not 0 < passes <= MOST_SHOWINGS
        or round(passes * length) == 0
    ):
        raise UserError(f"--passes must give at least one entry, and be at most {MOST_SHOWINGS}, not {passes!r}.")
    return round(passes * length)


def content_of(hashes: Mapping[str, str]) -> str:
    """One hash for the rows that are trained on, from the hashes of a curriculum's files."""
    names = [name for name in sorted(hashes) if name != SCHEDULE and not name.rpartition("/")[2].startswith("val")]
    return hashlib.sha256("".join(f"{name} {hashes[name]}\n" for name in names).encode()).hexdigest()


def pass_places(places: Array, length: int, seed: int, content: str, number: int) -> Array:
    """Which of a schedule's `length` entries come at these places of the pass with this number."""
    return shuffled(places, length, f"{seed}:{content}:{number}") if number else places


def repeated_entries(own: Array, count: int, seed: int, content: str) -> Iterator[Array]:
    """The first `count` entries of the endless stream that starts with `own`, which shows each state once."""
    for number, first in enumerate(range(0, count, len(own))):
        length = min(len(own), count - first)
        for start in range(0, length, _CHUNK):
            places = np.arange(start, min(start + _CHUNK, length))
            entries = own[pass_places(places, len(own), seed, content, number)]
            entries["ordinal"] = number
            yield entries


def shuffled(places: Array, length: int, key: str) -> Array:
    """The items at these places in a permutation of `length`. Unlike a sort, it needs no memory for the others.

    A Feistel network permutes the numbers of an even count of bits. One that lands past `length` goes round again.

    >>> sorted(shuffled(np.arange(7), 7, "any key").tolist())
    [0, 1, 2, 3, 4, 5, 6]
    """
    half = np.uint64(max(2, ((length - 1).bit_length() + 1) // 2))
    low_bits = (np.uint64(1) << half) - np.uint64(1)
    items, astray = places.astype(np.uint64), np.arange(len(places))
    while len(astray):
        left, right = items[astray] >> half, items[astray] & low_bits
        for number in range(_ROUNDS):
            left, right = right, left ^ (mix(right, np.array(key_of(f"{key}:{number}"), np.uint64)) & low_bits)
        items[astray] = left << half | right
        astray = astray[items[astray] >= length]
    return items.astype(np.int64)
