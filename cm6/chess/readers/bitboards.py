"""Many positions at once, as arrays of bitboards.

`boards` is a uint64 array with a column for each position and the rows named below. Squares are int64 arrays.
"""

from collections.abc import Sequence

import numpy as np

from cm6.errors import needing_extra
from cm6.types import Array

with needing_extra("chess"):
    import chess

# A piece's row is python-chess's piece type less one. CASTLING has the rooks' squares, EN_PASSANT the square passed.
PAWNS, KNIGHTS, BISHOPS, ROOKS, QUEENS, KINGS, BLACK, TURN, CASTLING, EN_PASSANT = range(10)
WORDS = 10

ONE, EVERY = np.uint64(1), np.uint64(chess.BB_ALL)
BIT = np.array(chess.BB_SQUARES, np.uint64)


def words_of(board: chess.Board) -> tuple[int, ...]:
    """One position's column. As in a row's context, en passant counts only if the capture is legal."""
    passed = 1 << board.ep_square if board.ep_square and board.has_legal_en_passant() else 0
    pieces = board.pawns, board.knights, board.bishops, board.rooks, board.queens, board.kings
    return *pieces, board.occupied_co[chess.BLACK], int(not board.turn), board.castling_rights, passed


def board_of(words: Sequence[int]) -> chess.Board:
    board = chess.Board(None)
    for piece in chess.PIECE_TYPES:
        for square in chess.scan_forward(words[piece - 1]):
            board.set_piece_at(square, chess.Piece(piece, not words[BLACK] >> square & 1))
    board.turn, board.castling_rights = not words[TURN], words[CASTLING]
    board.ep_square = chess.lsb(words[EN_PASSANT]) if words[EN_PASSANT] else None
    return board


def lowest(bitboard: Array) -> Array:
    """The lowest square of each bitboard, and 0 for an empty one."""
    return (np.bitwise_count(~bitboard & (bitboard - ONE)) & 63).astype(np.int64)


def black_to_move(boards: Array) -> Array:
    return boards[TURN].view(np.int64)


def occupied(boards: Array) -> Array:
    return np.bitwise_or.reduce(boards[:BLACK])
