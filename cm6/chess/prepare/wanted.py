"""Applies a user's filters to games and to their moves."""

from collections.abc import Sequence

import numpy as np

from cm6.chess.prepare.filters import Filters
from cm6.chess.readers import bitboards as bb
from cm6.chess.readers.games import Unusable, ratings_of
from cm6.chess.readers.lines import Lines
from cm6.chess.readers.pgn import GameText
from cm6.types import Array


def screen(filters: Filters, text: GameText) -> None:
    if refusal := filters.refusal(text.tags, ratings_of(text), text.timing.control):
        raise Unusable(*refusal)


def wanted_plies(lines: Lines, texts: Sequence[GameText], filters: Sequence[Filters]) -> Array:
    """Each game has its own filters. An unknown clock passes."""
    by_game = [
        (*own.wanted_sides(text.tags), own.skip_plies, own.min_clock) for own, text in zip(filters, texts, strict=True)
    ]
    white, black, skip_plies, min_clock = np.array(by_game, np.int32).reshape(-1, 4).T.repeat(lines.lengths, axis=1)
    side = np.where(bb.black_to_move(lines.boards), black, white) > 0
    return side & (lines.ply >= skip_plies) & ((lines.clocks < 0) | (lines.clocks >= min_clock))
