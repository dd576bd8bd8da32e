"""The legal moves and the mates in one of many positions at once."""

from typing import NamedTuple

import numpy as np

from cm6.chess.context import NO_PROMOTION
from cm6.chess.readers import rules
from cm6.chess.readers.bitboards import BIT, CASTLING, EN_PASSANT, EVERY, KINGS, ONE, PAWNS, QUEENS
from cm6.chess.readers.compiled import compiled
from cm6.chess.readers.rules import BETWEEN, CAPTURES, LAST_RANKS, NONE, REACH, Bitboard, Position, lowest
from cm6.errors import needing_extra
from cm6.types import Array

with needing_extra("chess"):
    import chess

_MOST_MOVES = 64 * 64  # of one position, whatever stands on it
_CASTLED = np.uint64(chess.BB_C1 | chess.BB_G1 | chess.BB_C8 | chess.BB_G8)


class Moves(NamedTuple):
    position: Array  # a column of the boards
    origin: Array
    target: Array
    promotion: Array

    def take(self, which: Array) -> "Moves":
        return Moves(*(field[which] for field in self))

    def played_on(self, boards: Array) -> Array:
        return _played(np.ascontiguousarray(boards), np.array(self, np.int64))

    def by_position(self, positions: int) -> list[Array]:
        """Each position's moves as targets, in ascending order."""
        ordered = self.take(np.lexsort(self[::-1]))
        targets = np.column_stack(ordered[1:]).astype(np.uint16)
        return np.split(targets, np.searchsorted(ordered.position, np.arange(positions)))[1:]


def legal_moves(boards: Array, targets: Array | np.uint64 = EVERY) -> Moves:
    """`targets` has the squares that are wanted in each position."""
    return _moves(boards, targets, mates=False)


def mating_moves(boards: Array) -> Moves:
    return _moves(boards, EVERY, mates=True)


def _moves(boards: Array, targets: Array | np.uint64, mates: bool) -> Moves:
    wanted, parts, first = np.full(boards.shape[1], targets, np.uint64), [np.zeros((0, 4), np.int64)], 0
    boards, room = np.ascontiguousarray(boards), np.empty((8 * _MOST_MOVES, 4), np.int64)
    while first < len(wanted):
        first, count = _find(boards, wanted, mates, first, room)
        parts.append(room[:count].copy())
    return Moves(*np.concatenate(parts).T)


@compiled
def _find(boards: Array, wanted: Array, mates: bool, first: int, room: Array) -> tuple[int, int]:
    """Fill `room` from the column `first` on. Return the first column that is left, and the number of moves."""
    count = 0
    for column in range(first, len(wanted)):
        if count + _MOST_MOVES > len(room):
            return column, count
        position = rules.position_at(boards, column)
        ours, theirs = rules.sides(position)
        king = lowest(position[KINGS] & theirs)
        free = _shields(position, king) if mates else EVERY
        for piece in range(KINGS + 1):
            origins, checks = position[piece] & ours, _checking_squares(position, piece, king)
            while origins:
                origin, origins = lowest(origins), origins & origins - ONE
                targets = rules.reach(position, piece, origin) & (wanted[column] if BIT[origin] & free else checks)
                while targets:
                    target, targets = lowest(targets), targets & targets - ONE
                    blocked = BETWEEN[target, king] & (ours ^ BIT[origin] | theirs)
                    if blocked and PAWNS < piece < KINGS and not BIT[origin] & free:
                        continue
                    if BETWEEN[origin, target] & (ours | theirs):
                        continue
                    promotes = 1 if piece == PAWNS and BIT[target] & LAST_RANKS else 0
                    for promotion in range(promotes, promotes * QUEENS + 1):
                        fits = not mates or rules.is_mate(rules.play(position, origin, target, promotion))
                        if fits and rules.is_allowed(position, origin, target):
                            room[count, 0], room[count, 1], room[count, 2] = column, origin, target
                            room[count, 3] = NO_PROMOTION + promotion
                            count += 1
    return len(wanted), count


@compiled
def _shields(position: Position, king: int) -> Bitboard:
    """The pieces that stand alone between the king and one of the mover's. Any move of theirs may check."""
    ours, theirs = rules.sides(position)
    found, far = NONE, rules.sliders(position, king) & ours
    while far:
        between = BETWEEN[king, lowest(far)] & (ours | theirs)
        found |= NONE if between & between - ONE else between
        far &= far - ONE
    return found


@compiled
def _checking_squares(position: Position, piece: int, king: int) -> Bitboard:
    """Where a move of any other piece must end to have a chance of checking."""
    if piece == PAWNS:
        return REACH[CAPTURES + 1 - rules.mover(position), king] | position[EN_PASSANT] | LAST_RANKS
    if piece == KINGS:
        return _CASTLED if position[CASTLING] else NONE
    return REACH[piece, king]


@compiled
def _played(boards: Array, moves: Array) -> Array:
    after = np.empty((len(boards), moves.shape[1]), np.uint64)
    for index in range(moves.shape[1]):
        position, promotion = rules.position_at(boards, moves[0, index]), moves[3, index] - NO_PROMOTION
        rules.store(rules.play(position, moves[1, index], moves[2, index], promotion), after, index)
    return after
