"""cm6's own lookup of Syzygy tables, against python-chess's.

For N positions of each ending in any folder: python -m tests.chess.readers.test_tablebases DIR N
"""

import random
import shutil
import sys
from pathlib import Path

import chess
import chess.syzygy
import numpy as np
import pytest

from cm6.chess.readers.bitboards import words_of
from cm6.chess.readers.lines import move_of, target_of
from cm6.chess.readers.tablebases import Tablebases, random_position
from cm6.errors import UserError
from tests.harness import SHARED_DATA, needs_real_data

pytestmark = needs_real_data

EN_PASSANT = "8/8/8/8/k2Pp3/8/8/3K4 b - d3 0 1", "8/8/8/3k4/4p3/8/3P4/3K4 w - - 0 1", "K7/8/8/1pP5/8/8/8/7k w - b6 0 1"


def best_moves(tables, board):
    (ties,) = tables.best(np.array([words_of(board)], np.uint64).T).by_position(1)
    return list(map(move_of, ties.tolist()))


def best_by_python_chess(tables, board):
    def worth(move):
        after = board.copy()
        after.push(move)
        outcome = -tables.probe_wdl(after)
        plies = 0 if board.is_zeroing(move) or not outcome else abs(tables.probe_dtz(after))
        return after.is_checkmate(), outcome, 0 if after.is_checkmate() else -np.sign(outcome) * plies

    worths = {move: worth(move) for move in board.legal_moves}
    return sorted(target_of(move) for move in worths if worths[move] == max(worths.values()))


def check(folder, boards):
    """Return how many of them the tables know."""
    columns, theirs = np.array(list(map(words_of, boards)), np.uint64).T, chess.syzygy.open_tablebase(folder)
    known = 0
    for board, ties in zip(boards, Tablebases(folder).best(columns).by_position(len(boards)), strict=True):
        if len(ties):
            assert list(map(tuple, ties.tolist())) == best_by_python_chess(theirs, board), board.fen()
            known += 1
    return known


def random_positions(folder, each):
    rng = random.Random(0)
    boards = (random_position(ending, rng) for ending in Tablebases(folder).endings for _ in range(each))
    return [board for board in boards if any(board.legal_moves)]


def test_the_best_moves_in_every_ending_are_python_chesss():
    boards = random_positions(SHARED_DATA / "syzygy", 2) + list(map(chess.Board, EN_PASSANT))
    assert check(SHARED_DATA / "syzygy", boards) == len(boards)


def test_a_missing_table_gives_no_moves_and_a_damaged_one_is_named(tmp_path):
    for path in (SHARED_DATA / "syzygy").glob("K[PR]vK.*"):
        shutil.copyfile(path, tmp_path / path.name)
    rook, pawn = (chess.Board(f"8/1{piece}6/8/8/8/2k5/8/7K w - - 0 1") for piece in "RP")
    assert [bool(best_moves(Tablebases(tmp_path), board)) for board in (rook, pawn)] == [True, False]
    (tmp_path / "KRvK.rtbz").write_bytes((tmp_path / "KRvK.rtbz").read_bytes()[:-100])
    with pytest.raises(UserError, match=r"KRvK\.rtbz is damaged"):
        best_moves(Tablebases(tmp_path), rook)


@pytest.mark.parametrize("name", ["KRvK.rtbw", "KRvK.rtbz"])
def test_no_changed_byte_of_a_table_crashes_or_hangs(tmp_path, name):
    for path in (SHARED_DATA / "syzygy").glob("KRvK.*"):
        shutil.copyfile(path, tmp_path / path.name)
    sound, rng, refused = (tmp_path / name).read_bytes(), random.Random(0), 0
    boards = np.array(list(map(words_of, random_positions(tmp_path, 5))), np.uint64).T
    for place in range(100):
        (tmp_path / name).write_bytes(sound[:place] + rng.randbytes(1) + sound[place + 1 :])
        try:
            Tablebases(tmp_path).best(boards)
        except UserError:
            refused += 1
    assert refused > 10


if __name__ == "__main__":
    positions = random_positions(Path(sys.argv[1]), int(sys.argv[2]))
    print(f"The tables know {check(Path(sys.argv[1]), positions):,} of {len(positions):,} positions, all alike.")
