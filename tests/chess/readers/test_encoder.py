import chess
import pytest

from cm6.chess.readers.encoder import decode_position, encode
from cm6.chess.readers.lines import Lines
from tests.chess.readers.play import random_line, rows_of_pgn

UNKNOWN = 69


def test_a_row_is_laid_out_as_documented():
    rows = rows_of_pgn(
        '[WhiteElo "1520"]\n[BlackElo "4013"]\n[TimeControl "180+2"]\n\n'
        "1. e4 {[%clk 0:03:00]} a6 {[%clk 0:02:50]} 2. e5 {[%clk 0:00:31.5]} d5 3. exd6 {[%clk 0:00:02]} Ra7 *"
    )
    x = rows.x[4].tolist()
    assert "".join(".PNBRQKpnbrqk"[token - 70] for token in x[:64]) == (
        "RNBQKBNR" "PPPP.PPP" "........" "........" "...pP..." "p......." ".pp.pppp" "rnbqkbnr"
    )  # fmt: skip
    assert x[64:73] == [83, 85 + 15, 101 + 4, 110, 211, 214 + 30, 295 + 80, 376 + 9, 399]
    assert x[73:108] == [UNKNOWN] * 35
    assert x[108:] == [12, 28, 70, 48, 40, 70, 28, 36, 70, 51, 35, 70, 36, 43]
    assert rows.y[4].tolist() == [36, 43, 64]
    # Black's next row: the pawn taken en passant, the ratings the other way round, and no clock after a move without.
    assert rows.x[5, [119, 69, 70, 71]].tolist() == [77, 214 + 80, 295 + 30, UNKNOWN]


def test_castling_is_the_kings_move_and_promotions_have_their_classes():
    rows = rows_of_pgn(
        '[FEN "7k/PPPP4/7p/8/8/8/8/R3K3 w Q - 0 1"]\n\n1. O-O-O Kh7 2. a8=N Kh8 3. b8=B Kh7 4. c8=R h5 5. d8=Q'
    )
    assert rows.y[::2].tolist() == [[4, 2, 64], [48, 56, 65], [49, 57, 66], [50, 58, 67], [51, 59, 68]]


@pytest.mark.parametrize("seed", range(20))
def test_rows_agree_with_python_chess(seed):
    other, line = random_line(seed + 100, 9), random_line(seed)
    board, rows = chess.Board(), encode(Lines.of([other, line]))
    for x, move in zip(rows.x[9:], line.board.move_stack, strict=True):
        assert decode_position(x).epd() == board.epd()
        assert x[67] - 110 == min(board.halfmove_clock, 100)
        assert x[68] - 211 == board.is_repetition(2) + board.is_repetition(3)
        history = [(m.from_square, m.to_square) for m in board.move_stack[-8:]]
        assert list(zip(x[96:120:3], x[97:120:3], strict=True)) == [(UNKNOWN, UNKNOWN)] * (8 - len(history)) + history
        board.push(move)


def test_repetitions_are_counted_up_to_two():
    rows = rows_of_pgn("Nf3 Nf6 Ng1 Ng8 " * 4)
    assert (rows.x[::4, 68] - 211).tolist() == [0, 1, 2, 2]


def test_a_context_does_not_depend_on_its_move_or_on_what_follows():
    first = rows_of_pgn('[Result "1-0"]\n\n1. e4 {[%clk 0:05:00]} e5 2. Nf3 {[%clk 0:04:59]} Nc6 1-0')
    second = rows_of_pgn('[Result "0-1"]\n\n1. e4 {[%clk 0:05:00]} e5 2. d4 {[%clk 0:00:01]} 0-1')
    assert first.x[2, :120].tolist() == second.x[2, :120].tolist()


def test_phases():
    assert rows_of_pgn("Nf3 Nf6 Ng1 Ng8 " * 6).phase.tolist() == [0] * 20 + [1] * 4
    assert rows_of_pgn('[FEN "rnb1k3/8/8/8/8/8/8/RNB1K3 w - - 0 1"]\n\n1. Kd1').phase.tolist() == [2]
