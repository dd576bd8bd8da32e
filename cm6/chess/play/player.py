"""Chooses a legal move for a game in progress, from the same row that training would have made of it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cm6.chess.context import DEFAULT_RATING
from cm6.chess.readers.encoder import encode_next
from cm6.chess.readers.lines import NOT_KNOWN, Line
from cm6.errors import UserError, needing_extra
from cm6.nn.drawing import draw
from cm6.types import Array

with needing_extra("chess"):
    import chess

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
    opponent_clock: float = NOT_KNOWN

    def after(self, move: chess.Move) -> "Situation":
        (board := self.board.copy()).push(move)
        return Situation(board, self.opponent_rating, self.rating, self.opponent_clock, self.source, self.clock)

    def row(self) -> Array:
        ratings = self.rating, self.opponent_rating
        line = Line(self.board.root(), ratings if self.board.turn else ratings[::-1])
        for move in self.board.move_stack:
            line.play(move)
            if not move:  # No row in training has a null move behind it.
                line = Line(line.board, line.ratings)
        return encode_next([line], self.source, self.clock).x[0]


def rank(
    log_probs: dict[chess.Move, float], moves: Sequence[chess.Move], temperature: float, rng: np.random.Generator
) -> list[chess.Move]:
    """The one of `moves` that is drawn, and then the others, likeliest first."""
    allowed = [move for move in log_probs if move in moves]
    drawn = allowed.pop(draw(np.array([log_probs[move] for move in allowed], np.float32), temperature, rng))
    return [drawn, *sorted(allowed, key=lambda move: -log_probs[move])]
