"""Finds mates in one. It runs on every position of every game, so it plays only the few moves that could mate."""

from collections.abc import Iterator

import chess
from chess import BB_DIAG_ATTACKS, BB_FILE_ATTACKS, BB_KING_ATTACKS, BB_KNIGHT_ATTACKS, BB_RANK_ATTACKS, scan_reversed

# Attacks on an empty board: no piece attacks more than these.
_DIAGONALS = [attacks[0] for attacks in BB_DIAG_ATTACKS]
_LINES = [rank[0] | file[0] for rank, file in zip(BB_RANK_ATTACKS, BB_FILE_ATTACKS, strict=True)]
_STAR = [diagonals | lines for diagonals, lines in zip(_DIAGONALS, _LINES, strict=True)]


def mating_moves(board: chess.Board) -> list[chess.Move]:
    """Every legal move that gives checkmate, for a legal position of standard chess."""
    return [move for move in set(_candidates(board)) if board.is_legal(move) and board.gives_checkmate(move)]


def _candidates(board: chess.Board) -> Iterator[chess.Move]:
    us, occupied = board.turn, board.occupied
    ours, theirs = board.occupied_co[us], board.occupied_co[not us]
    king = (board.kings & theirs).bit_length() - 1
    diagonals = BB_DIAG_ATTACKS[king][chess.BB_DIAG_MASKS[king] & occupied]
    lines = (
        BB_RANK_ATTACKS[king][chess.BB_RANK_MASKS[king] & occupied]
        | BB_FILE_ATTACKS[king][chess.BB_FILE_MASKS[king] & occupied]
    )

    # Promotions, discovered checks, castling and en passant are rare enough to try them all.
    unusual = board.pawns & (chess.BB_RANK_7 if us else chess.BB_RANK_2)
    if shields := (diagonals | lines) & ours:
        for sniper in scan_reversed(board.attackers_mask(us, king, occupied & ~shields)):
            unusual |= chess.between(sniper, king) & shields
    if board.castling_rights & ours and (lines | _LINES[king] & chess.BB_BACKRANKS) & _castled_rooks(us):
        unusual |= board.kings
    if unusual & ours:
        yield from board.generate_pseudo_legal_moves(unusual)
    if board.ep_square:
        yield from board.generate_pseudo_legal_ep()

    if pawn_checks := chess.BB_PAWN_ATTACKS[not us][king] & ~ours & _pawn_reach(board.pawns & ours, us):
        yield from board.generate_pseudo_legal_moves(board.pawns, pawn_checks)

    for pieces, checks, reach in (
        (board.knights, BB_KNIGHT_ATTACKS[king], BB_KNIGHT_ATTACKS),
        (board.bishops, diagonals, _DIAGONALS),
        (board.rooks, lines, _LINES),
        (board.queens, diagonals | lines, _STAR),
    ):
        for origin in scan_reversed(pieces & ours):
            if targets := reach[origin] & checks & ~ours:
                for target in scan_reversed(targets & board.attacks_mask(origin)):
                    if not _king_escapes(board, king, origin, target, reach[target]):
                        yield chess.Move(origin, target)


def _castled_rooks(color: chess.Color) -> int:
    return chess.BB_D1 | chess.BB_F1 if color else chess.BB_D8 | chess.BB_F8


def _pawn_reach(pawns: int, color: chess.Color) -> int:
    """At least the squares that these pawns can move to."""
    ahead = pawns << 8 if color else pawns >> 8
    return ahead | ahead << 1 | ahead >> 1 | (ahead << 8 if color else ahead >> 8)


def _king_escapes(board: chess.Board, king: int, origin: int, target: int, reach: int) -> bool:
    """True only if the king surely has a flight square after the move."""
    left, arrived = 1 << origin, 1 << target
    occupied = board.occupied & ~left & ~(1 << king) | arrived
    blocked = board.occupied_co[not board.turn] & ~arrived
    flights = scan_reversed(BB_KING_ATTACKS[king] & ~blocked & ~reach)
    return any(not board.attackers_mask(board.turn, flight, occupied) & ~left for flight in flights)
