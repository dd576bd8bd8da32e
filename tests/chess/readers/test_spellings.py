import random

import pytest

from cm6.chess.readers.batches import find_games, game_batches
from cm6.errors import UserError
from cm6.reading import Inputs, name_files
from tests.chess.readers.play import by_both_readers, random_games, replay_pgn, rows_of_pgn
from tests.chess.readers.test_games import GAME
from tests.chess.readers.test_streams import zipped

DASHES = "-\u2010\u2011\u2012\u2013\u2014\u2212"
RESULTS = "1-0", "0-1", "1/2-1/2", "½-½", "1:0", "½:½", "0.5-0.5", "1 - 0", "1/2", "+/-", "-/+", "-:+", "-/-", "0-0"
HEADINGS = "", "Spring Open\n-----------\n", "=====\n", "*** Round 2 ***\n", "1. Runde\n", "2024\nSicilian, 6. Bg5\n"
RATINGS = "1500?", "(1500)", "1500P", "1500/12", "1,500", "1.500", " 1500 (FIDE)", "1500.0", "~1500"
CONTROLS = "600+5", "10+5", "600.5+0.5", "10 min + 5 sec", "10'+5''", "G/10;d5", "10|5", "40/600:300", "*600", "10:00"


def spelled(board, move, rng):
    san = board.san(move)
    text = san.rstrip("+#")
    if board.is_castling(move):
        text = text.replace("O", rng.choice("O0o"))
    else:
        text = rng.choice([text, board.lan(move).rstrip("+#")]).replace("x", rng.choice("x:X\u00d7"))
        if move.promotion:
            text = text[:-2] + rng.choice(["={}", "{}", "/{}", "({})", "=({})"]).format(text[-1])
        if "(" not in text:
            text = text.translate(str.maketrans("KQRBN", rng.choice(["KQRBN", "♔♕♖♗♘", "♚♛♜♝♞"])))
    if board.is_en_passant(move):
        text += rng.choice(["e.p.", "ep", " e.p.", " ep", " e. p.", "(ep)", " (e.p.)"])
    if san[-1] in "+#":
        text += rng.choice(["", "+", "++", "#", "†", "‡", " +", " mate", "ch"] if text[-1] != ")" else "+#")
    return (text + rng.choice(["", "", "", "!", "⁉", ",", " ±", " +/-"])).replace("-", rng.choice(DASHES))


def written(board, rng=None):
    """In the standard's own spelling if there is no `rng`."""

    def pick(*options):
        return rng.choice(options) if rng else options[0]

    position, result = board.root(), pick(*RESULTS).replace("-", pick(*DASHES))
    tags = {"FEN": position.fen(), "Result": result, "WhiteElo": pick("1500", *RATINGS), "TimeControl": pick(*CONTROLS)}
    text = pick(*HEADINGS) + "".join(f'[{name} "{value}"]\n' for name, value in tags.items()) + "\n"
    for ply, move in enumerate(board.move_stack):
        text += (
            str(position.fullmove_number) + ("." if position.turn else pick("...", "…", ". …")) + pick(" ", "\xa0", "")
        )
        text += spelled(position, move, rng) if rng else position.san(move)
        clock = pick("0:{:02}:{:02}", "{}:{:02}", "{:02}:{:02}.4", "0:{}:{},4").format(*divmod(595 - 4 * ply, 60))
        text += f" {{[%clk {clock}]}}" + pick(" ", "\n", "\xa0", "\u2009", "\u200b ")
        position.push(move)
    return f"{text}{result}\n\n"


def replay_file(path):
    (batch,) = game_batches([path])
    return by_both_readers(batch)


@pytest.mark.parametrize("seed", range(6))
def test_a_game_in_any_spelling_gives_the_same_rows_with_both_readers(seed):
    rng = random.Random(seed)
    boards = [board.copy() for board in random_games(10)]
    for board in boards:
        for _ in range(len(board.move_stack) - rng.randrange(1, 50)):
            board.pop()
    pgn = "".join(written(board, rng) for board in boards * 2)
    assert rows_of_pgn(pgn).x.tolist() == rows_of_pgn("".join(map(written, boards))).x.tolist() * 2
    assert not replay_pgn(pgn).tally.unread


@pytest.mark.parametrize("word", ["Sf3", "nf3", "Pf3", "f3x4", "O-O-O-O", "Nf3Nc6", "\u2013"])
def test_a_word_that_might_be_another_move_is_not_guessed_at(word):
    assert replay_pgn(f"1. e4 e5 2. {word} *").tally.skipped == {"unreadable_move": 1}


@pytest.mark.parametrize(
    ("result", "ending", "plies"),
    [
        ("0-0", "0-0", [6]),
        ("0-0", "0\u20130 {double forfeit}", [6]),
        ("0-0", "0-0 0-0", [7]),
        ("0-0", "0-0\n\nClub Cup\n--------", [6]),
        ("1-0", "0-0", [7]),
        ("*", "4. 0-0", [7]),
        ("*", "0-0 *", [7]),
        ("*", "0-0\n\n$1 {a new paragraph} Nf6 *", [8]),
        ("*", "0-0", []),
    ],
)
def test_a_last_0_0_is_castling_or_the_result_as_the_game_shows(result, ending, plies):
    replayed = replay_pgn(f'[Result "{result}"]\n\n1. e4 e5 2. Nf3 Nc6 3. Bc4 Bc5 {ending}\n\n{GAME}')
    assert replayed.lines.lengths.tolist() == [*plies, 7]
    assert replayed.tally.skipped == ({} if plies else {"unclear_result": 1})


@pytest.mark.parametrize(
    ("pgn", "plies", "example"),
    [
        ("Game 1\n1. e4 e5 1:0\nGame 2\n---\n1. d4 ½\u2013½\n", [2, 1], "line 1: 'Game 1'"),
        ("1. e4 e5 1-0 Black resigns\n1. d4 *", [2, 1], "line 1: 'Black resigns'"),
        ("1. e4 e5 1-0\n\n-----\n1. d4 *\nThe end", [2, 1], "line 3: '-----'"),
        ('[Event "?"]\n1. e4 (1. d4 1-0\n) e5 1-0\n', [2], None),
    ],
)
def test_text_between_games_costs_no_game_and_is_counted(tmp_path, pgn, plies, example):
    (tmp_path / "a.pgn").write_text(pgn)
    replayed = replay_file(tmp_path / "a.pgn")
    assert (replayed.lines.lengths.tolist(), replayed.tally.skipped) == (plies, {})
    assert replayed.tally.first_unread == ({"text_between_games": f"a.pgn, {example}"} if example else {})


@pytest.mark.parametrize(
    ("tag", "clock", "seconds", "reason"),
    [
        ('TimeControl "90+30"', "1:30:30", [5400, 5430], None),
        ('TimeControl "90+30"', "0:01:58", [90, 118], None),
        ('TimeControl "40/120:60"', "1:59:00", [7200, 7140], None),
        ('TimeControl "1:30:00+30"', "89:50", [5400, 5390], None),
        ('TimeControl "180+0"', "0:03:30", [180, 210], None),
        ('TimeControl "?"', "9:35", [-1, 575], None),
        ('TimeControl "60+0"', None, [-1, -1], None),
        ('TimeControl "90+30"', None, [-1, -1], "time_control_unit"),
        ('TimeControl "1.5+30"', "1:30:00", [-1, 5400], "time_control"),
        ('TimeControl "Rapid"', "0:09:00", [-1, 540], "time_control"),
        ('TimeControl "5400+30"', "1:29", [-1, -1], "clock"),
        ('TimeControl "?"', "1:29", [-1, -1], "clock"),
        ('TimeControl "600"', "595", [-1, -1], "clock"),
        ('TimeControl "600"', "-0:00:01", [-1, -1], "clock"),
        ('WhiteElo "unrated"', None, [-1, -1], None),
        ('WhiteElo "1800-2000"', None, [-1, -1], "rating"),
        ('WhiteRating "1800"', None, [-1, -1], "rating"),
        ('White "R\ufffdti"', None, [-1, -1], "encoding"),
    ],
)
def test_a_tag_or_clock_is_read_rightly_or_counted_with_an_example(tag, clock, seconds, reason):
    comment = f"{{[%clk {clock}]}}" if clock else ""
    replayed = replay_pgn(f"[{tag}]\n\n1. e4 {comment} e5 {comment} 2. Nf3 *")
    assert replayed.lines.clocks[::2].tolist() == seconds
    assert replayed.tally.unread == ({reason: 1} if reason else {})
    assert not reason or replayed.tally.first_unread[reason].startswith("games.pgn, line 1: ")


def test_all_that_is_below_a_folder_is_read_once_or_named(tmp_path):
    top = tmp_path / "top"
    for name in ("top/z/a.pgn", "top/b.pgn.7z", "top/.old.pgn", "top/.DS_Store", "top/._a.pgn", "far/c.pgn", "d.pgn"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    links = {"top/link": "far", "top/again": "top/z", "far/loop": "top", "top/up": ".", "top/lost.pgn": "none"}
    for link, target in (links | {"top/self": "top/self"}).items():
        (tmp_path / link).symlink_to(tmp_path / target)
    inputs = Inputs()
    assert list(inputs.find([top], [".pgn"])) == [top / "link/c.pgn", top / "z/a.pgn"]
    assert sorted(inputs.passed_over) == [".old.pgn", "b.pgn.7z", "lost.pgn", "self", "up"]


def test_a_folder_of_nothing_readable_says_what_it_holds(tmp_path):
    (tmp_path / "games.rar").touch()
    with pytest.raises(UserError, match=r"only games\.rar"):
        find_games([tmp_path])


def test_the_other_members_of_an_archive_are_named(tmp_path):
    (tmp_path / "a.zip").write_bytes(zipped({"a.pgn": GAME, "b.pgn.gz": "", "__MACOSX/._a.pgn": ""}))
    assert replay_file(tmp_path / "a.zip").tally.passed_over == ["a.zip/b.pgn.gz"]


def test_many_files_of_one_kind_hide_no_other():
    assert name_files([*(f"{number}.png" for number in range(100)), "z.tar"]).endswith("z.tar and 95 more")
