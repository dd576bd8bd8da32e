"""Many positions at once, as arrays of bitboards: what attacks what, and what a move changes.

`boards` is a uint64 array with a column for each position and the rows named below. Squares are int64 arrays.
"""

from collections.abc import Sequence

import chess
import numpy as np

from cm6.chess.rows import NO_PROMOTION
from cm6.types import Array

# A piece's row is python-chess's piece type less one. CASTLING has the rooks' squares, EN_PASSANT the square passed.
PAWNS, KNIGHTS, BISHOPS, ROOKS, QUEENS, KINGS, BLACK, TURN, CASTLING, EN_PASSANT = range(10)
WORDS = 10

ONE, EVERY = np.uint64(1), np.uint64(chess.BB_ALL)
BIT = np.array(chess.BB_SQUARES, np.uint64)
KNIGHT_STEPS = np.array(chess.BB_KNIGHT_ATTACKS, np.uint64)
KING_STEPS = np.array(chess.BB_KING_ATTACKS, np.uint64)
BETWEEN = np.array([[chess.between(one, other) for other in chess.SQUARES] for one in chess.SQUARES], np.uint64)

_PAWN_ATTACKS = np.array(chess.BB_PAWN_ATTACKS[chess.WHITE] + chess.BB_PAWN_ATTACKS[chess.BLACK], np.uint64)
_BACK_RANKS = np.array([chess.BB_RANK_1, chess.BB_RANK_8], np.uint64)


def words_of(board: chess.Board) -> tuple[int, ...]:
    """One position's column. As in a row's context, en passant counts only if the capture is legal."""
    passed = 1 << board.ep_square if board.ep_square and board.has_legal_en_passant() else 0
    pieces = board.pawns, board.knights, board.bishops, board.rooks, board.queens, board.kings
    return *pieces, board.occupied_co[chess.BLACK], int(not board.turn), board.castling_rights, passed


def board_of(words: Sequence[int]) -> chess.Board:
    board = chess.Board(None)
    for piece in chess.PIECE_TYPES:
        for square in chess.scan_forward(words[piece - 1]):
            board.set_piece_at(square, chess.Piece(piece, not words[BLACK] >> square & 1))
    board.turn, board.castling_rights = not words[TURN], words[CASTLING]
    board.ep_square = chess.lsb(words[EN_PASSANT]) if words[EN_PASSANT] else None
    return board


class _Slide:
    """Attacks along one line through a square. A product packs the line's six inner squares into a table's index."""

    def __init__(self, up: int, right: int) -> None:
        self._inner, self._packer = np.zeros((2, 64), np.uint64)
        self._attacks = np.zeros(64 * 64, np.uint64)
        for square in chess.SQUARES:
            rays = [self._ray(square, sign * up, sign * right) for sign in (1, -1)]
            self._inner[square] = inner = sum(sum(ray[:-1]) for ray in rays)
            self._packer[square] = packer = chess.BB_FILE_B if right else 0x0080402010080400 >> square % 8
            for blockers in chess.SquareSet(inner).carry_rippler():
                ends = (next((i + 1 for i, bit in enumerate(ray) if bit & blockers), None) for ray in rays)
                seen = sum(sum(ray[:end]) for ray, end in zip(rays, ends, strict=True))
                self._attacks[64 * square + ((blockers * packer & chess.BB_ALL) >> 58)] = seen

    @staticmethod
    def _ray(square: int, up: int, right: int) -> list[int]:
        steps = ((square // 8 + up * step, square % 8 + right * step) for step in range(1, 8))
        return [1 << 8 * rank + file for rank, file in steps if 0 <= rank < 8 and 0 <= file < 8]

    def __call__(self, square: Array, occupied: Array) -> Array:
        packed = (occupied & self._inner[square]) * self._packer[square] >> np.uint64(58)
        return self._attacks[(square << 6) + packed.view(np.int64)]


_RANK, _FILE, _RISING, _FALLING = _Slide(0, 1), _Slide(1, 0), _Slide(1, 1), _Slide(-1, 1)


def diagonals(square: Array, occupied: Array) -> Array:
    return _RISING(square, occupied) | _FALLING(square, occupied)


def lines(square: Array, occupied: Array) -> Array:
    return _RANK(square, occupied) | _FILE(square, occupied)


def pawn_attacks(square: Array, black: Array) -> Array:
    return _PAWN_ATTACKS[(black << 6) + square]


def lowest(bitboard: Array) -> Array:
    """The lowest square of each bitboard, and 0 for an empty one."""
    return (np.bitwise_count(~bitboard & (bitboard - ONE)) & 63).astype(np.int64)


def squares(bitboards: Array) -> tuple[Array, Array]:
    """Every square of every bitboard, as the bitboard's index and the square."""
    index = np.flatnonzero(bitboards != 0)
    left = bitboards[index]
    indexes, parts = [index], [left]
    while len(more := np.flatnonzero((left := left & (left - ONE)) != 0)):
        index, left = index[more], left[more]
        indexes.append(index)
        parts.append(left)
    return np.concatenate(indexes), lowest(np.concatenate(parts))


def black_to_move(boards: Array) -> Array:
    return boards[TURN].view(np.int64)


def sides(boards: Array) -> tuple[Array, Array]:
    """The squares of the side to move, and of the other."""
    occupied = np.bitwise_or.reduce(boards[:BLACK])
    theirs = occupied & (boards[BLACK] ^ boards[TURN] * EVERY)
    return occupied ^ theirs, theirs


def attackers(boards: Array, square: Array, occupied: Array, black: Array) -> Array:
    """The pieces that attack the square. Pawns count as of the colour `black`: the caller keeps only that side."""
    return (
        diagonals(square, occupied) & (boards[BISHOPS] | boards[QUEENS])
        | lines(square, occupied) & (boards[ROOKS] | boards[QUEENS])
        | KNIGHT_STEPS[square] & boards[KNIGHTS]
        | KING_STEPS[square] & boards[KINGS]
        | pawn_attacks(square, 1 - black) & boards[PAWNS]
    )


def left_in_check(boards: Array) -> Array:
    """Whether the side to move could take the king, so that the move before was illegal."""
    ours, theirs = sides(boards)
    return attackers(boards, lowest(boards[KINGS] & theirs), ours | theirs, black_to_move(boards)) & ours != 0


def may_castle(boards: Array, target: Array) -> Array:
    """Whether the king may castle to the target, which is on the c-file or the g-file."""
    (ours, theirs), origin = sides(boards), target & 56 | 4
    rook = _castling_rook(origin, target)
    allowed = (boards[CASTLING] & ours & BIT[rook] != 0) & (BETWEEN[origin, rook] & (ours | theirs) == 0)
    for square in (origin, (origin + target) // 2, target):
        allowed &= attackers(boards, square, ours | theirs, 1 - black_to_move(boards)) & theirs == 0
    return allowed


def _castling_rook(origin: Array, target: Array) -> Array:
    return origin & 56 | 7 * (target > origin)


def play(boards: Array, origin: Array, target: Array, promotion: Array) -> Array:
    """The positions after a move in each. Any pawn that has gone two squares is marked for en passant."""
    left, arrived = BIT[origin], BIT[target]
    after = np.empty_like(boards)
    moving = boards[:TURN] >> origin.view(np.uint64) & ONE
    after[:TURN] = boards[:TURN] & ~(left | arrived) | moving * arrived
    after[TURN] = boards[TURN] ^ ONE
    after[CASTLING] = boards[CASTLING] & ~(left | arrived | moving[KINGS] * _BACK_RANKS[black_to_move(boards)])
    distance = np.abs(target - origin)
    after[EN_PASSANT] = BIT[(origin + target) >> 1] * (moving[PAWNS] & (distance == 16))

    if len(rare := np.flatnonzero(moving[PAWNS] * arrived & boards[EN_PASSANT] != 0)):
        after[:TURN, rare] &= ~BIT[target[rare] ^ 8]
    if len(rare := np.flatnonzero(promotion != NO_PROMOTION)):
        after[PAWNS, rare] ^= arrived[rare]
        after[promotion[rare] - NO_PROMOTION, rare] ^= arrived[rare]
    if len(rare := np.flatnonzero(moving[KINGS] & (distance == 2) != 0)):
        king, castled = origin[rare], target[rare]
        rook = BIT[_castling_rook(king, castled)] | BIT[(king + castled) >> 1]
        after[ROOKS, rare] ^= rook
        after[BLACK, rare] ^= rook * boards[TURN, rare]
    return after
