"""Chooses a legal move for a game in progress, from the same row that training would have made of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import chess
import numpy as np

from cm6.chess.context import DEFAULT_RATING
from cm6.chess.readers.encoder import encode_next
from cm6.chess.readers.lines import NOT_KNOWN, Line, target_of
from cm6.nn.drawing import draw
from cm6.types import Array

if TYPE_CHECKING:
    from cm6.chess.play.policy import Policy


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


def choose(
    policy: "Policy", situation: Situation, moves: Sequence[chess.Move], temperature: float, rng: np.random.Generator
) -> tuple[chess.Move, float]:
    """One of `moves`, and its share of their probability. At temperature 0 it is the likeliest."""
    moves = sorted(moves, key=target_of)
    log_probs = policy.read(situation.row()[None]).log_probs(np.array([[target_of(move) for move in moves]]))[0]
    best = draw(log_probs, temperature, rng)
    return moves[best], float(np.exp(log_probs[best] - np.logaddexp.reduce(log_probs)))
