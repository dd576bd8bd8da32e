"""What every decision row has in common, whatever its context means."""

import numpy as np

from cm6.types import Array

CONTEXT_SLOTS = 120
INPUT_SLOTS = 122  # the context, then the first two targets for teacher forcing
TARGETS = 3  # from-square, to-square, promotion
SERIALIZED_SLOTS = CONTEXT_SLOTS + TARGETS

NO_PROMOTION = 64  # 65-68 are knight, bishop, rook and queen
TARGET_CLASSES = 69

SOURCES = 2
PHASES = ("opening", "middlegame", "endgame")
KINDS = ("ordinary", "book", "exact")
OPENING, MIDDLEGAME, ENDGAME = range(3)
ORDINARY, BOOK, EXACT = range(3)

SHOWINGS = 3  # of a theory state; no state is shown more often

WIN, DRAW, LOSS, NO_RESULT = range(4)
NO_EVAL = -(2**15)
MATE = 32_000  # in centipawns, less the moves to it
OUTCOME = np.dtype([("result", "u1"), ("eval", "<i2")])  # from the mover's side

ORIGIN = np.dtype([("file", "<u4"), ("game", "<u4"), ("ply", "<u4")])


def set_targets(x: Array, y: Array) -> None:
    """Write the teacher-forcing slots of `x`, its last ones, from all but the last of the targets `y`."""
    x[..., x.shape[-1] - y.shape[-1] + 1 :] = y[..., :-1]


def from_movers_side(results: Array, evals: Array, black: Array) -> Array:
    """Outcomes, from White's results and evaluations."""
    outcomes = np.empty(len(black), OUTCOME)
    outcomes["result"] = np.where(black & (results != NO_RESULT), LOSS - results, results)
    outcomes["eval"] = np.where(black & (evals != NO_EVAL), -evals, evals)
    return outcomes
