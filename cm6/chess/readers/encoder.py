"""The one encoder, from lines of play to packed contexts or rows in the layout of cm6.context, and the way back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cm6.chess import context, packed
from cm6.chess.context import ENDGAME, MIDDLEGAME, OPENING, set_targets
from cm6.chess.readers import bitboards as bb
from cm6.chess.readers.compiled import compiled
from cm6.chess.readers.lines import NOT_KNOWN, Line, Lines, with_next
from cm6.chess.readers.rules import lowest
from cm6.errors import needing_extra
from cm6.types import Array

with needing_extra("chess"):
    import chess

_OPENING_PLIES = 20
_CLOCK_BYTES = np.searchsorted(context.CLOCK_SECONDS, np.arange(-1, context.CLOCK_SECONDS[-1] + 1), "right")
_MOST_REPETITIONS = context.REPETITION.size - 1


@dataclass(frozen=True)
class Rows:
    x: Array
    y: Array
    phase: Array

    def take(self, which: Array) -> "Rows":
        return Rows(self.x.take(which, axis=0), self.y.take(which, axis=0), self.phase[which])


def encode(lines: Lines, sources: Array | int = 0) -> Rows:
    """One row for each move of each line, in order. `sources` has one for each line, or one for all."""
    x, y = packed.unpack(contexts(lines, sources)), np.ascontiguousarray(lines.targets.T, np.uint16)
    set_targets(x, y)
    return Rows(x, y, phases(lines))


def encode_next(lines: Sequence[Line], source: int = 0, clock: float = NOT_KNOWN) -> Rows:
    """One row for the position at the end of each line."""
    played, last_plies = with_next(lines, clock)
    return encode(played, source).take(last_plies)


def phases(lines: Lines) -> Array:
    officers = np.bitwise_count(np.bitwise_or.reduce(lines.boards[bb.KNIGHTS : bb.KINGS]))
    opening = (lines.first_ply[lines.line] + lines.ply < _OPENING_PLIES) & (officers > 10)
    return np.select([officers <= 6, opening], [ENDGAME, OPENING], MIDDLEGAME).astype(np.uint8)


def contexts(lines: Lines, sources: Array | int = 0) -> Array:
    """The same rows as cm6.chess.packed has them."""
    ratings = np.minimum(1 + lines.ratings // context.RATING_STEP, context.MOVER_RATING.size)
    players = np.array([*ratings, 1 + np.broadcast_to(sources, len(lines))], np.int64)
    clocks = _CLOCK_BYTES.take((lines.clocks + 1).astype(np.int64), mode="clip")
    by_ply = np.array([lines.fifty, lines.repetition, clocks, *lines.targets[:2]], np.int64)
    return _contexts(np.array(lines.lengths), players, np.ascontiguousarray(lines.boards), by_ply)


@compiled
def _contexts(lengths: Array, players: Array, boards: Array, by_ply: Array) -> Array:
    rows, stop = np.zeros((boards.shape[1], packed.BYTES), np.uint8), 0
    for line, length in enumerate(lengths):
        stop += length
        for ply in range(stop - length, stop):
            for piece in range(bb.KINGS + 1):
                squares = boards[piece, ply]
                while squares:
                    square, squares = lowest(squares), squares & squares - bb.ONE
                    value = 7 + piece if boards[bb.BLACK, ply] & bb.BIT[square] else 1 + piece
                    rows[ply, square >> 1] |= value << 4 * (square & 1)

            black, passed, rights = np.int64(boards[bb.TURN, ply]), boards[bb.EN_PASSANT, ply], 0
            for bit, corner in enumerate(context.CASTLING_ROOKS):
                rights |= 1 << bit if boards[bb.CASTLING, ply] & bb.BIT[corner] else 0
            file, repetitions = 1 + (lowest(passed) & 7) if passed else 0, min(by_ply[1, ply], _MOST_REPETITIONS)
            rules: Any = 1 + black, 1 + rights, 1 + file, 1 + by_ply[0, ply], 1 + repetitions
            who = players[black, line], players[1 - black, line], by_ply[2, ply], players[2, line]
            for field, token in enumerate(rules + who):
                rows[ply, packed.FIELDS_AT + field] = token

            if ply > stop - length:
                origin, target = by_ply[3, ply - 1], by_ply[4, ply - 1]
                captured = rows[ply - 1, target >> 1] >> 4 * (target & 1) & 15
                if boards[bb.PAWNS, ply - 1] & bb.BIT[origin] and boards[bb.EN_PASSANT, ply - 1] & bb.BIT[target]:
                    captured = 1 + 6 * black  # a pawn of the side that is now to move
                for byte in range(packed.HISTORY_AT, packed.BYTES - 2):
                    rows[ply, byte] = rows[ply - 1, byte + 2]
                move = origin | target << 6 | captured << 12
                rows[ply, packed.BYTES - 2], rows[ply, packed.BYTES - 1] = move & 255, move >> 8
    return rows


def decode_boards(x: Array) -> Array:
    """The positions in these rows, without their history."""
    pieces = x[:, :64].astype(np.int16) - context.PIECE.first
    planes = [(pieces == piece) | (pieces == piece + 6) for piece in chess.PIECE_TYPES] + [pieces > 6]
    boards = np.zeros((bb.WORDS, len(x)), np.uint64)
    boards[: bb.TURN] = np.packbits(planes, axis=2, bitorder="little").view("<u8")[..., 0]
    boards[bb.TURN] = black = context.TURN.values(x)
    for bit, square in enumerate(context.CASTLING_ROOKS):
        boards[bb.CASTLING, context.CASTLING.values(x) >> bit & 1 == 1] |= bb.BIT[square]
    file = context.EN_PASSANT.values(x)
    boards[bb.EN_PASSANT] = bb.BIT[np.where(black, chess.A3, chess.A6) + file - 1] * (file > 0)
    return boards


def decode_position(x: Array) -> chess.Board:
    """The position in one row."""
    board = bb.board_of(decode_boards(x[None])[:, 0].tolist())
    board.halfmove_clock = int(x[context.FIFTY.slot]) - context.FIFTY.first
    return board
