"""What the audit knows of the bytes of cm6-chess-v2."""

import numpy as np

from cm6.audit.files import chunks, forbid
from cm6.chess.audit.structure import bad_targets
from cm6.data.manifest import Manifest
from cm6.types import Array, Rows

# The side to move, castling, en passant, fifty moves, repetitions, two ratings, the clock and the source.
_LEAST = np.array([1, 1, 1, 1, 1, 0, 0, 0, 1], np.uint8)
_MOST = np.array([2, 16, 9, 101, 3, 81, 81, 23, 2], np.uint8)


def check_rows(arrays: Rows, manifest: Manifest) -> str:
    forbid(bad_targets(arrays["val_y"]), "validation state {} has a target out of range")
    for prefix, noun in (("", "state"), ("val_", "validation state")):
        forbid(arrays[f"{prefix}outcome"]["result"] > 3, f"{noun} {{}} has an unknown result")
        for part in chunks(len(arrays[f"{prefix}context"])):
            rows = np.asarray(arrays[f"{prefix}context"][part])
            pairs, fields, captured = rows[:, :32], rows[:, 32:41], rows[:, 42::2]
            for bad in ((pairs >= 13 << 4) | (pairs & 15 >= 13), fields - _LEAST > _MOST - _LEAST, captured >= 13 << 4):
                if bad.any():
                    forbid(np.count_nonzero(bad, axis=1) > 0, f"{noun} {{}} has a token out of range", part.start)
    return "tokens, targets and results in range"


def position_slots(rows: Array) -> Array:
    """The first 67 slots of cm6-chess-v1."""
    squares = np.stack([rows[:, :32] % 16, rows[:, :32] // 16], axis=2).reshape(-1, 64)
    return np.column_stack([70 + squares, [82, 84, 100] + rows[:, 32:35]])
