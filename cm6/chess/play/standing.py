"""Who stands better after a move, for its player: by a value head, or else by the material."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from cm6.chess.play.player import Situation
from cm6.errors import needing_extra
from cm6.types import Array

with needing_extra("chess"):
    import chess

if TYPE_CHECKING:
    from cm6.chess.play.policy import Policy

_CENTIPAWNS = {chess.PAWN: 100, chess.KNIGHT: 300, chess.BISHOP: 300, chess.ROOK: 500, chess.QUEEN: 900}


def mate_after(board: chess.Board) -> int:
    """1 if the last move has mated, -1 if it lets the opponent mate at once, and otherwise 0."""
    return 1 if board.is_checkmate() else -any(map(board.gives_checkmate, list(board.legal_moves)))


def material_after(board: chess.Board) -> int:
    """Once the opponent's best exchange on any one square is over, so that a trade doesn't look like a win."""
    return 0 if board.is_game_over() else -_after_exchange(board, list(board.generate_legal_captures()))


def _after_exchange(board: chess.Board, captures: Sequence[chess.Move]) -> int:
    """The lead of the side to move, which may begin with one of these. Each side retakes with its cheapest piece."""
    if board.is_insufficient_material():
        return 0
    best = sum(
        worth * (len(board.pieces(piece, board.turn)) - len(board.pieces(piece, not board.turn)))
        for piece, worth in _CENTIPAWNS.items()
    )
    for capture in captures:
        board.push(capture)
        again = board.generate_legal_captures(to_mask=chess.BB_SQUARES[capture.to_square])
        cheapest = sorted(again, key=lambda move: board.piece_type_at(move.from_square) or 0)[:1]
        best = max(best, -_after_exchange(board, cheapest))
        board.pop()
    return best


def chances_after(policy: "Policy", after: Sequence[Situation]) -> Array:
    """For the move that led to each, the chances of a win, a draw and a loss. The policy must have a value head.

    A head that has learned from one player's moves takes whoever is to move for that player. So it is asked once with
    each side to move, after the move and after the likeliest reply, and the mean of the logits cancels that bias.
    """
    chances = np.array([(1.0, 0, 0) if one.board.is_checkmate() else (0, 1, 0) for one in after], float)
    if not (open_ended := [index for index, one in enumerate(after) if not one.board.is_game_over()]):
        return chances
    replies, theirs = policy.read_situations([after[index] for index in open_ended])
    assert theirs is not None
    logits = theirs[:, ::-1].astype(float)
    then = [after[index].after(max(own, key=own.__getitem__)) for index, own in zip(open_ended, replies, strict=True)]
    if going := [index for index, one in enumerate(then) if not one.board.is_game_over()]:
        logits[going] = (logits[going] + policy.read_situations([then[index] for index in going])[1]) / 2
    chances[open_ended] = np.exp(logits - np.logaddexp.reduce(logits, 1, keepdims=True))
    return chances
