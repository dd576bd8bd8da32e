"""Between an engine's centipawns and the chances of a win, a draw and a loss."""

import math

# A lead of c centipawns wins with the chance sigmoid((c - DRAW_MARGIN) / SCALE), and loses as a lead of -c would win.
SCALE = 272  # as in Lichess's fit to games between people
DRAW_MARGIN = 55  # One level game in ten is drawn.

_SUREST = 0.999


def centipawns_of(win: float, draw: float) -> int:
    """The lead with this expected score.

    >>> [centipawns_of(*chances) for chances in ((0.45, 0.1), (0.7, 0.1), (0, 0))]
    [0, 299, -1879]
    """
    score = min(max(win + draw / 2, 1 - _SUREST), _SUREST)
    return round(SCALE * math.log(score / (1 - score)))
