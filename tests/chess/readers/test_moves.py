import chess
import numpy as np
import pytest

from cm6.chess.readers.bitboards import board_of, words_of
from cm6.chess.readers.lines import target_of
from cm6.chess.readers.moves import legal_moves, mating_moves
from tests.chess.readers.play import random_games


def arrays_of(boards):
    return np.array(list(map(words_of, boards)), np.uint64).T


def listed(moves, count):
    return [list(map(tuple, targets.tolist())) for targets in moves.by_position(count)]


@pytest.fixture(scope="module")
def positions():
    found = []
    for board in map(chess.Board.copy, random_games()):
        while board.move_stack:
            found.append(board.copy(stack=False))
            board.pop()
    return found


def test_legal_moves_and_mates_agree_with_python_chess(positions):
    boards = arrays_of(positions)
    assert listed(legal_moves(boards), len(positions)) == [sorted(map(target_of, b.legal_moves)) for b in positions]
    mates = [sorted(map(target_of, filter(board.gives_checkmate, board.legal_moves))) for board in positions]
    assert listed(mating_moves(boards), len(positions)) == mates
    assert sum(map(bool, mates)) > 100


def test_a_board_survives_its_words(positions):
    for board in positions[::10]:
        assert board_of(words_of(board)).epd() == board.epd()


@pytest.mark.parametrize(
    ("fen", "mates"),
    [
        ("4rkr1/4p1p1/8/8/8/8/8/4K2R w K - 0 1", "e1g1 h1f1"),
        ("6nb/5Ppk/6pp/8/8/8/8/K7 w - - 0 1", "f7f8n"),
        ("8/8/7p/R4Ppk/6pp/8/8/KB6 w - g6 0 1", "f5g6"),  # en passant uncovers the rook, and the pawn is guarded
        ("8/8/6pp/7k/7p/5P1P/6P1/K7 w - - 0 1", ""),
    ],
)
def test_the_mate_finder_knows_the_rare_moves(fen, mates):
    for board in (chess.Board(fen), chess.Board(fen).mirror()):
        expected = sorted(map(target_of, filter(board.gives_checkmate, board.legal_moves)))
        assert listed(mating_moves(arrays_of([board])), 1) == [expected]
        assert len(expected) == len(mates.split())
