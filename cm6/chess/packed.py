"""The layout cm6-chess-v2: the same context in 57 bytes, with the game's result and an engine's evaluation."""

from dataclasses import dataclass

import numpy as np

from cm6.chess import context
from cm6.chess.context import INPUT_SLOTS, NO_EVAL, NO_RESULT, OUTCOME, set_targets
from cm6.chess.decisions import Decisions
from cm6.data.curriculum import take
from cm6.data.manifest import ArrayFormat, RowFormat
from cm6.types import Array, Rows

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


@dataclass(frozen=True)
class Packed(Decisions):
    context: Array
    outcome: Array
    val_context: Array
    val_outcome: Array

    def inputs(self, ids: Array) -> Array:
        return unpack(take(self.context, ids))

    def rows(self, ids: Array, ties: Array) -> Rows:
        return super().rows(ids, ties) | _by_name(self.outcome.take(ids))

    def blank(self, state: int = 0) -> Rows:
        return super().blank() | _by_name(np.array((NO_RESULT, NO_EVAL), OUTCOME))

    def validation(self) -> Rows:
        x = unpack(self.val_context)
        set_targets(x, self.val_y)
        return {"x": x, "y": self.val_y.astype(np.uint16)} | _by_name(self.val_outcome)


def _by_name(outcomes: Array) -> Rows:
    return {name: outcomes[name] for name in ("result", "eval")}
