"""What the board model works out about a move on bitboards, against python-chess."""

import chess
import numpy as np
import pytest
import torch

from cm6.chess.model import features
from cm6.chess.model.lookahead import FACTS, Bitboards, Lookahead
from cm6.chess.play.player import Situation
from cm6.torch_private import compile_untimed
from tests.chess.readers.play import STARTS, random_line

WORTH = dict(zip(chess.PIECE_TYPES, (1, 3, 3, 5, 9, 99), strict=True))
SPECIAL = "r3k2r/1P6/8/3pP3/8/8/8/R3K2R w KQkq d6 0 1", "7k/8/8/8/8/8/8/K3R3 w - - 0 1"


def attacked_by(board, side, piece):
    return set().union(*(board.attacks(square) for square in board.pieces(piece, side)))


def kinds(board, side, square):
    return {board.piece_type_at(one) for one in board.attackers(side, square)}


def force(board, side, square):
    """The attackers, and one more if a piece of theirs backs up a bishop, a rook or a queen."""
    attackers = board.attackers_mask(side, square)
    fronts = attackers & (board.bishops | board.rooks | board.queens)
    return attackers.bit_count() + (board.attackers_mask(side, square, board.occupied & ~fronts) != attackers)


def verdicts(board, square):
    side, piece = board.color_at(square), board.piece_type_at(square)
    foes, guards = kinds(board, not side, square), kinds(board, side, square)
    cheaper = any(WORTH[foe] < WORTH[piece] for foe in foes)
    pinned = piece != chess.KING and board.is_pinned(side, square)
    return [
        bool(foes),
        cheaper,
        bool(foes) and not guards,
        force(board, not side, square) >= 2 > force(board, side, square),
        pinned,
    ]


def can_check_safely(board, side, piece):
    """With the piece left where it is, as the model does."""
    (ghost := board.copy(stack=False)).set_piece_at(king := board.king(side), chess.Piece(piece, side))
    for square in attacked_by(board, not side, piece) & set(ghost.attacks(king)):
        guards, foes = kinds(board, side, square), force(board, not side, square)
        if board.color_at(square) != (not side) and (not guards or (guards == {chess.KING} and foes > 1)):
            return True
    return False


def facts(board, target):
    found = []
    for side in chess.COLORS:
        by_piece = [[[False] * 5, *(verdicts(board, at) for at in board.pieces(p, side))] for p in chess.PIECE_TYPES]
        found += np.array([np.any(own, 0) for own in by_piece]).T.ravel().tolist()
        found += [can_check_safely(board, side, piece) for piece in range(chess.KNIGHT, chess.KING)]
        free = {at for at in chess.SQUARES if board.color_at(at) != side and not board.attackers(not side, at)}
        counts = [len(attacked_by(board, side, piece) & free) for piece in chess.PIECE_TYPES]
        counts += [sum(force(board, not side, at) > n for at in board.attacks(board.king(side))) for n in (0, 1)]
        found += np.sqrt(counts).tolist()
    return found + ([False] * 5 if target is None else verdicts(board, target))


def changes(before, after):
    pairs = [[attacked_by(board, chess.WHITE, piece) for board in (before, after)] for piece in chess.PIECE_TYPES]
    gained, lost = (chess.SquareSet(set().union(*(pair[a] - pair[1 - a] for pair in pairs))) for a in (1, 0))
    return [int(gained & after.occupied_co[0]), int(gained & after.occupied_co[1]), int(lost & after.occupied)]


@pytest.mark.parametrize(
    "board",
    [
        *map(chess.Board, SPECIAL),
        *(random_line(plies, plies, start).board for start in STARTS for plies in (9, 30, 61)),
    ],
    ids=chess.Board.fen,
)
def test_the_facts_after_every_move_are_those_of_python_chess(board):
    pieces = features.piece_flags(torch.tensor(Situation(board).row()[None].astype(int)))
    board = board if board.turn else board.mirror()
    moves = [move for move in board.pseudo_legal_moves if move.promotion in (None, chess.QUEEN)]
    squares = torch.tensor([[(move.from_square, move.to_square) for move in moves]])
    found, changed = Bitboards()(pieces, *(1 << squares).unbind(2))
    assert found.shape == (1, 1 + len(moves), FACTS)
    np.testing.assert_allclose(found[0, 0], facts(board, None), atol=1e-6)
    for move, own, sets in zip(moves, found[0, 1:], changed[0].numpy().view(np.uint64).tolist(), strict=True):
        (after := board.copy(stack=False)).push(move)
        np.testing.assert_allclose(own, facts(after, move.to_square), atol=1e-6, err_msg=str(move))
        assert sets == changes(board, after), move


def test_compiled_in_bf16_it_has_the_gradient_that_it_has_uncompiled_in_fp32(monkeypatch):
    torch.manual_seed(0)
    rows = torch.tensor(np.stack([Situation(random_line(seed, 20).board).row() for seed in range(8)]).astype(int))
    inputs = torch.randn(8, 64, 64), torch.randn(8, 64, 16), features.piece_flags(rows), features.game_features(rows)
    model, direction = Lookahead(16, 8), torch.randn(8, 64, 64)
    torch.nn.init.normal_(model.out.weight)
    monkeypatch.setattr(model.sight, "forward", torch.compiler.disable(model.sight.forward))  # It takes a minute.

    def gradient(forward, bf16):
        with torch.autocast("cpu", enabled=bf16):
            loss = (forward(*inputs) * direction).sum()
        return torch.nn.utils.parameters_to_vector(torch.autograd.grad(loss, list(model.parameters())))

    right, found = gradient(model, bf16=False), gradient(compile_untimed(model.forward), bf16=True)
    assert (found - right).norm() < 0.05 * right.norm()
