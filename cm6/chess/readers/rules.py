"""The rules of chess for one position, compiled. The tests hold them against python-chess's.

A position is a column of `boards` as a tuple. A promotion is the new piece's row, or 0 for none.
Every bitboard must stay a uint64: numba makes a float of its sum with a signed number.
"""

from typing import Any

import numpy as np

from cm6.chess.readers import bitboards as bb
from cm6.chess.readers.bitboards import BISHOPS, BIT, BLACK, KINGS, KNIGHTS, ONE, PAWNS, QUEENS, ROOKS, TURN
from cm6.chess.readers.compiled import compiled, inlined, integer
from cm6.errors import needing_extra
from cm6.types import Array

with needing_extra("chess"):
    import chess

Bitboard = Any  # NumPy's uint64 to Python, and the machine's to numba
Position = tuple[Bitboard, ...]

NONE = np.uint64(0)
CAPTURES, PUSHES = KINGS + 1, KINGS + 3  # in REACH: White's pawns, and Black's in the next row
LAST_RANKS = np.uint64(chess.BB_BACKRANKS)
BETWEEN = np.array([[chess.between(one, other) for other in chess.SQUARES] for one in chess.SQUARES], np.uint64)

_DE_BRUIJN, _TOP_SIX = np.uint64(0x03F79D71B4CB0A89), np.uint64(58)
_SQUARE_OF = np.argsort(BIT * _DE_BRUIJN >> _TOP_SIX)
_HOME_RANKS = np.array([chess.BB_RANK_1, chess.BB_RANK_8], np.uint64)


def _reach_on_an_empty_board() -> Array:
    """By piece and origin."""
    ranks, files = np.divmod(np.arange(64), 8)
    up, across = ranks - ranks[:, None], np.abs(files - files[:, None])
    bishop, rook = (np.abs(up) == across) & (across > 0), (up == 0) != (across == 0)
    officers = np.abs(up) * across == 2, bishop, rook, bishop | rook, np.maximum(np.abs(up), across) == 1
    captures = ((up == way) & (across == 1) for way in (1, -1))
    at_home = {1: (ranks == 1)[:, None], -1: (ranks == 6)[:, None]}
    pushes = ((across == 0) & ((up == way) | (up == 2 * way) & at_home[way]) for way in (1, -1))
    return np.array([np.zeros_like(rook), *officers, *captures, *pushes]) @ BIT


REACH = _reach_on_an_empty_board()


@inlined
def position_at(boards: Array, column: int) -> Position:
    at = boards[:, column]
    return at[0], at[1], at[2], at[3], at[4], at[5], at[6], at[7], at[8], at[9]


@inlined
def store(position: Position, boards: Array, column: int) -> None:
    for row, word in enumerate(position):
        boards[row, column] = word


@inlined
def lowest(bitboard: Bitboard) -> int:
    return _SQUARE_OF[(bitboard & ~(bitboard - ONE)) * _DE_BRUIJN >> _TOP_SIX]


@compiled
def mover(position: Position) -> int:
    """0 for White and 1 for Black."""
    return 1 if position[TURN] else 0


@compiled
def sides(position: Position) -> tuple[Bitboard, Bitboard]:
    """The squares of the side to move, and of the other."""
    pawns, knights, bishops, rooks, queens, kings, black, turn, _, _ = position
    white = (pawns | knights | bishops | rooks | queens | kings) ^ black
    return (black, white) if turn else (white, black)


@compiled
def sliders(position: Position, square: int) -> Bitboard:
    """The pieces of either side that would slide to the square on an empty board."""
    diagonal, straight = position[BISHOPS] | position[QUEENS], position[ROOKS] | position[QUEENS]
    return REACH[BISHOPS, square] & diagonal | REACH[ROOKS, square] & straight


@compiled
def attackers(position: Position, square: int, black: int) -> Bitboard:
    """Those of one side's pieces that attack the square."""
    ours, theirs = sides(position)
    side = position[BLACK] if black else (ours | theirs) ^ position[BLACK]
    found = side & (
        REACH[KNIGHTS, square] & position[KNIGHTS]
        | REACH[KINGS, square] & position[KINGS]
        | REACH[CAPTURES + 1 - black, square] & position[PAWNS]
    )
    far = sliders(position, square) & side
    while far:
        if not BETWEEN[square, lowest(far)] & (ours | theirs):
            found |= BIT[lowest(far)]
        far &= far - ONE
    return found


@compiled
def _moved(pieces: Bitboard, left: Bitboard, arrived: Bitboard) -> Bitboard:
    return pieces & ~(left | arrived) | (arrived if pieces & left else NONE)


@compiled
def play(position: Position, origin: int, target: int, promotion: int) -> Position:
    """Any pawn that has gone two squares is marked for en passant."""
    pawns, knights, bishops, rooks, queens, kings, black, turn, castling, passed = position
    left, arrived = BIT[origin], BIT[target]
    if pawns & left and arrived & passed:
        pawns, black = pawns & ~BIT[target ^ 8], black & ~BIT[target ^ 8]
    passed = BIT[(origin + target) >> 1] if pawns & left and abs(target - origin) == 16 else NONE
    if promotion:
        pawns ^= left
        knights |= left if promotion == KNIGHTS else NONE
        bishops |= left if promotion == BISHOPS else NONE
        rooks |= left if promotion == ROOKS else NONE
        queens |= left if promotion == QUEENS else NONE
    if kings & left:
        castling &= ~_HOME_RANKS[mover(position)]
        if abs(target - origin) == 2:
            corner, beside = BIT[origin + 3 if target > origin else origin - 4], BIT[(origin + target) >> 1]
            rooks, black = _moved(rooks, corner, beside), _moved(black, corner, beside)
    return (
        _moved(pawns, left, arrived),
        _moved(knights, left, arrived),
        _moved(bishops, left, arrived),
        _moved(rooks, left, arrived),
        _moved(queens, left, arrived),
        _moved(kings, left, arrived),
        _moved(black, left, arrived),
        turn ^ ONE,
        castling & ~(left | arrived),
        passed,
    )


@inlined
def reach(position: Position, piece: int, origin: int) -> Bitboard:
    """Where the mover's piece might go, if nothing were in its way and its king were safe."""
    (ours, theirs), black = sides(position), mover(position)
    if piece == PAWNS:
        prey = REACH[CAPTURES + black, origin] & (theirs | position[bb.EN_PASSANT])
        return prey | REACH[PUSHES + black, origin] & ~(ours | theirs)
    targets = REACH[piece, origin]
    if piece == KINGS and origin == 4 + 56 * black:
        targets |= BIT[origin + 2] if position[bb.CASTLING] & BIT[origin + 3] else NONE
        targets |= BIT[origin - 2] if position[bb.CASTLING] & BIT[origin - 4] else NONE
    return targets & ~ours


@compiled
def is_allowed(position: Position, origin: int, target: int) -> bool:
    """Whether a move within its piece's `reach` is legal."""
    (ours, theirs), enemy = sides(position), 1 - mover(position)
    if BETWEEN[origin, target] & (ours | theirs):
        return False
    if position[KINGS] & BIT[origin] and abs(target - origin) == 2:
        blocked = BETWEEN[origin, origin + 3 if target > origin else origin - 4] & (ours | theirs)
        if blocked or attackers(position, origin, enemy) or attackers(position, (origin + target) >> 1, enemy):
            return False
    after = play(position, origin, target, integer(0))
    return not attackers(after, lowest(after[KINGS] & sides(after)[1]), enemy)


@compiled
def can_move(position: Position, piece: int, wanted: Bitboard) -> bool:
    """Whether a piece of this sort has a legal move to one of the wanted squares."""
    origins = position[piece] & sides(position)[0]
    while origins:
        targets = reach(position, piece, lowest(origins)) & wanted
        while targets:
            if is_allowed(position, lowest(origins), lowest(targets)):
                return True
            targets &= targets - ONE
        origins &= origins - ONE
    return False


@compiled
def is_mate(position: Position) -> bool:
    king = lowest(position[KINGS] & sides(position)[0])
    checkers = attackers(position, king, 1 - mover(position))
    if not checkers:
        return False
    defences = checkers | BETWEEN[king, lowest(checkers)] | position[bb.EN_PASSANT]
    for piece in range(KINGS, -1, -1):
        if can_move(position, piece, REACH[KINGS, king] if piece == KINGS else defences):
            return False
    return True
