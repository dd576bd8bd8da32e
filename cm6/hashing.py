"""Fast 64-bit hashes of whole arrays, for sampling, ordering and lookup. Integrity is SHA-256's job."""

import hashlib
import math
from collections.abc import Sequence

import numpy as np

from cm6.types import Array, Rows


def mix(values: Array, salt: Array | int = 0) -> Array:
    """Scramble 64-bit values one to one, with the finalizer of SplitMix64."""
    mixed = values.astype(np.uint64, copy=False) ^ np.asarray(salt).astype(np.uint64, copy=False)
    mixed += np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def hash_words(words: Sequence[Array] | Array) -> Array:
    """One hash for each column of 64-bit words."""
    hashes = np.zeros(len(words[0]), np.uint64)
    for word in words:
        hashes = mix(hashes, word)
    return hashes


def hash_slots(slots: Array) -> Array:
    """One hash for each row of 16-bit slots: a weighted sum of their pairs, mixed."""
    pairs, odd = divmod(slots.shape[1], 2)
    weights = pair_weights(pairs + 1)
    words = np.ascontiguousarray(slots[:, : 2 * pairs], "<u2").view("<u4")
    return mix(np.einsum("np,p->n", words, weights[:-1]) + (slots[:, -1].astype(np.uint64) * weights[-1] if odd else 0))


def hash_rows(rows: Rows) -> Array:
    flat = (np.ascontiguousarray(rows[name]) for name in sorted(rows))
    wide = [array.reshape(len(array), math.prod(array.shape[1:])) for array in flat]
    return hash_words([hash_slots(array.view(np.uint8 if array.itemsize == 1 else "<u2")) for array in wide])


def pair_weights(pairs: int) -> Array:
    return mix(np.arange(pairs)) | np.uint64(1)


def key_of(text: str) -> int:
    """The first 8 bytes of the text's SHA-256, as a number."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")


def among(hashes: Array, others: Array, is_sorted: bool = False) -> Array:
    """For each hash, is it one of the others? Unlike `np.isin`, this sorts only the others."""
    if len(others) == 0:
        return np.zeros(len(hashes), bool)
    others = others if is_sorted else np.sort(others)
    return others.take(np.searchsorted(others, hashes), mode="clip") == hashes
