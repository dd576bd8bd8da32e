"""How the pieces move, and what those of a position see and reach. It spares the trunk from learning the lines.

The tables are 64x64, from one square to another, and the mover plays up the board.
"""

import torch
from torch import Tensor, nn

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

SIGHT_FEATURES = 6 * 12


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


class Sight(nn.Module):
    """Its methods take `features.piece_flags`. Their results are small whole numbers, which bf16 holds exactly."""

    between_TN: Tensor
    lines_2TT: Tensor
    steps_NT: Tensor
    moves_TPN: Tensor
    constant_buffers = True

    def __init__(self) -> None:
        super().__init__()
        quiet = torch.stack([PAWN_PUSH, KNIGHT, BISHOP, ROOK, QUEEN, KING | CASTLING], 1)
        captures = torch.stack([PAWN_CAPTURE, KNIGHT, BISHOP, ROOK, QUEEN, KING], 1)
        tables = {
            "between_TN": squares_between().flatten(1),
            "lines_2TT": torch.stack([ROOK, BISHOP]),
            "steps_NT": torch.cat([KNIGHT, KING, PAWN_CAPTURE, PAWN_CAPTURE.T]),
            "moves_TPN": torch.cat([quiet, captures], 2),
        }
        for name, table in tables.items():
            self.register_buffer(name, table.float(), persistent=False)

    def neighbours(self, pieces_BTP: Tensor) -> Tensor:
        """From each square, how many of each piece are a rook, bishop, knight, king or either pawn move away."""
        men_BTP = pieces_BTP[..., 1:]
        along_BNP, near_BNP = self.along_lines(pieces_BTP, men_BTP), self.steps_NT @ men_BTP
        return torch.cat([along_BNP, near_BNP], 1).unflatten(1, (-1, 64)).transpose(1, 2).flatten(2)

    def along_lines(self, pieces_BTP: Tensor, marks_BTF: Tensor) -> Tensor:
        """The sum of the marks that a rook would reach from each square, and then the same for a bishop."""
        clear_BTT = self._clear(pieces_BTP)
        return (clear_BTT[:, None] * self.lines_2TT.to(clear_BTT.dtype)).flatten(1, 2) @ marks_BTF

    def reach(self, pieces_BTP: Tensor, en_passant_BT: Tensor) -> Tensor:
        """1 where a piece of the mover's can go from one square to another, if checks and castling rights allow."""
        moves_BTN = (pieces_BTP[..., 1:7].transpose(0, 1) @ self.moves_TPN).transpose(0, 1)
        empty_BT, prey_BT = pieces_BTP[..., 0], pieces_BTP[..., 7:].sum(2) + en_passant_BT
        open_B1N = torch.cat([empty_BT, prey_BT], 1)[:, None].to(moves_BTN.dtype)
        return torch.maximum(*(moves_BTN * open_B1N).chunk(2, 2)) * self._clear(pieces_BTP)

    def _clear(self, pieces_BTP: Tensor) -> Tensor:
        """1 for each pair of squares with no piece between them."""
        return (1 - (1 - pieces_BTP[..., 0]) @ self.between_TN).relu().unflatten(1, (64, 64))
