import random
import struct

import chess
import chess.polyglot
import chess.syzygy
import pytest

from cm6.chess.readers.books import read_books
from cm6.chess.readers.tablebases import Tablebases, random_position
from cm6.errors import UserError
from tests.chess.readers.test_tablebases import best_moves
from tests.harness import SHARED_DATA, needs_real_data

LINES = ["d4 d5 c4 e6", "c4 d5 d4 c6", "e4 e5 Nf3 Nc6 Bc4 Bc5 O-O"]


def after(line):
    board = chess.Board()
    for san in line.split():
        board.push_san(san)
    return board


def polyglot(lines, colours=chess.COLORS):
    entries = set()
    for line in lines:
        board = after(line)
        while board.move_stack:
            move = board.pop()
            target = chess.H1 if board.is_castling(move) else move.to_square
            if board.turn in colours:
                entries.add((chess.polyglot.zobrist_hash(board), move.from_square << 6 | target, 1, 0))
    return b"".join(struct.pack(">QHHI", *entry) for entry in sorted(entries))


TSV = "eco\tname\tpgn\n" + "".join(f"A00\tKing's line\t1. {line}\n" for line in LINES)
BOOKS = {
    "book.bin": polyglot(LINES),
    "book.tsv": TSV.encode(),
    "excel.tsv": (TSV.replace("King's line", '"Réti, ""main"""') + "\t\t\n").replace("\n", "\r\n").encode("cp1252"),
    "book.pgn": b"1. d4 (1. c4 d5 2. d4 c6) (1. e4 e5 2. Nf3 Nc6 3. Bc4 Bc5 4. O-O) d5 2. c4 {main} e6 *",
}


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    book = read_books([tmp_path / name])
    return lambda line: {move.uci() for move in book[chess.polyglot.zobrist_hash(after(line))].moves}, len(book)


@pytest.mark.parametrize("name", BOOKS)
def test_every_kind_of_book_gives_the_same_ties_with_transpositions_merged(tmp_path, name):
    moves, positions = read(tmp_path, name, BOOKS[name])
    assert moves("") == {"d2d4", "c2c4", "e2e4"}
    assert moves("d4 d5 c4") == {"e7e6", "c7c6"}
    assert moves("e4 e5 Nf3 Nc6 Bc4 Bc5") == {"e1g1"}
    assert positions == 12


def test_a_polyglot_book_for_one_colour_is_followed_through_the_other_sides_moves(tmp_path):
    moves, positions = read(tmp_path, "black.bin", polyglot(LINES, [chess.BLACK]))
    assert (moves("e4 e5 Nf3 Nc6 Bc4"), positions) == ({"f8c5"}, 6)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("book.tsv", TSV.replace("\t", ",").encode(), "no column named pgn"),
        ("book.tsv", TSV.replace("c6\n", "c4\n").encode(), "line 3: 2... c4 is illegal"),
        ("book.bin", BOOKS["book.bin"][:-1], "not a multiple of 16"),
        ("book.bin", b"", "has no book move"),
        ("book.txt", TSV.encode(), "must end in"),
    ],
    ids=["commas", "illegal", "cut off", "empty", "suffix"],
)
def test_a_bad_book_is_refused_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, name, content)


def test_a_folder_without_both_kinds_of_table_is_refused(tmp_path):
    (tmp_path / "KQvK.rtbw").touch()
    with pytest.raises(UserError, match="Download both kinds"):
        Tablebases(tmp_path)


@needs_real_data
@pytest.mark.parametrize(
    ("fen", "best"),
    [
        ("7k/8/6K1/8/8/8/8/R7 w - - 0 1", {"a1a8"}),  # A mate comes before any other win.
        ("8/8/8/8/8/k7/6P1/6K1 w - - 0 1", {"g2g3", "g2g4"}),  # A pawn move is progress at once.
        ("8/8/8/8/8/2k5/1R6/7K b - - 0 1", {"c3b2"}),  # the only draw
        ("4k3/8/8/8/8/8/8/4K2R w K - 0 1", set()),  # Tables know nothing of castling.
    ],
)
def test_best_moves_go_by_outcome_and_then_by_progress(fen, best):
    assert {move.uci() for move in best_moves(Tablebases(SHARED_DATA / "syzygy"), chess.Board(fen))} == best


@needs_real_data
def test_playing_any_of_the_ties_wins_a_won_ending_against_the_best_defence():
    tables, probe = Tablebases(SHARED_DATA / "syzygy"), chess.syzygy.open_tablebase(SHARED_DATA / "syzygy")
    rng, wins = random.Random(0), 0
    while wins < 12:
        board = random_position(rng.choice(["KPvK", "KRvK", "KQvKR", "KBNvK", "KPvKP"]), rng)
        if probe.probe_wdl(board) == 2:
            winner = board.turn
            while not board.is_game_over() and board.halfmove_clock < 100:
                board.push(rng.choice(sorted(best_moves(tables, board), key=str)))
            assert (board.is_checkmate(), board.turn) == (True, not winner)
            wins += 1
