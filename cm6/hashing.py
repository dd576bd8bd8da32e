"""Fast 64-bit hashes of whole arrays, for sampling, ordering and lookup. Integrity is SHA-256's job."""

import numpy as np

from cm6.rows import Array


def mix(values: Array, salt: Array | int = 0) -> Array:
    """Scramble 64-bit values one to one, with the finalizer of SplitMix64."""
    mixed = (values.astype(np.uint64) ^ np.asarray(salt).astype(np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ mixed >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return mixed ^ mixed >> np.uint64(31)


def hash_slots(slots: Array) -> Array:
    """One hash for each row of 16-bit slots."""
    rows, width = slots.shape
    padded = np.zeros((rows, width + -width % 4), "<u2")
    padded[:, :width] = slots
    hashes = np.zeros(rows, np.uint64)
    for word in padded.view("<u8").T:
        hashes = mix(hashes, word)
    return hashes


def among(hashes: Array, others: Array) -> Array:
    """For each hash, is it one of the others? Unlike `np.isin`, this sorts only the others."""
    if len(others) == 0:
        return np.zeros(len(hashes), bool)
    others = np.sort(others)
    return others.take(np.searchsorted(others, hashes), mode="clip") == hashes
