"""How the pieces move on an empty board, as 64x64 tables from one square to another. The mover plays up the board."""

import torch
from torch import Tensor

_SQUARES = torch.arange(64)
_FROM = _SQUARES[:, None]
_UP = _SQUARES // 8 - _FROM // 8
_RANKS, _FILES = _UP.abs(), (_SQUARES % 8 - _FROM % 8).abs()
_DISTANCE = torch.maximum(_RANKS, _FILES)

ROOK = (_RANKS == 0) != (_FILES == 0)
BISHOP = (_RANKS == _FILES) & (_DISTANCE > 0)
QUEEN = ROOK | BISHOP
KNIGHT = _RANKS * _FILES == 2
KING = _DISTANCE == 1
CASTLING = (_FROM == 4) & (_RANKS == 0) & (_FILES == 2)
PAWN_CAPTURE = (_UP == 1) & (_FILES == 1)
PAWN_PUSH = (_FILES == 0) & ((_UP == 1) | ((_UP == 2) & (_FROM // 8 == 1)))


def squares_between() -> Tensor:
    """For each square, the pairs of squares whose line it interrupts.

    >>> squares_between()[:, 0, 27].nonzero().flatten().tolist()  # a1 to d4
    [9, 18]
    """
    way = 3 * _UP.sign() + (_SQUARES % 8 - _FROM % 8).sign()
    return QUEEN[:, :, None] & QUEEN[:, None] & (way[:, :, None] == -way[:, None])


def geometry_biases(layers: int, heads: int) -> Tensor:
    """Where attention starts: a pattern from 0 to 1 for each head. They repeat in turn, across layers if need be."""
    pawn, anywhere = PAWN_CAPTURE | PAWN_CAPTURE.T, torch.zeros(64, 64)
    patterns = (ROOK, BISHOP, KNIGHT, KING, pawn, QUEEN | KNIGHT, 1 - _DISTANCE / 7, anywhere)
    stacked = torch.stack([pattern.float() for pattern in patterns])
    return stacked[torch.arange(layers * heads) % len(patterns)].view(layers, heads, 64, 64)
