"""The one encoder: lines of play in, rows in the layout of cm6.context out. And back, from a row to its position."""

from collections.abc import Sequence
from dataclasses import dataclass

import chess
import numpy as np

from cm6.chess import context
from cm6.chess.readers import bitboards as bb
from cm6.chess.readers.lines import NOT_KNOWN, Line, Lines
from cm6.chess.rows import ENDGAME, INPUT_SLOTS, MIDDLEGAME, OPENING, set_targets
from cm6.types import Array

_CASTLING_ROOKS = (chess.H1, chess.A1, chess.H8, chess.A8)
_OPENING_PLIES = 20
_CLOCK_BUCKETS = np.searchsorted(context.CLOCK_SECONDS, np.arange(-1, context.CLOCK_SECONDS[-1] + 1), "right") - 1


@dataclass(frozen=True)
class Rows:
    x: Array
    y: Array
    phase: Array

    def take(self, which: Array) -> "Rows":
        return Rows(self.x.take(which, axis=0), self.y.take(which, axis=0), self.phase[which])


def encode(lines: Lines, sources: Array | int = 0) -> Rows:
    """One row for each move of each line, in order. `sources` has one for each line, or one for all."""
    boards, y = lines.boards, np.ascontiguousarray(lines.targets.T, np.uint16)
    pieces, black = _pieces(boards), bb.black_to_move(boards)
    rooks, passed = boards[bb.CASTLING].view(np.int64), boards[bb.EN_PASSANT]
    ratings = (lines.ratings // context.RATING_STEP).T.ravel()

    x = np.full((len(y), INPUT_SLOTS), context.UNKNOWN, np.uint16)
    x[:, :64] = pieces + np.uint8(context.PIECE.first)
    for field, values in (
        (context.TURN, black),
        (context.CASTLING, sum((rooks >> square & 1) << bit for bit, square in enumerate(_CASTLING_ROOKS))),
        (context.EN_PASSANT, (passed != 0) * (1 + (bb.lowest(passed) & 7))),
        (context.FIFTY, lines.fifty),
        (context.REPETITION, lines.repetition),
        (context.MOVER_RATING, ratings[2 * lines.line + black]),
        (context.OPPONENT_RATING, ratings[2 * lines.line + 1 - black]),
        (context.CLOCK, _CLOCK_BUCKETS.take((lines.clocks + 1).astype(np.int64), mode="clip")),
        (context.SOURCE, np.broadcast_to(sources, len(lines))[lines.line]),
    ):
        tokens = np.array([context.UNKNOWN, *range(field.first, field.first + field.size)], np.uint16)
        x[:, field.slot] = tokens.take(values + 1, mode="clip")
    _write_history(x[:, context.HISTORY_SLOTS], pieces, lines)
    set_targets(x, y)
    return Rows(x, y, _phase(boards, lines.first_ply[lines.line] + lines.ply))


def encode_next(lines: Sequence[Line], source: int = 0, clock: float = NOT_KNOWN) -> Rows:
    """One row for the position at the end of each line. A null move, which this adds, stands in for its target."""
    for line in lines:
        line.play(chess.Move.null(), clock)
    return encode(Lines.of(lines), source).take(np.cumsum([len(line.plies) for line in lines]) - 1)


def _pieces(boards: Array) -> Array:
    """A value from 0 to 12 on each square."""
    pawns, knights, bishops, rooks, queens, kings, black = boards[: bb.TURN]
    planes = {1: pawns | bishops | queens, 2: knights | bishops | kings, 4: rooks | queens | kings, 6: black}
    pieces = np.zeros(64 * len(pawns), np.uint8)
    for weight, plane in planes.items():
        pieces += np.unpackbits(np.ascontiguousarray(plane, "<u8").view(np.uint8), bitorder="little") * np.uint8(weight)
    return pieces.reshape(-1, 64)


def _write_history(history: Array, pieces: Array, lines: Lines) -> None:
    (origin, target, _), depth = lines.targets, context.HISTORY_MOVES
    captured = pieces.ravel()[64 * np.arange(len(origin)) + target]
    en_passant = (lines.boards[bb.PAWNS] & bb.BIT[origin] != 0) & (lines.boards[bb.EN_PASSANT] == bb.BIT[target])
    captured[en_passant] = 7 - 6 * lines.boards[bb.TURN, en_passant]  # The pawns are 1 and 7.
    moves = np.zeros((depth + len(origin), 3), np.uint16)
    moves[depth:, 0], moves[depth:, 1], moves[depth:, 2] = origin, target, context.PIECE.first + captured
    history[:] = np.lib.stride_tricks.sliding_window_view(moves.ravel(), 3 * depth)[:-1:3]
    for ply in range(depth):
        history[lines.starts[lines.lengths > ply] + ply, : 3 * (depth - ply)] = context.UNKNOWN


def _phase(boards: Array, game_ply: Array) -> Array:
    officers = np.bitwise_count(np.bitwise_or.reduce(boards[bb.KNIGHTS : bb.KINGS]))
    opening = (game_ply < _OPENING_PLIES) & (officers > 10)
    return np.select([officers <= 6, opening], [ENDGAME, OPENING], MIDDLEGAME).astype(np.uint8)


def decode_boards(x: Array) -> Array:
    """The positions in these rows, without their history."""

    def values(field: context.Field) -> Array:
        return x[:, field.slot].astype(np.int64) - field.first

    pieces = x[:, :64].astype(np.int16) - context.PIECE.first
    planes = [(pieces == piece) | (pieces == piece + 6) for piece in chess.PIECE_TYPES] + [pieces > 6]
    boards = np.zeros((bb.WORDS, len(x)), np.uint64)
    boards[: bb.TURN] = np.packbits(planes, axis=2, bitorder="little").view("<u8")[..., 0]
    boards[bb.TURN] = black = values(context.TURN)
    for bit, square in enumerate(_CASTLING_ROOKS):
        boards[bb.CASTLING, values(context.CASTLING) >> bit & 1 == 1] |= bb.BIT[square]
    file = values(context.EN_PASSANT)
    boards[bb.EN_PASSANT] = bb.BIT[np.where(black, chess.A3, chess.A6) + file - 1] * (file > 0)
    return boards


def decode_position(x: Array) -> chess.Board:
    """The position in one row."""
    board = bb.board_of(decode_boards(x[None])[:, 0].tolist())
    board.halfmove_clock = int(x[context.FIFTY.slot]) - context.FIFTY.first
    return board
