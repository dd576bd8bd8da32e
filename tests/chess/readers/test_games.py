import random

import chess
import numpy as np
import pytest

from cm6.chess.readers.batches import game_batches
from cm6.chess.readers.games import read_start
from cm6.chess.readers.replayer import replay_together
from cm6.chess.readers.splitter import MAX_GAME, plain_games, split_games
from cm6.errors import UserError
from tests.chess.readers import fuzz
from tests.chess.readers.decorations import decorated, plainly
from tests.chess.readers.play import by_both_readers, random_games, replay_pgn, rows_of, rows_of_pgn, texts_of
from tests.harness import SHARED_DATA, needs_real_data

GAME = '[Event "One"]\n[WhiteElo "1500"]\n\n1. e4 e5 2. Nf3 Nc6 3. Bc4 Bc5 4. O-O 1-0\n\n'
TWO = GAME + GAME.replace("e4 e5", "e3 e6")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n\n", "\n"),
        ("1-0\n\n", "1-0"),
        ("1-0\n\n", "\n"),
        ("1-0\n\n", "1-0\n\x1a"),
        ("[Event", "\ufeff[Event"),
        ("[Event", "{ From a book }\n; page 3\n[Event"),
        ('"One"]\n', '"One"]\n\n'),
        ('"]\n', '"] '),
        ('"One"', '"The "best" [one]"'),
        ('"One"]', '"One'),
        ("WhiteElo", "whiteelo"),
        ("Nc6", 'Nc6 {a comment\n[Event "inside"]\n\n1. d4 *\n} $1 (2... d6 (2... f5!?) 3. d4) ; 1. a3 {\n'),
        ("Nc6", 'Nc6 {as in { this game:\n\n[Event "inside"]\n[Site "?"]\n\n1. d4 *\n}'),
        ("\n\n1.", "\n\n% 1. h4\n1."),
        ("3. Bc4", "\n% 3. h4 {\n3. Bc4"),
        ("1-0\n\n", "1/2{agreed}\n\n"),
        ("Nc6", "Nc6 {[%eval #0] [%eval 0.5]}"),
        ("O-O", "0-0"),
        ("O-O", "e1h1"),
        ("O-O", "e1g1"),
        ("O-O 1-0", "O-O*"),
        ("Nc6", "2....Nc6"),
        ("Nf3 Nc6 3. Bc4", "g1f3 b8c6 3. Bf1-c4"),
        ("Nf3 Nc6", "♘f3 ♞c6"),
        ('[Event "One"]', '[Variant "Standard"]'),
        ('[Event "One"]', '[Variant "normal"]'),
        ('[Event "One"]', f'[Variant "From Position"]\n[FEN "{chess.STARTING_FEN}"]'),
        *(('[Event "One"]', f'[BlackElo "{unknown}"]') for unknown in ("?", "-", "", "0")),
    ],
)
def test_other_ways_to_write_two_games_give_the_same_rows(old, new):
    assert old in TWO
    assert rows_of_pgn(TWO.replace(old, new)).x.tolist() == rows_of_pgn(TWO).x.tolist()


@pytest.mark.parametrize("gap", ["\n\n", "\n", " ", " {White wins}\n"])
def test_games_without_tags_end_at_their_results(gap):
    pgn = gap.join(["1. e4 e5 1-0", "1. d4 0-1", "1. c4 c5 2. a3 1/2-1/2", "1. a4 *", "1. h4"])
    assert replay_pgn(pgn).lines.lengths.tolist() == [2, 1, 3, 1, 1]


@pytest.mark.parametrize("promotion", ["e8=Q+", "e8Q", "e8q", "e7e8q", "e7-e8=Q"])
def test_ways_to_write_a_promotion(promotion):
    assert rows_of_pgn(f'[FEN "k7/4P3/8/8/8/8/8/K7 w - - 0 1"]\n\n1. {promotion}').y.tolist() == [[52, 60, 68]]


def test_the_mover_is_taken_from_the_board_of_a_fen():
    fen = "rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/R1BQKBNR b KQkq - 0 1"  # odds of a knight
    rows = rows_of_pgn(f'[FEN "{fen}"]\n[WhiteElo "2000"]\n[BlackElo "1000"]\n\n1. e5 e4')
    assert rows.y.tolist() == [[52, 36, 64], [12, 28, 64]]
    assert (rows.x[:, [64, 69]] - [83, 214]).tolist() == [[1, 20], [0, 40]]


@pytest.mark.parametrize("seed", range(5))
def test_games_written_with_random_decorations_give_the_same_rows(seed):
    rng, boards = random.Random(seed), random_games()[seed::5] + random_games()[:5]
    rows = rows_of_pgn("".join(decorated(board, rng) for board in boards))
    assert rows.x.tolist() == rows_of_pgn("".join(map(plainly, boards))).x.tolist()
    assert rows.y.tolist() == np.concatenate([rows_of(b.root(), b.move_stack).y for b in boards]).tolist()


def test_the_compiled_reader_takes_every_plain_game_itself():
    pgn = "".join(map(plainly, random_games())) + "1. e2e4 {[%clk 0:01:00]} (1. d4 $1) 1... e7e5?! ; hm\n 2. g1f3 *"
    texts = texts_of(pgn)
    taken, _ = replay_together([read_start(text) for text in texts], [text.movetext for text in texts])
    assert len(taken) == len(texts) == len(replay_pgn(pgn).lines)


def test_the_splitters_shortcut_takes_games_as_servers_write_them():
    pgn = (GAME + GAME.replace("Nc6", "Nc6?! { [%clk 0:00:59] }\n(2... d6)").replace(" 1-0", "\n1/2-1/2")) * 3
    assert len(plain_games(np.frombuffer(pgn.encode(), np.uint8), 0, MAX_GAME)) == 5  # The last has none after it.


def test_a_game_too_long_for_the_compiled_reader_is_read_all_the_same():
    assert replay_pgn(GAME + "1. " + "Nf3 Nf6 Ng1 Ng8 " * 300 + "*\n" + GAME).lines.lengths.tolist() == [7, 1200, 7]


@pytest.mark.parametrize(
    ("pgn", "reason"),
    [
        *((f'[Variant "{name}"]\n1. e4', "variant") for name in ("Chess960", "fischerandom", "Atomic", "Antichess")),
        ('[Event "?"]\n[Variant Crazyhouse]\n1. e4', "variant"),
        ('[FEN "bqnbrkrn/pppppppp/8/8/8/8/PPPPPPPP/BQNBRKRN w KQkq - 0 1"]\n1. e4', "variant"),
        ('[FEN "8/8/8/8/8/8/8/K7 w - - 0 1"]\n1. Kb1', "invalid_position"),
        ('[FEN "nonsense"]\n1. e4', "invalid_position"),
        ("1. e4 e5 2. Ke3", "illegal_move"),
        ("1. e4 e5 2. Ke2=Q Nc6 3. Ke3=R Nf6 4. Kd3", "illegal_move"),
        ("1. e4 e5 2. Nf3 a6 3. Be2 a5 4. e1g1q", "illegal_move"),
        ("1. Nf3 a6 2. d4 a5 3. Nd2", "illegal_move"),
        ("1. e4 e5 2. Qh5 f6", "illegal_move"),
        ("1. e4 b6 2. Nf3 Ba6 3. g3 h6 4. Bg2 h5 5. O-O", "illegal_move"),
        ("1. e4 d5 2. e5 f5 3. exd6", "illegal_move"),
        ('[FEN "k7/4P3/8/8/8/8/8/K7 w - - 0 1"]\n1. e8', "illegal_move"),
        ("1. e4 e5 2. Sf3 Sc6", "unreadable_move"),
        ("1. e4 1-0 e5", "unreadable_move"),
        ("1. e4 (1. d4 e5", "unbalanced_variation"),
        ("1. e4 ) e5 (", "unbalanced_variation"),
        ("1. e4 {never closed", "unclosed_comment"),
        ("1. e4 {never closed e5 2. Nf3 {a move} Nc6 *", "unclosed_comment"),
        ('[Event "Forfeit"]\n\n1-0', "no_moves"),
        ('[Event "Forfeit"]', "no_moves"),
    ],
)
def test_an_unusable_game_has_a_reason_and_the_next_game_survives(pgn, reason):
    replayed = replay_pgn(f"{pgn}\n\n{GAME}")
    assert (replayed.tally.skipped, replayed.lines.lengths.tolist()) == ({reason: 1}, [7])


@pytest.mark.parametrize("tags", ['[Event "?"]\n[Site "?"]\n\n', '[Event "?"]\n', ""])
def test_an_unclosed_comment_is_reported_with_its_line_and_swallows_no_game(tags):
    games = ["1. a3 *", "1. e4\ne5 {oops 2. Nf3 *", "1. d4 *", "1. c4 {fine} Nf6 *"]
    replayed = replay_pgn("".join(f"{tags}{moves}\n\n" for moves in games))
    assert replayed.lines.targets[1].tolist() == [chess.A3, chess.D4, chess.C4, chess.F6]
    start, brace = 3 + tags.count("\n"), 4 + 2 * tags.count("\n")
    assert replayed.tally.first_skipped == {
        "unclosed_comment": f"games.pgn, line {start}: the {{ in line {brace} is never closed"
    }


@pytest.mark.parametrize("null", ["--", "Z0", "0000"])
def test_a_game_is_cut_at_a_null_move_in_its_main_line(null):
    replayed = replay_pgn(f"1. e4 e5 2. {null} d5 *\n\n1. e4 ({null} d5) e5 2. d4 *")
    assert (replayed.lines.lengths.tolist(), replayed.cut_at_null_move.tolist()) == ([2, 3], [True, False])


@pytest.mark.parametrize("seed", range(15))
def test_damaged_text_crashes_nothing_and_the_readers_agree_on_it(seed):
    tally = fuzz.check(seed)
    assert 0 < tally.used < tally.games["read"]


@pytest.mark.parametrize("seed", range(5))
def test_play_that_goes_on_after_illegal_moves_crashes_nothing(seed):
    rng = random.Random(seed)
    squares = [*rng.sample(chess.SQUARE_NAMES, 4), "a1", "e1", "g1", "h1", "c8", "e8", "h8"]

    def move():
        who = rng.choice([*"NBRQKK", "", *rng.choices(squares, k=7)])
        return rng.choice(["O-O", "O-O-O", *8 * [who + rng.choice(squares) + rng.choice(["", "", *"NBRQ"])]])

    games = ('[Event "?"]\n' + " ".join(move() for _ in range(40)) + " *\n\n" for _ in range(300))
    assert replay_pgn("".join(games) + GAME).lines.lengths.tolist() == [7]


@pytest.mark.parametrize("piece", ["{", "[", '[a "', '"]', "(", "-0", "*", "{\n1-0 1.", "1", "+", "; \n", "{}", "e4{"])
def test_a_long_run_of_one_thing_does_not_hang(piece):
    """Work that grew with the square of the length would take hours here."""
    run = piece * (200_000 // len(piece))
    for pgn in (f'[Event "?"]\n{run}x\n\n{GAME}', f"1. e4 {run}x *\n\n{GAME}"):
        texts = texts_of(pgn)
        assert texts[-1].movetext.split() == GAME.split()[4:]
        assert len(replay_together([read_start(text) for text in texts[:2]], [t.movetext for t in texts[:2]])[0]) <= 2


def test_a_game_past_the_limit_is_refused_before_the_rest_is_read():
    def blocks():
        yield GAME + '[Event "Long"]\n\n'
        yield from ["Nf3 Nf6 Ng1 Ng8\n" * (MAX_GAME // 16)] * 3
        raise AssertionError("It read on.")

    with pytest.raises(UserError, match=r"games\.pgn, line 6: a game may have at most 4,194,304 characters"):
        list(split_games(blocks(), "games.pgn"))


def test_games_and_their_lines_are_the_same_across_the_splitters_refills():
    game = GAME.replace("Nc6", "Nc6 {" + "long\n" * 99_999 + "}")
    texts = list(split_games([game] * 40, "games.pgn"))
    assert [text.line for text in texts] == [1 + number * game.count("\n") for number in range(40)]
    assert {text.header + text.movetext for text in texts} == {game}


@needs_real_data
def test_real_lichess_games_have_the_published_counts():
    lengths = [batch.replay().lines.lengths for batch in game_batches([SHARED_DATA / "human/lichess-2300plus.pgn.zst"])]
    assert (sum(map(len, lengths)), sum(map(sum, lengths))) == (3341, 270079)


@needs_real_data
def test_other_parsers_hard_cases_are_read_alike_by_both_readers():
    (batch,) = game_batches(sorted((SHARED_DATA / "pgn-oddities").iterdir()))
    replayed = by_both_readers(batch)
    assert replayed.tally.skipped == {"variant": 5, "no_moves": 3, "unreadable_move": 1}
    assert (replayed.tally.games["read"], replayed.lines.lengths.sum()) == (74, 5025)
