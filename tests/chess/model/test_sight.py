"""The board model's tables, against python-chess."""

import chess
import pytest
import torch

from cm6.chess.model import features
from cm6.chess.model.sight import Sight
from cm6.chess.model.tactics import Tactics
from cm6.chess.play.player import Situation
from cm6.chess.readers.encoder import decode_position
from tests.chess.readers.play import STARTS, random_line, rows_of


@pytest.fixture(params=range(len(STARTS)))
def positions(request):
    """A game's rows, and its boards with the mover as White."""
    start = STARTS[request.param]
    x = rows_of(chess.Board(start), random_line(request.param, 80, start).board.move_stack).x
    return torch.tensor(x.astype(int)), [board if board.turn else board.mirror() for board in map(decode_position, x)]


@pytest.mark.parametrize("bf16", [False, True])
def test_reach_holds_every_legal_move_and_beyond_castling_only_moves_that_leave_a_check(positions, bf16):
    x, boards = positions
    with torch.autocast("cpu", enabled=bf16):
        reach = Sight().reach(features.piece_flags(x), features.en_passant_flags(x))
    assert reach.unique().tolist() == [0, 1]
    for board, table in zip(boards, reach, strict=True):
        found = set(map(tuple, table.nonzero().tolist()))
        expected = {(move.from_square, move.to_square) for move in board.pseudo_legal_moves}
        assert expected <= found <= expected | {(chess.E1, chess.G1), (chess.E1, chess.C1)}


def test_neighbours_count_the_attackers_and_defenders_of_every_square(positions):
    x, boards = positions
    seen = Sight().neighbours(features.piece_flags(x)).unflatten(2, (6, 2, 6))
    rook, bishop, knight, king, ahead, behind = seen.unbind(2)
    officers = rook[..., [3, 4]].sum(3) + bishop[..., [2, 4]].sum(3) + knight[..., 1] + king[..., 5]
    found = officers + torch.stack([behind[..., 0, 0], ahead[..., 1, 0]], 2)
    for board, counts in zip(boards, found.tolist(), strict=True):
        assert counts == [[len(board.attackers(side, square)) for side in chess.COLORS] for square in chess.SQUARES]


def tactics_of(x):
    sight, pieces = Sight(), features.piece_flags(x)
    return Tactics()(sight, pieces, sight.reach(pieces, features.en_passant_flags(x)))


def test_a_hinted_check_is_one_by_the_moved_piece_and_bf16_changes_no_hint(positions):
    x, boards = positions
    squares, hints = tactics_of(x)
    with torch.autocast("cpu"):
        assert all(map(torch.equal, tactics_of(x), (squares, hints)))
    for board, checks in zip(boards, hints[:, :, 0].tolist(), strict=True):
        for move in (move for move in board.legal_moves if not move.promotion and not board.is_en_passant(move)):
            after = board.copy(stack=False)
            after.push(move)
            assert checks[board.piece_type_at(move.from_square) - 1][move.to_square] == (
                move.to_square in after.checkers()
            )


@pytest.mark.parametrize(
    ("fen", "san", "expected"),  # check, no flight, fork, the first two and the fork safely, threat, safe, gain twice
    [
        ("6k1/5ppp/8/8/8/8/8/R3K3 w - - 0 1", "Ra8", [1, 1, 0, 1, 1, 0, 1, 1, 0, 0]),
        ("r3k3/8/8/3N4/8/8/8/4K3 w - - 0 1", "Nc7", [1, 0, 1, 1, 0, 1, 1, 1, 0, 0]),
        ("k7/8/4p3/3p4/8/8/8/3R2K1 w - - 0 1", "Rxd5", [0, 0, 0, 0, 0, 0, 0, 0, -1, 0]),
    ],
)
def test_the_hints_about_a_mate_a_fork_and_a_blunder(fen, san, expected):
    board = chess.Board(fen)
    move = board.parse_san(san)
    for seen in (board, board.mirror()):
        _, hints = tactics_of(torch.tensor(Situation(seen).row()[None].astype(int)))
        assert hints[0, board.piece_type_at(move.from_square) - 1, :, move.to_square].tolist() == expected
