"""Ready-made rows and composite schedules for tests."""

import struct

import numpy as np


def random_rows(source, kind, tie_counts, seed=0):
    """Slot 0 holds the state's id, so that a row tells which state it is."""
    rng, offsets = np.random.default_rng(seed), np.concatenate([[0], np.cumsum(tie_counts)])
    ties = rng.integers((0, 0, 64), (64, 64, 69), (offsets[-1], 3))
    x, y = rng.integers(1, 500, (len(kind), 122)), ties[offsets[:-1]]
    x[:, 0], x[:, 120:] = np.arange(len(kind)), y[:, :2]
    labels = {"source": np.array(source), "phase": rng.integers(0, 3, len(kind)), "kind": np.array(kind)}
    return {"x": x, "y": y, "offsets": offsets, "ties": ties} | labels


def some_rows(states=100):
    """States 8, 9, 18, 19 and so on are theory, with 1 to 3 ties."""
    ids = np.arange(states)
    kind = np.where(ids % 10 >= 8, 1 + ids % 2, 0)
    return random_rows(ids % 2, kind, np.where(kind, 1 + ids % 3, 1))


def write_composite(path, entries):
    path.write_bytes(b"".join(struct.pack("<BBIB", *entry) for entry in entries))
    return path
