"""From rows back to their positions."""

import chess
import numpy as np

from cm6.chess import context
from cm6.chess.readers import bitboards as bb
from cm6.types import Array


def decode_boards(x: Array) -> Array:
    """The positions in these rows, without their history."""

    def values(field: context.Field) -> Array:
        return x[:, field.slot].astype(np.int64) - field.first

    pieces = x[:, :64].astype(np.int16) - context.PIECE.first
    planes = [(pieces == piece) | (pieces == piece + 6) for piece in chess.PIECE_TYPES] + [pieces > 6]
    boards = np.zeros((bb.WORDS, len(x)), np.uint64)
    boards[: bb.TURN] = np.packbits(planes, axis=2, bitorder="little").view("<u8")[..., 0]
    boards[bb.TURN] = black = values(context.TURN)
    for bit, square in enumerate(context.CASTLING_ROOKS):
        boards[bb.CASTLING, values(context.CASTLING) >> bit & 1 == 1] |= bb.BIT[square]
    file = values(context.EN_PASSANT)
    boards[bb.EN_PASSANT] = bb.BIT[np.where(black, chess.A3, chess.A6) + file - 1] * (file > 0)
    return boards


def decode_position(x: Array) -> chess.Board:
    """The position in one row."""
    board = bb.board_of(decode_boards(x[None])[:, 0].tolist())
    board.halfmove_clock = int(x[context.FIFTY.slot]) - context.FIFTY.first
    return board
