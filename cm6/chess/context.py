"""The layout of cm6's own chess context: which slot holds what, as which tokens.

The encoder writes this layout and the board model reads it, so it needs neither python-chess nor torch.
Any change here is a new LAYOUT name. docs/formats.md has the table.
"""

from dataclasses import dataclass

from cm6.chess.rows import CONTEXT_SLOTS, TARGET_CLASSES
from cm6.hashing import hash_slots
from cm6.types import Array

LAYOUT = "cm6-chess-v1"
PACKED_LAYOUT = "cm6-chess-v2"  # gives a model the same slots
LAYOUTS = LAYOUT, PACKED_LAYOUT

# Tokens below this one are the targets' own: squares and promotions.
UNKNOWN = TARGET_CLASSES

RATING_STEP = 50
DEFAULT_RATING = 2300  # that a model plays as: strong, and still common among online games
CLOCK_SECONDS = (0, 1, 2, 3, 5, 7, 10, 15, 20, 30, 45, 60, 90, 120, 180, 240, 300, 420, 600, 900, 1200, 1800, 3600)


@dataclass(frozen=True)
class Field:
    """A value from 0 to `size` - 1, stored in `slot` as the token `first` + value."""

    slot: int
    first: int
    size: int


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
PLAYER_SLOTS = slice(MOVER_RATING.slot, SOURCE.slot + 1)  # who is playing, rather than what

HISTORY_MOVES = 8  # oldest first, each as from-square, to-square and captured piece
HISTORY_SLOTS = slice(CONTEXT_SLOTS - 3 * HISTORY_MOVES, CONTEXT_SLOTS)


def context_hashes(x: Array) -> Array:
    return hash_slots(x[:, :CONTEXT_SLOTS])


def position_hashes(x: Array) -> Array:
    """Of cm6's own chess rows."""
    return hash_slots(x[:, POSITION_SLOTS])
