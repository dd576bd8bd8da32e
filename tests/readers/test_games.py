import bz2
import gzip
import random

import chess
import chess.pgn
import pytest
import zstandard

from cm6.errors import UserError
from cm6.readers.games import Unusable, replay
from cm6.readers.pgn import split_games
from cm6.readers.streams import MAX_LINE, read_lines
from tests.harness import SHARED_DATA, needs_real_data
from tests.readers.play import random_line, rows_of_pgn, texts_of

GAME = '[Event "One"]\n[WhiteElo "1500"]\n\n1. e4 e5 2. Nf3 Nc6 3. Bc4 Bc5 4. O-O 1-0\n\n'
TWO = GAME + GAME.replace("e4 e5", "e3 e6")


def read(path):
    return [replay(text).line.plies for text in split_games(read_lines(path), path)]


@pytest.mark.parametrize(
    "pgn",
    [
        TWO.replace("\n\n", "\n"),
        TWO.replace("1-0\n\n", "1-0"),
        TWO.replace("[Event", "\ufeff[Event"),
        TWO.replace('"One"]\n', '"One"]\n\n'),
        TWO.replace('"One"', '"The "best" [one]"'),
        TWO.replace("Nc6", 'Nc6 {a comment\n[Event "inside"]\n\n1. d4 *\n} $1 (2... d6 (2... f5!?) 3. d4) ; 1. a3 {\n'),
        TWO.replace("\n\n1.", "\n\n% 1. h4\n1."),
        TWO.replace("O-O", "0-0").replace("Nc6", "2....Nc6").replace("Bc4", "f1c4"),
        TWO.replace("O-O", "e1h1").replace("Nf3 Nc6", "♘f3 ♞c6"),
        TWO.replace('[Event "One"]', '[Variant "Standard"]\n[BlackElo "?"]'),
    ],
)
def test_other_ways_to_write_two_games_give_the_same_rows(pgn):
    assert rows_of_pgn(pgn).x.tolist() == rows_of_pgn(TWO).x.tolist()


@pytest.mark.parametrize("seed", range(25))
def test_a_game_written_with_random_decorations_has_the_same_moves(seed):
    rng, moves = random.Random(seed), random_line(seed, 60).board.move_stack
    game = node = chess.pgn.Game()
    for move in moves:
        others = list(node.board().legal_moves)
        comment = rng.choice(["", "", "1-0", "( e4", '[Event "x"]', "; 50% [%eval 0.3]", "line\nbreak"])
        node = node.add_variation(move, comment=comment, nags=rng.sample(range(20), rng.randrange(2)))
        if rng.random() < 0.2:
            node.parent.add_variation(rng.choice(others), comment=comment)
    pgn = game.accept(chess.pgn.StringExporter(columns=rng.choice([None, 20, 80]))) + "\n"
    assert [replay(text).line.board.move_stack for text in texts_of(pgn * 2)] == [moves] * 2


@pytest.mark.parametrize(
    ("pgn", "reason"),
    [
        ('[Variant "Atomic"]\n1. e4', "variant"),
        ('[Variant "fischerandom"]\n1. e4', "variant"),
        ('[FEN "bqnbrkrn/pppppppp/8/8/8/8/PPPPPPPP/BQNBRKRN w KQkq - 0 1"]\n1. e4', "variant"),
        ('[FEN "8/8/8/8/8/8/8/K7 w - - 0 1"]\n1. Kb1', "invalid_position"),
        ('[FEN "nonsense"]\n1. e4', "invalid_position"),
        ("1. e4 e5 2. Ke3", "illegal_move"),
        ("1. e4 e5 2. Sf3 Sc6", "unreadable_move"),
        ("1. e4 (1. d4 e5", "unbalanced_variation"),
        ("1. e4 {never closed", "unclosed_comment"),
        ('[Event "Forfeit"]\n\n1-0', "no_moves"),
    ],
)
def test_an_unusable_game_has_a_reason_and_the_next_game_survives(pgn, reason):
    bad, good = texts_of(f"{pgn}\n\n{GAME}")
    with pytest.raises(Unusable) as caught:
        replay(bad)
    assert caught.value.reason == reason
    assert len(replay(good).line.plies) == 7


@pytest.mark.parametrize("null", ["--", "Z0"])
def test_a_game_is_cut_at_a_null_move(null):
    game = replay(texts_of(f"1. e4 e5 2. {null} Nc6 *")[0])
    assert (len(game.line.plies), game.cut_at_null_move) == (2, True)


def two_frames(data):
    return zstandard.compress(data[:50]) + zstandard.compress(data[50:])


PACKERS = {".zst": two_frames, ".gz": gzip.compress, ".bz2": bz2.compress}


@pytest.mark.parametrize("suffix", PACKERS)
def test_an_archive_reads_as_its_text_and_one_that_is_cut_off_is_refused(tmp_path, suffix):
    (tmp_path / "games.pgn").write_text(TWO)
    packed, path = PACKERS[suffix](TWO.encode()), tmp_path / f"games.pgn{suffix}"
    path.write_bytes(packed)
    assert read(path) == read(tmp_path / "games.pgn")
    path.write_bytes(packed[:-5])
    with pytest.raises(UserError, match="cut off or damaged"):
        read(path)


def test_windows_line_ends_and_latin_1_names_do_no_harm(tmp_path):
    (tmp_path / "clean.pgn").write_text(TWO)
    (tmp_path / "old.pgn").write_bytes(TWO.replace("One", "Réti").replace("\n", "\r\n").encode("latin-1"))
    assert read(tmp_path / "old.pgn") == read(tmp_path / "clean.pgn")


@pytest.mark.parametrize(
    ("content", "message"),
    [(TWO.encode("utf-16"), "Save it as UTF-8"), (b"a" * 2 * MAX_LINE, "a line may have at most")],
    ids=["UTF-16", "endless line"],
)
def test_text_that_cannot_be_read_is_refused_with_the_cause(tmp_path, content, message):
    (tmp_path / "games.pgn").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read(tmp_path / "games.pgn")


@needs_real_data
def test_real_lichess_games_have_the_published_counts():
    games = read(SHARED_DATA / "human/lichess-2300plus.pgn.zst")
    assert (len(games), sum(map(len, games))) == (3341, 270079)
