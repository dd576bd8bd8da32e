"""The layout cm6-chess-v2: the same context in 57 bytes, with the game's result and an engine's evaluation."""

import numpy as np

from cm6.chess import context
from cm6.chess.context import INPUT_SLOTS, OUTCOME
from cm6.data.manifest import ArrayFormat, RowFormat
from cm6.types import Array

ROWS = RowFormat(
    layout=context.PACKED_LAYOUT,
    vocabulary=context.VOCABULARY,
    extras={name: ArrayFormat(dtype=OUTCOME[name].name, shape=()) for name in ("result", "eval")},
)

# Bytes: two squares in each, then a field in each as its value plus one or 0 for unknown, then two for each move.
FIELDS_AT, HISTORY_AT, BYTES = 32, 41, 57
PLAYERS = slice(37, HISTORY_AT)  # who is playing: the ratings, the clock and the source

_SQUARES, _FIELDS, _HISTORY = slice(FIELDS_AT), slice(FIELDS_AT, HISTORY_AT), slice(HISTORY_AT, BYTES)
_FIELD_SLOTS = slice(context.TURN.slot, context.SOURCE.slot + 1)
_BEFORE_FIRST = np.array([field.first - 1 for field in context.FIELDS], np.uint16)
_EMPTY_PAIR = np.uint32(context.PIECE.first * 0x10001)
_CODES = np.arange(1 << 16, dtype=np.uint16)
_PAIRS = (_CODES[:256] & 15 | (_CODES[:256] >> 4).astype(np.uint32) << 16) + _EMPTY_PAIR
_MOVES = np.column_stack([_CODES & 63, _CODES >> 6 & 63, (_CODES >> 12) + context.PIECE.first])
_MOVES[_CODES == 0] = context.UNKNOWN


def unpack(packed: Array) -> Array:
    """The rows, as yet without their targets."""
    x, fields = np.full((len(packed), INPUT_SLOTS), context.UNKNOWN, np.uint16), packed[:, _FIELDS]
    x[:, :64].view("<u4")[:] = _PAIRS.take(packed[:, _SQUARES])
    x[:, _FIELD_SLOTS] = np.where(fields, fields + _BEFORE_FIRST, context.UNKNOWN)
    moves = _MOVES.take(packed[:, _HISTORY].view("<u2"), axis=0)
    x[:, context.HISTORY_SLOTS] = moves.reshape(-1, 3 * context.HISTORY_MOVES)
    return x
