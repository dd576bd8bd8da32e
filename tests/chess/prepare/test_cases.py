"""Made-up files, each with one trait of real ones. NAME.clean.pgn, or else clean.pgn, is the same without it."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from cm6.chess.prepare.build import prepare_chess
from cm6.chess.prepare.generated import generate
from cm6.chess.prepare.recipe import LIMITS, Filters, Recipe
from cm6.chess.prepare.rows import prepare_rows
from cm6.errors import UserError

CASES = Path(__file__).with_name("cases")
PLAYER = "--player", "Grün-Weiß Süd"
ONE_GAME = '[White "Me"]\n\n1. e4 e5 2. Nf3 Nc6 3. Bc4 Bc5 4. c3 Nf6 5. d4 exd4 6. cxd4 1-0\n'


@pytest.fixture
def dry_run(cm6):
    def dry_run(source, *flags, status=0):
        return cm6("prepare", "chess", "--source0", source, "--dry-run", "--workers", 1, *flags, status=status)

    return dry_run


@pytest.fixture
def prepare(cm6, tmp_path):
    def prepare(source, *flags):
        out = tmp_path / f"{source.name}.out"
        flags = "--validation-share", 0, "--workers", 1, *flags
        report = cm6("prepare", "chess", "--source0", source, "--out", out, "--json", *flags)
        return report, [np.load(out / name).tolist() for name in ("x.npy", "y.npy")]

    return prepare


@pytest.mark.parametrize(
    ("name", "flags", "encoding", "expected"),
    [
        ("timecontrol-minutes", (), "utf-8", {}),
        ("timecontrol-minutes", ("--time-control", "classical"), "utf-8", {}),
        ("timecontrol-minutes", ("--time-control", "5400+30"), "utf-8", {}),
        ("clock-without-hours", ("--min-clock", 120), "utf-8", {"plies_filtered_out": 36}),
        ("result-0-0", (), "utf-8", {"plies": 282, "games_read": 7, "games_used": 7}),
        ("rating-provisional", (), "utf-8", {}),
        ("rating-provisional", ("--min-rating", 2000), "utf-8", {}),
        ("section-headings", (), "utf-8", {"unread": {"text_between_games": 2}}),
        ("en-passant-joined", (), "utf-8", {}),
        ("en-dash", (), "utf-8", {}),
        ("double-plus", (), "utf-8", {}),
        ("castling-lower-case", (), "utf-8", {}),
        ("windows-1252-name", PLAYER, "cp1252", {"plies_filtered_out": 138}),
        ("timecontrol-fraction", ("--time-control", "ultrabullet"), "utf-8", {}),
        ("utf-16", (), "utf-16", {}),
    ],
)
def test_a_file_with_a_trait_gives_the_rows_of_its_clean_twin(prepare, name, flags, encoding, expected):
    twin = CASES / f"{name}.clean.pgn"
    report, rows = prepare(CASES / f"{name}.pgn", *flags, "--encoding", encoding)
    expected = {"games_read": 6, "games_used": 6, "unread": {}} | expected
    assert {key: report[key] for key in expected} == expected
    assert rows == prepare(twin if twin.exists() else CASES / "clean.pgn", *flags)[1]


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("timecontrol-minutes", ("--time-control", "rapid"), "the time control is '90+30', which is classical"),
        ("windows-1252-name", PLAYER, "Name the file's encoding with --encoding"),
        ("utf-16", (), "give --encoding utf-16"),
        ("clean", ("--encoding", "utf-16"), "Check --encoding"),
        ("clean", ("--encoding", "hex"), "--encoding takes a name such as"),
    ],
)
def test_a_refusal_names_its_cause(dry_run, name, flags, message):
    assert message in dry_run(CASES / f"{name}.pgn", *flags, status=2)


def test_an_archive_in_a_folder_is_named_and_a_book_that_is_read_is_not(dry_run, tmp_path):
    folder = shutil.copytree(CASES / "folder-with-archive", tmp_path / "games")
    (folder / "book.tsv").write_text("pgn\n1. e4 e5 2. Nf3 Nf6 3. Be2 Be7 4. 0-0 0-0\n", "utf-16")
    (folder / "a.pgn").write_text((folder / "a.pgn").read_text(), "utf-16")
    report = dry_run(folder, "--book", folder / "book.tsv", "--encoding", "utf-16", "--json")
    assert (report["games_used"], report["book_positions"], report["files_passed_over"]) == (4, 8, ["b.pgn.tar"])
    assert "Passed over in folders and archives: b.pgn.tar." in dry_run(CASES / "folder-with-archive")


def test_what_a_folder_of_books_holds_besides_is_reported(dry_run, tmp_path):
    (tmp_path / "more.zip").touch()
    (tmp_path / "mine.pgn").write_text("My openings\n\n1. e4 e5 *\n\nWith Black\n\n1. d4 d5 *\n")
    report = dry_run(CASES / "clean.pgn", "--book", tmp_path, "--json")
    assert (report["book_positions"], report["files_passed_over"]) == (3, ["more.zip"])
    assert report["first_unread"] == {"text_between_games": "mine.pgn, line 1: 'My openings'"}
    (tmp_path / "mine.pgn").write_text("1. e4 e5 ½-½", "cp1252")
    assert "--encoding" in dry_run(CASES / "clean.pgn", "--book", tmp_path, status=2)


def test_eval_and_trace_take_an_encoding_and_report_what_they_pass_over(cm6, reference, tmp_path):
    shutil.copy(CASES / "utf-16.pgn", tmp_path)
    (tmp_path / "more.7z").touch()
    flags = reference.path, "--games", tmp_path, "--encoding", "utf-16"
    for report in (cm6("eval", *flags, "--json")["games"], cm6("trace", *flags, "--json")):
        assert (report["games_read"], report["skipped"], report["files_passed_over"]) == (6, {}, ["more.7z"])
    assert "more.7z" in cm6("trace", *flags)


@pytest.mark.parametrize(
    ("flags", "states"),
    [((), 10), (("--validation-share", 0.999), 10), (("--max-states", 2), 2), (("--player", "me"), 6)],
)
def test_one_game_prepares(prepare, tmp_path, flags, states):
    (tmp_path / "one.pgn").write_text(ONE_GAME)
    report, (x, _) = prepare(tmp_path / "one.pgn", *flags)
    assert (len(x), report["dealt_by_move"], report["validation_games"]) == (states, True, 0)
    assert (report["validation_share"], report["too_few_to_hold_out"]) == (0, "--validation-share" in flags)


def test_one_game_in_each_source_is_not_held_out(dry_run, tmp_path):
    (tmp_path / "0.pgn").write_text(ONE_GAME)
    (tmp_path / "1.pgn").write_text("1. d4 d5 2. c4 *")
    report = dry_run(tmp_path / "0.pgn", "--source1", tmp_path / "1.pgn", "--validation-share", 0.999, "--json")
    assert report["sources"] == [{"plies": 11, "kept": 3, "cut": 8}, {"plies": 3, "kept": 3, "cut": 0}]


@pytest.mark.parametrize("name", sorted(LIMITS.keys() - {"games", "seed"}))
def test_a_flag_past_its_limit_is_refused(dry_run, name):
    flag = f"--{name.replace('_', '-')}"
    error = dry_run(CASES / "clean.pgn", flag, LIMITS[name] + 1, status=2)
    assert f"{flag} must be a whole number from 0 to {LIMITS[name]:,}" in error


def test_flags_at_their_limits_cost_nothing():
    most = {name: float(LIMITS[name]) for name in ("max_states", "max_slots", "max_theory_slots", "validation_states")}
    filters = Filters(max_rating=LIMITS["max_rating"], min_clock=LIMITS["min_clock"])
    recipe = Recipe([CASES / "clean.pgn"], filters=(filters, filters), seed=LIMITS["seed"], **most)
    assert prepare_chess(recipe, None, workers=1)["games_used"] == 6


@pytest.mark.parametrize("value", [10**30, -1, 1.5, float("nan"), "3"])
def test_the_functions_refuse_absurd_numbers_too(tmp_path, value):
    out = tmp_path / "out"
    for flag, call in (
        ("--games", lambda: generate(out, value, 0)),
        ("--seed", lambda: generate(out, 1, value)),
        ("--seed", lambda: prepare_rows({}, out, seed=value)),
        ("--max-slots", lambda: prepare_rows({}, out, max_slots=value)),
        ("--max-theory-slots", lambda: prepare_rows({}, out, max_theory_slots=value)),
        ("--workers", lambda: prepare_chess(Recipe([CASES]), out, value)),
        ("--random-endgames", lambda: Recipe([CASES], random_endgames=value)),
        ("--skip-plies", lambda: Filters(skip_plies=value)),
    ):
        with pytest.raises(UserError, match=f"{flag} must be a whole number"):
            call()
    assert not list(tmp_path.iterdir())
