"""Unpacks a chess context into what the board model sees: the position from the mover's side.

Everything here is comparison and arithmetic. Index lookups would train through scatter kernels, which are slow on
CUDA when they must be deterministic.
"""

import torch
from torch import Tensor

from cm6.chess import context
from cm6.chess.context import Field

_MIRROR = 56  # square ^ 56 is the same file on the opposite rank
_RECENT_CAPTURES = 2
_KNOTS = (
    (context.TURN, 2),
    (context.FIFTY, 6),
    (context.REPETITION, 3),
    (context.MOVER_RATING, 11),
    (context.OPPONENT_RATING, 11),
    (context.CLOCK, 8),
    (context.SOURCE, 2),
)

SQUARE_FEATURES = context.PIECE.size + 2 * context.HISTORY_MOVES + 2
GAME_FEATURES = sum(knots for _, knots in _KNOTS) + 6 * _RECENT_CAPTURES


def black_to_move(x_BT: Tensor) -> Tensor:
    return _value(x_BT, context.TURN) == 1


def mirror_where(black: Tensor, by_square: Tensor) -> Tensor:
    """Turn the board, which is the last axis, round for Black. This is its own inverse."""
    return torch.where(black[..., None], by_square.unflatten(-1, (8, 8)).flip(-2).flatten(-2), by_square)


def square_flags(black_B: Tensor, squares_BF: Tensor) -> Tensor:
    """For each square as the mover sees it, is it the one named? No square matches a token outside 0-63."""
    seen_BF = squares_BF ^ (black_B[:, None] * _MIRROR)
    return seen_BF[:, None, :] == _range(64, seen_BF)[:, None]


def piece_flags(x_BT: Tensor) -> Tensor:
    """For each square, one of: empty, the mover's pawn to king, and the opponent's."""
    black_B = black_to_move(x_BT)
    pieces_BT = mirror_where(black_B, x_BT[:, :64] - context.PIECE.first)
    pieces_BT = torch.where(black_B[:, None] & (pieces_BT > 0), (pieces_BT + 5) % 12 + 1, pieces_BT)
    return (pieces_BT[..., None] == _range(context.PIECE.size, x_BT)).float()


def en_passant_flags(x_BT: Tensor) -> Tensor:
    file_B = _value(x_BT, context.EN_PASSANT) - 1
    square_B = torch.where(file_B >= 0, 40 + file_B, context.UNKNOWN)  # always the mover's sixth rank
    return square_B[:, None] == _range(64, x_BT)


def square_marks(x_BT: Tensor) -> Tensor:
    """For each square: the recent moves from and to it, castling and en passant."""
    black_B, bits = black_to_move(x_BT), _range(4, x_BT)
    corners = (1 - bits % 2) * 7 + bits // 2 * _MIRROR  # h1, a1, h8, a8
    rooks_BF = torch.where(_value(x_BT, context.CASTLING)[:, None] & 2**bits > 0, corners, context.UNKNOWN)
    planes = (
        square_flags(black_B, _history(x_BT)[..., :2].flatten(1)),
        square_flags(black_B, rooks_BF).any(2, keepdim=True),
        en_passant_flags(x_BT)[..., None],
    )
    return torch.cat(planes, 2).float()


def game_features(x_BT: Tensor) -> Tensor:
    """The counters, the players and the latest captures. An unknown value sets none of its features."""
    captured_BF = _history(x_BT)[:, -_RECENT_CAPTURES:, 2] - context.PIECE.first
    types_BF = torch.where(captured_BF > 0, (captured_BF - 1) % 6, -1)
    captures_BF = (types_BF[..., None] == _range(6, x_BT)).flatten(1).float()
    return torch.cat([*(_interpolated(x_BT, field, knots) for field, knots in _KNOTS), captures_BF], 1)


def _interpolated(x_BT: Tensor, field: Field, knots: int) -> Tensor:
    """Weights on the two nearest of evenly spaced knots, so that 1500 and 1550 share what they learn."""
    value_B = _value(x_BT, field)
    place_B = value_B * ((knots - 1) / (field.size - 1))
    return (1 - (place_B[:, None] - _range(knots, x_BT)).abs()).relu() * (value_B >= 0)[:, None]


def _history(x_BT: Tensor) -> Tensor:
    return x_BT[:, context.HISTORY_SLOTS].unflatten(1, (context.HISTORY_MOVES, 3))


def _value(x_BT: Tensor, field: Field) -> Tensor:
    return x_BT[:, field.slot] - field.first


def _range(size: int, like: Tensor) -> Tensor:
    return torch.arange(size, device=like.device)
