"""Rows as people read them: a FEN, a move, a board."""

from functools import lru_cache

import numpy as np

from cm6.chess import context
from cm6.chess.readers.encoder import decode_position
from cm6.chess.readers.lines import move_of
from cm6.errors import needing_extra
from cm6.types import Array

with needing_extra("chess"):
    import chess
    import chess.pgn
    import chess.svg


def fen_text(x: Array, ply: int) -> str:
    return f"{_fen_of(tuple(x[: context.FIFTY.slot + 1].tolist()))} {1 + ply // 2}"


@lru_cache(maxsize=128)  # A common opening has many thousands of states.
def _fen_of(slots: tuple[int, ...]) -> str:
    """All but the move number."""
    return decode_position(np.array(slots)).fen().rpartition(" ")[0]


def move_text(target: list[int]) -> str:
    return move_of(target).uci()


def board_picture(fen: str, target: str) -> tuple[str, str]:
    """An SVG from the mover's side with an arrow for the move, and the move's name."""
    board, move = chess.Board(fen), chess.Move.from_uci(target)
    arrow = chess.pgn.Arrow(move.from_square, move.to_square, color="#1f5fa8cc")
    return chess.svg.board(board, orientation=board.turn, arrows=[arrow]), board.san(move)
