"""The legal moves and the mates in one of many positions at once."""

from collections.abc import Iterable
from typing import NamedTuple

import chess
import numpy as np

from cm6.chess.readers import bitboards as bb
from cm6.chess.readers.bitboards import BIT, CASTLING, EN_PASSANT, EVERY, KINGS, KNIGHTS, PAWNS, QUEENS, ROOKS
from cm6.chess.rows import NO_PROMOTION
from cm6.types import Array

_PROMOTIONS = NO_PROMOTION + np.arange(1, 5)
_SEVENTH_RANKS = np.array([chess.BB_RANK_7, chess.BB_RANK_2], np.uint64)
_THIRD_RANKS = np.array([chess.BB_RANK_3, chess.BB_RANK_6], np.uint64)
_FILE_A, _FILE_H, _LAST_RANKS = np.array([chess.BB_FILE_A, chess.BB_FILE_H, chess.BB_BACKRANKS], np.uint64)


def _reach_on_an_empty_board() -> Array:
    """By piece and origin. After the kings come White's and Black's pawns as they push, and then as they capture."""
    origin, empty, eight = np.arange(64), np.zeros(64, np.uint64), np.uint64(8)
    diagonals, lines = bb.diagonals(origin, empty), bb.lines(origin, empty)
    up, down = BIT << eight, BIT >> eight
    pushes = up | (up & _THIRD_RANKS[0]) << eight, down | (down & _THIRD_RANKS[1]) >> eight
    captures = (bb.pawn_attacks(origin, np.full(64, black)) for black in (0, 1))
    return np.array([empty, bb.KNIGHT_STEPS, diagonals, lines, diagonals | lines, bb.KING_STEPS, *pushes, *captures])


_REACH = _reach_on_an_empty_board()


class Moves(NamedTuple):
    position: Array  # a column of the boards
    origin: Array
    target: Array
    promotion: Array

    def take(self, which: Array) -> "Moves":
        return Moves(*(field[which] for field in self))

    def played_on(self, boards: Array) -> Array:
        return bb.play(boards.take(self.position, axis=1), self.origin, self.target, self.promotion)

    def by_position(self, positions: int) -> list[Array]:
        """Each position's moves as targets, in ascending order."""
        ordered = self.take(np.lexsort(self[::-1]))
        targets = np.column_stack(ordered[1:]).astype(np.uint16)
        return np.split(targets, np.searchsorted(ordered.position, np.arange(positions)))[1:]


def legal_moves(boards: Array) -> Moves:
    moves = _joined(_tries(boards, piece, EVERY, EVERY) for piece in range(KINGS + 1))
    return _legal(boards, _joined([moves, _castlings(boards)]))


def mating_moves(boards: Array) -> Moves:
    """This runs on every position of every game, so each stage leaves as few moves as it can to the next."""
    moves = _possible_checks(boards)
    after = moves.played_on(boards)
    trapped = _without_flight(after)
    moves, after = moves.take(trapped), after.take(trapped, axis=1)

    ours, theirs = bb.sides(after)
    king = bb.lowest(after[KINGS] & ours)
    checkers = bb.attackers(after, king, ours | theirs, 1 - bb.black_to_move(after)) & theirs
    checks = np.flatnonzero((checkers != 0) & ~bb.left_in_check(after))
    moves, after, checker = moves.take(checks), after.take(checks, axis=1), bb.lowest(checkers[checks])

    defences = BIT[checker] | bb.BETWEEN[king[checks], checker] | after[EN_PASSANT]
    replies = _legal(after, _joined(_tries(after, piece, EVERY, defences) for piece in range(KINGS)))
    return moves.take(np.bincount(replies.position, minlength=len(checks)) == 0)


def are_legal(boards: Array, origin: Array, target: Array, promotion: Array) -> Array:
    """For one move in each position. After an illegal move a square may hold two pieces, and any answer will do."""
    (ours, theirs), black = bb.sides(boards), bb.black_to_move(boards)
    left, arrived, move = BIT[origin], BIT[target], (origin << 6) + target
    piece = sum(number * (boards[number] & left != 0).view(np.uint8) for number in range(KNIGHTS, KINGS + 1))
    pawn, prey = piece == PAWNS, arrived & (theirs | boards[EN_PASSANT]) != 0
    reach = _REACH.take((np.where(pawn, KINGS + 1 + 2 * prey + black, piece) << 6) + origin, mode="clip")
    legal = (left & ours != 0) & (reach & arrived & ~ours != 0) & (bb.BETWEEN.take(move) & (ours | theirs) == 0)
    castling = np.flatnonzero((piece == KINGS) & (origin & 7 == 4) & (np.abs(target - origin) == 2))
    legal[castling] = bb.may_castle(boards.take(castling, axis=1), target[castling])
    legal &= (promotion != NO_PROMOTION) == (pawn & (arrived & _LAST_RANKS != 0))
    return legal & ~bb.left_in_check(bb.play(boards, origin, target, promotion))


def can_take_en_passant(boards: Array) -> Array:
    captures = _legal(boards, _tries(boards, PAWNS, EVERY, boards[EN_PASSANT]))
    return np.bincount(captures.position, minlength=boards.shape[1]) > 0


def _possible_checks(boards: Array) -> Moves:
    """Every move that gives check, and a few that don't."""
    (ours, theirs), black = bb.sides(boards), bb.black_to_move(boards)
    king, occupied = bb.lowest(boards[KINGS] & theirs), ours | theirs
    diagonals, lines = bb.diagonals(king, occupied), bb.lines(king, occupied)

    # A piece that shields the king from its own side's may check with any move, and so may a pawn that promotes.
    behind = occupied & ~((diagonals | lines) & ours)
    position, sniper = bb.squares(bb.attackers(boards, king, behind, black) & ours & behind)
    free = boards[PAWNS] & _SEVENTH_RANKS[black]
    np.bitwise_or.at(free, position, bb.BETWEEN[king[position], sniper])
    special = np.flatnonzero(free & ours != 0)
    few = boards.take(special, axis=1)
    unusual = _joined(_tries(few, piece, free[special], EVERY) for piece in range(KINGS + 1))

    squares = bb.pawn_attacks(king, 1 - black) | boards[EN_PASSANT], bb.KNIGHT_STEPS[king], diagonals, lines
    direct = (_tries(boards, piece, ~free, targets) for piece, targets in enumerate([*squares, diagonals | lines]))
    return _joined([*direct, unusual._replace(position=special[unusual.position]), _castlings(boards)])


def _without_flight(boards: Array) -> Array:
    """The positions in which the king of the side to move has no move."""
    ours, theirs = bb.sides(boards)
    king, enemy = boards[KINGS] & ours, 1 - bb.black_to_move(boards)
    flights, occupied = bb.KING_STEPS[bb.lowest(king)] & ~ours, ours ^ king | theirs
    trapped, undecided = flights == 0, np.flatnonzero(flights != 0)
    while len(undecided):
        left = flights[undecided]
        pieces = boards[: KINGS + 1].take(undecided, axis=1)
        guarded = bb.attackers(pieces, bb.lowest(left), occupied[undecided], enemy[undecided]) & theirs[undecided] != 0
        flights[undecided] = left = left & (left - bb.ONE)
        trapped[undecided[guarded & (left == 0)]] = True
        undecided = undecided[guarded & (left != 0)]
    return np.flatnonzero(trapped)


def _tries(boards: Array, piece: int, origins: Array | np.uint64, targets: Array | np.uint64) -> Moves:
    """One sort of piece's moves between those squares, but for castling, whether or not they leave a check."""
    ours, theirs = bb.sides(boards)
    wanted = targets & ~ours
    if piece == PAWNS:
        return _pawn_tries(boards, boards[PAWNS] & ours & origins, wanted, theirs, ours | theirs)
    position, origin = bb.squares(boards[piece] & ours & origins)
    if piece in (KNIGHTS, KINGS):
        reach = (bb.KNIGHT_STEPS if piece == KNIGHTS else bb.KING_STEPS)[origin]
    else:
        occupied = (ours | theirs)[position]
        reach = bb.lines(origin, occupied) if piece == ROOKS else bb.diagonals(origin, occupied)
        if piece == QUEENS:
            reach |= bb.lines(origin, occupied)
    index, target = bb.squares(reach & wanted[position])
    return Moves(position[index], origin[index], target, np.full(len(target), NO_PROMOTION))


def _pawn_tries(boards: Array, pawns: Array, wanted: Array, theirs: Array, occupied: Array) -> Moves:
    """All of a side's pawns step together, since few of them can reach what is wanted."""
    black = bb.black_to_move(boards)

    def forward(bitboard: Array) -> Array:
        return np.where(black, bitboard >> np.uint64(8), bitboard << np.uint64(8))

    ahead, prey, parts = forward(pawns), theirs | boards[EN_PASSANT], []
    for reached, ranks, files in (
        (ahead & ~occupied, 1, 0),
        (forward(ahead & ~occupied & _THIRD_RANKS[black]) & ~occupied, 2, 0),
        ((ahead & ~_FILE_A) >> bb.ONE & prey, 1, -1),
        ((ahead & ~_FILE_H) << bb.ONE & prey, 1, 1),
    ):
        position, target = bb.squares(reached & wanted)
        origin = target - files - ranks * (8 - 16 * black[position])
        parts.append(Moves(position, origin, target, np.full(len(target), NO_PROMOTION)))
    moves = _joined(parts)
    promoting = BIT[moves.target] & _LAST_RANKS != 0
    promotions = moves.take(np.flatnonzero(promoting).repeat(len(_PROMOTIONS)))
    promotions.promotion[:] = np.resize(_PROMOTIONS, len(promotions.promotion))
    return _joined([moves.take(~promoting), promotions])


def _castlings(boards: Array) -> Moves:
    ours, theirs = bb.sides(boards)
    # The square beside the rook must be empty, which settles most.
    rooks, empty = boards[CASTLING] & ours, ~(ours | theirs)
    position, rook = bb.squares(rooks & (empty << bb.ONE & _FILE_H | empty >> bb.ONE & _FILE_A))
    origin, target = rook & 56 | 4, np.where(rook & 7, rook - 1, rook + 2)
    moves = Moves(position, origin, target, np.full(len(target), NO_PROMOTION))
    return moves.take(bb.may_castle(boards.take(position, axis=1), target))


def _legal(boards: Array, moves: Moves) -> Moves:
    return moves.take(~bb.left_in_check(moves.played_on(boards)))


def _joined(parts: Iterable[Moves]) -> Moves:
    return Moves(*map(np.concatenate, zip(*parts, strict=True)))
