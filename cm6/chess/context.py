"""What every decision row has, and the layout of cm6's own context: which slot holds what, as which tokens.

The encoder writes that layout and the board model reads it, so it needs neither python-chess nor torch.
Any change to it is a new LAYOUT name. docs/formats.md has the table.
"""

import math
from dataclasses import dataclass

import numpy as np

from cm6.hashing import hash_slots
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

UNMISTAKABLE_PLIES = 40  # Different people do play the same shorter game.

SHOWINGS = 3  # of a theory state; no state is shown more often

WIN, DRAW, LOSS, NO_RESULT = range(4)
NO_EVAL = -(2**15)
MATE = 32_000  # in centipawns, less the moves to it
OUTCOME = np.dtype([("result", "u1"), ("eval", "<i2")])  # from the mover's side

ORIGIN = np.dtype([("file", "<u4"), ("game", "<u4"), ("ply", "<u4")])

LAYOUT = "cm6-chess-v1"
PACKED_LAYOUT = "cm6-chess-v2"  # gives a model the same slots
LAYOUTS = LAYOUT, PACKED_LAYOUT

# Tokens below this one are the targets' own: squares and promotions.
UNKNOWN = TARGET_CLASSES

RATING_STEP = 50
DEFAULT_RATING = 2300  # that a model plays as: strong, and still common among online games
CLOCK_SECONDS = (0, 1, 2, 3, 5, 7, 10, 15, 20, 30, 45, 60, 90, 120, 180, 240, 300, 420, 600, 900, 1200, 1800, 3600)

# A lead of c centipawns wins with the chance sigmoid((c - DRAW_MARGIN) / SCALE), and loses as a lead of -c would win.
SCALE = 272  # as in Lichess's fit to games between people
DRAW_MARGIN = 55  # One level game in ten is drawn.

_SUREST = 0.999


def set_targets(x: Array, y: Array) -> None:
    """Write the teacher-forcing slots of `x`, its last ones, from all but the last of the targets `y`."""
    x[..., x.shape[-1] - y.shape[-1] + 1 :] = y[..., :-1]


def from_movers_side(results: Array, evals: Array, black: Array) -> Array:
    """Outcomes, from White's results and evaluations."""
    outcomes = np.empty(len(black), OUTCOME)
    outcomes["result"] = np.where(black & (results != NO_RESULT), LOSS - results, results)
    outcomes["eval"] = np.where(black & (evals != NO_EVAL), -evals, evals)
    return outcomes


@dataclass(frozen=True)
class Field:
    """A value from 0 to `size` - 1, stored in `slot` as the token `first` + value."""

    slot: int
    first: int
    size: int

    def values(self, x: Array) -> Array:
        """Negative where it is unknown."""
        return x[:, self.slot].astype(int) - self.first


PIECE = Field(0, 70, 13)  # in slots 0-63: empty, then White's and Black's pawn, knight, bishop, rook, queen, king
TURN = Field(64, 83, 2)  # White, Black
CASTLING = Field(65, 85, 16)  # a bit for each of CASTLING_ROOKS
EN_PASSANT = Field(66, 101, 9)  # none, or the file of a legal capture
FIFTY = Field(67, 110, 101)  # plies since a capture or a pawn move
REPETITION = Field(68, 211, 3)  # earlier occurrences of the position
MOVER_RATING = Field(69, 214, 81)
OPPONENT_RATING = Field(70, 295, 81)
CLOCK = Field(71, 376, len(CLOCK_SECONDS))
SOURCE = Field(72, 399, 2)

CASTLING_ROOKS = 7, 0, 63, 56  # h1, a1, h8, a8
FIELDS = TURN, CASTLING, EN_PASSANT, FIFTY, REPETITION, MOVER_RATING, OPPONENT_RATING, CLOCK, SOURCE
VOCABULARY = SOURCE.first + SOURCE.size

POSITION_SLOTS = slice(0, EN_PASSANT.slot + 1)  # what makes two positions the same

HISTORY_MOVES = 8  # oldest first, each as from-square, to-square and captured piece
HISTORY_SLOTS = slice(CONTEXT_SLOTS - 3 * HISTORY_MOVES, CONTEXT_SLOTS)


def context_hashes(x: Array) -> Array:
    return hash_slots(x[:, :CONTEXT_SLOTS])


def position_hashes(x: Array) -> Array:
    """Of cm6's own chess rows."""
    return hash_slots(x[:, POSITION_SLOTS])


def centipawns_of(win: float, draw: float) -> int:
    """The lead with this expected score.

    >>> [centipawns_of(*chances) for chances in ((0.45, 0.1), (0.7, 0.1), (0, 0))]
    [0, 299, -1879]
    """
    score = min(max(win + draw / 2, 1 - _SUREST), _SUREST)
    return round(SCALE * math.log(score / (1 - score)))
