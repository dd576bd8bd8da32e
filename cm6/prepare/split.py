"""Which games are held out for validation."""

import hashlib
from collections.abc import Iterable

import numpy as np

from cm6.readers.encoder import Line
from cm6.rows import Array


def game_hashes(lines: Iterable[Line], seed: int) -> Array:
    """Hashes of the play alone, so that copies of a game fall on the same side of the split."""
    plays = (repr(line.plies[0]).encode() + bytes(value for ply in line.plies for value in ply[-3:]) for line in lines)
    return np.frombuffer(b"".join(hashlib.sha256(b"%d:%b" % (seed, play)).digest()[:8] for play in plays), "<u8")


def is_held_out(hashes: Array, share: float) -> Array:
    return hashes < int(share * 2**64)
