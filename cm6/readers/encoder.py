"""The one encoder: lines of play in, rows in the layout of cm6.context out."""

from collections.abc import Sequence
from dataclasses import dataclass

import chess
import numpy as np

from cm6 import context
from cm6.rows import ENDGAME, INPUT_SLOTS, MIDDLEGAME, NO_PROMOTION, OPENING, Array, set_targets

Target = tuple[int, int, int]

NOT_KNOWN = -1  # a rating or a clock

_CASTLING_ROOKS = (chess.H1, chess.A1, chess.H8, chess.A8)
_BITBOARDS = 7
_OPENING_PLIES = 20


def target_of(move: chess.Move) -> Target:
    return move.from_square, move.to_square, NO_PROMOTION + (move.promotion or chess.PAWN) - chess.PAWN


def move_of(target: Sequence[int]) -> chess.Move:
    origin, destination, promotion = target
    return chess.Move(origin, destination, None if promotion == NO_PROMOTION else chess.PAWN + promotion - NO_PROMOTION)


class Line:
    """Moves played from some position. Each becomes one row: the position before it, with the move as the target."""

    def __init__(self, board: chess.Board, ratings: tuple[int, int] = (NOT_KNOWN, NOT_KNOWN)) -> None:
        self.board = board
        self.ratings = ratings  # White's, Black's
        self.first_ply = board.ply()
        self.plies: list[tuple[int, ...]] = []
        self.clocks: list[float] = []  # the mover's seconds before each move
        self._occurrences: dict[tuple[int, ...], int] = {}

    def play(self, move: chess.Move, clock: float = NOT_KNOWN) -> None:
        board = self.board
        en_passant = 1 + board.ep_square % 8 if board.ep_square and board.has_legal_en_passant() else 0
        position = (
            *(board.pawns, board.knights, board.bishops, board.rooks, board.queens, board.kings),
            *(board.occupied_co[chess.BLACK], not board.turn, board.castling_rights, en_passant),
        )
        repetition = self._occurrences.get(position, 0)
        self._occurrences[position] = repetition + 1
        self.plies.append((*position, min(board.halfmove_clock, context.FIFTY.size - 1), repetition, *target_of(move)))
        self.clocks.append(clock)
        board.push(move)


@dataclass(frozen=True)
class Rows:
    x: Array
    y: Array
    phase: Array
    line: Array  # which of the lines each row comes from
    ply: Array  # its index in that line


def encode(lines: Sequence[Line], sources: Sequence[int]) -> Rows:
    """One row for each move of each line, in order."""
    lengths = np.array([len(line.plies) for line in lines], np.int64)
    line_of = np.repeat(np.arange(len(lines)), lengths)
    ply = np.arange(len(line_of)) - (np.cumsum(lengths) - lengths)[line_of]
    plies = np.array([ply for line in lines for ply in line.plies], "<u8").reshape(-1, _BITBOARDS + 8)
    pieces = _pieces(plies[:, :_BITBOARDS])
    black, rooks, en_passant, fifty, repetition = plies[:, _BITBOARDS:-3].astype(np.int64).T
    y = plies[:, -3:].astype(np.uint16)
    ratings = np.array([line.ratings for line in lines], np.int64).reshape(-1, 2)
    clocks = np.array([clock for line in lines for clock in line.clocks])

    x = np.full((len(plies), INPUT_SLOTS), context.UNKNOWN, np.uint16)
    x[:, :64] = context.PIECE.first + pieces
    for field, values in (
        (context.TURN, black),
        (context.CASTLING, sum((rooks >> square & 1) << bit for bit, square in enumerate(_CASTLING_ROOKS))),
        (context.EN_PASSANT, en_passant),
        (context.FIFTY, fifty),
        (context.REPETITION, repetition),
        (context.MOVER_RATING, ratings[line_of, black] // context.RATING_STEP),
        (context.OPPONENT_RATING, ratings[line_of, 1 - black] // context.RATING_STEP),
        (context.CLOCK, np.searchsorted(context.CLOCK_SECONDS, clocks, side="right") - 1),
        (context.SOURCE, np.array(sources, np.int64)[line_of]),
    ):
        x[:, field.slot] = np.where(values < 0, context.UNKNOWN, field.first + np.minimum(values, field.size - 1))
    x[:, context.HISTORY_SLOTS] = _history(pieces, y, ply)
    set_targets(x, y)
    first_ply = np.array([min(line.first_ply, _OPENING_PLIES) for line in lines], np.int64)
    return Rows(x, y, _phase(pieces, first_ply[line_of] + ply), line_of, ply)


def encode_next(lines: Sequence[Line], source: int = 0, clock: float = NOT_KNOWN) -> Rows:
    """One row for the position at the end of each line. A null move, which this adds, stands in for its target."""
    for line in lines:
        line.play(chess.Move.null(), clock)
    rows, last = encode(lines, [source] * len(lines)), np.cumsum([len(line.plies) for line in lines]) - 1
    return Rows(rows.x[last], rows.y[last], rows.phase[last], rows.line[last], rows.ply[last])


def _pieces(bitboards: Array) -> Array:
    """Six bitboards by piece type and one for Black's squares, as a value from 0 to 12 on each square."""
    octets = np.ascontiguousarray(bitboards).view(np.uint8)
    planes = np.unpackbits(octets, axis=1, bitorder="little").reshape(-1, _BITBOARDS, 64)
    return np.einsum("npq,p->nq", planes, np.array([1, 2, 3, 4, 5, 6, 6], np.uint8))


def _history(pieces: Array, y: Array, ply: Array) -> Array:
    rows = np.arange(len(y))
    mover, captured = pieces[rows, y[:, 0]], pieces[rows, y[:, 1]]
    en_passant = (mover % 6 == chess.PAWN) & (y[:, 0] % 8 != y[:, 1] % 8) & (captured == 0)
    captured = np.where(en_passant, 8 - mover, captured)  # The pawns are 1 and 7.
    moves = np.column_stack([y[:, 0], y[:, 1], context.PIECE.first + captured])
    ages = np.arange(context.HISTORY_MOVES, 0, -1)
    history = moves[np.maximum(rows[:, None] - ages, 0)]
    history[ply[:, None] < ages] = context.UNKNOWN
    return history.reshape(len(y), 3 * context.HISTORY_MOVES)


def _phase(pieces: Array, game_ply: Array) -> Array:
    officers = (pieces % 6 > chess.PAWN).sum(axis=1)  # knights, bishops, rooks and queens
    opening = (game_ply < _OPENING_PLIES) & (officers > 10)
    return np.select([officers <= 6, opening], [ENDGAME, OPENING], MIDDLEGAME).astype(np.uint8)


def decode_position(x: Array) -> chess.Board:
    """The position in one row, without its history."""
    tokens = x.tolist()

    def value(field: context.Field) -> int:
        return tokens[field.slot] - field.first

    board = chess.Board(None)
    for square in chess.SQUARES:
        if piece := tokens[square] - context.PIECE.first:
            board.set_piece_at(square, chess.Piece((piece - 1) % 6 + 1, piece <= 6))
    board.turn = not value(context.TURN)
    rights = value(context.CASTLING)
    board.castling_rights = sum(1 << square for bit, square in enumerate(_CASTLING_ROOKS) if rights >> bit & 1)
    if file := value(context.EN_PASSANT):
        board.ep_square = chess.square(file - 1, 5 if board.turn else 2)
    board.halfmove_clock = value(context.FIFTY)
    return board
