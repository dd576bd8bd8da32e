"""Chooses a legal move for a game in progress, from the same row that training would have made of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import chess
import numpy as np

from cm6.chess.context import DEFAULT_RATING
from cm6.chess.readers.encoder import encode_next
from cm6.chess.readers.lines import NOT_KNOWN, Line, target_of
from cm6.errors import UserError
from cm6.nn.drawing import draw
from cm6.types import Array

if TYPE_CHECKING:
    from cm6.chess.play.policy import Policy

MAX_RATING = 4000  # the last that the context tells apart


def check_player(rating: int, source: int) -> None:
    if rating not in range(MAX_RATING + 1) or source not in (0, 1):
        raise UserError(f"--rating must be a whole number from 0 to {MAX_RATING:,}, and --source 0 or 1.")


@dataclass(frozen=True)
class Situation:
    board: chess.Board  # with the game so far on its move stack
    rating: int = DEFAULT_RATING
    opponent_rating: int = DEFAULT_RATING
    clock: float = NOT_KNOWN
    source: int = 0

    def row(self) -> Array:
        ratings = self.rating, self.opponent_rating
        line = Line(self.board.root(), ratings if self.board.turn else ratings[::-1])
        for move in self.board.move_stack:
            line.play(move)
            if not move:  # No row in training has a null move behind it.
                line = Line(line.board, line.ratings)
        return encode_next([line], self.source, self.clock).x[0]


def rank(
    policy: "Policy", situation: Situation, moves: Sequence[chess.Move], temperature: float, rng: np.random.Generator
) -> list[tuple[chess.Move, float]]:
    """Each of `moves` with its probability among all legal ones: the one drawn, then the others, likeliest first."""
    scored = sorted({*situation.board.legal_moves, *moves}, key=target_of)
    log_probs = policy.read(situation.row()[None]).log_probs(np.array([[target_of(move) for move in scored]]))[0]
    shares = np.exp(log_probs - np.logaddexp.reduce(log_probs), dtype=float)
    allowed = [index for index, move in enumerate(scored) if move in moves]
    drawn = allowed.pop(draw(log_probs[allowed], temperature, rng))
    others = sorted(allowed, key=lambda index: -log_probs[index])
    return [(scored[index], float(shares[index])) for index in (drawn, *others)]


def chances_after(policy: "Policy", situation: Situation, moves: Sequence[chess.Move], other_clock: float) -> Array:
    """For each move, its player's chances of a win, a draw and a loss. The policy must have a value head."""
    boards = [situation.board.copy() for _ in moves]
    for board, move in zip(boards, moves, strict=True):
        board.push(move)
    other = situation.opponent_rating, situation.rating, other_clock, situation.source
    theirs = policy.read(np.array([Situation(board, *other).row() for board in boards])).log_wdl
    assert theirs is not None
    chances = np.exp(theirs[:, ::-1], dtype=float)
    for index, board in enumerate(boards):
        if board.is_game_over():
            chances[index] = (1, 0, 0) if board.is_checkmate() else (0, 1, 0)
    return chances
