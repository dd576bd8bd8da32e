"""How the pieces move, as the starting point of the board model's attention."""

import torch
from torch import Tensor


def geometry_biases(layers: int, heads: int) -> Tensor:
    """A 64x64 pattern from 0 to 1 for each head. The patterns repeat in turn, across layers if heads are few."""
    squares = torch.arange(64)
    ranks = (squares[:, None] // 8 - squares // 8).abs()
    files = (squares[:, None] % 8 - squares % 8).abs()
    distance = torch.maximum(ranks, files)
    rook = (ranks == 0) != (files == 0)
    bishop = (ranks == files) & (distance > 0)
    knight = ranks * files == 2
    king = distance == 1
    pawn = (ranks == 1) & (files == 1)
    anywhere = torch.zeros(64, 64)
    patterns = (rook, bishop, knight, king, pawn, rook | bishop | knight, 1 - distance / 7, anywhere)
    stacked = torch.stack([pattern.float() for pattern in patterns])
    return stacked[torch.arange(layers * heads) % len(patterns)].view(layers, heads, 64, 64)
