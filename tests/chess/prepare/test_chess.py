import shutil

import chess
import numpy as np
import pytest

from cm6 import parallel
from cm6.chess import context
from cm6.chess.prepare.states import Handles, Sample, keys_of
from cm6.chess.readers.encoder import decode_position
from cm6.chess.readers.lines import target_of
from cm6.data.gate import open_verified
from tests.chess.readers.decorations import plainly
from tests.chess.readers.play import random_games, read_games, replay_pgn, rows_of_pgn
from tests.harness import SHARED_DATA, contents, needs_real_data


@pytest.fixture
def prepare(cm6, games, tmp_path):
    def prepare(*flags, source=games / "games.pgn", out="out"):
        report = cm6("prepare", "chess", "--source0", source, "--out", tmp_path / out, "--json", *flags)
        return open_verified(tmp_path / out), report

    return prepare


def first_moves(games, plies):
    return [
        chess.Board().variation_san(list(game.mainline_moves())[:plies]) for game in read_games(games / "games.pgn")
    ]


def ties_of(curriculum, state):
    return set(map(tuple, curriculum.ties_of(state).tolist()))


def test_every_state_from_a_game_is_what_its_origin_says(prepare, games):
    curriculum, report = prepare("--max-states", "400")
    played = read_games(games / "games.pgn")
    assert (report["games_read"], report["plies"]) == (30, sum(game.end().ply() for game in played))
    assert curriculum.manifest.origin_files[0] == "games.pgn"
    for state, (_, game, ply) in enumerate(curriculum.origin.tolist()):
        node = list(played[game - 1].mainline())[ply]
        board = node.parent.board()
        assert decode_position(curriculum.x[state]).epd() == board.epd()
        mates = [move for move in board.legal_moves if board.gives_checkmate(move)]
        assert ties_of(curriculum, state) == set(map(target_of, mates if curriculum.kind[state] else [node.move]))
    assert (curriculum.kind == 2).any()


def test_no_stage_starts_more_workers_than_it_is_allowed(prepare, monkeypatch):
    counts, pool = [], parallel.ProcessPoolExecutor
    monkeypatch.setattr(parallel, "ProcessPoolExecutor", lambda n, **options: counts.append(n) or pool(n, **options))
    prepare("--workers", "3")
    assert counts == [3, 3]
    prepare("--workers", "1", out="alone")
    assert counts == [3, 3]


def test_the_bytes_depend_on_the_seed_but_not_on_reader_workers_or_paths(prepare, games, tmp_path):
    copy = shutil.copytree(games, tmp_path / "elsewhere")
    first, _ = prepare("--book", games / "book.tsv", "--workers", "1", out="first")
    flags = "--book", copy / "book.tsv", "--workers", "3", "--reader", "python-chess"
    second, _ = prepare(*flags, source=copy / "games.pgn", out="second")
    third, _ = prepare("--book", games / "book.tsv", "--seed", "1", out="third")
    assert contents(first.folder) == contents(second.folder)
    assert first.manifest.schedule_sha256 != third.manifest.schedule_sha256


@pytest.mark.parametrize("limit", [2, 19, 20, 101, 1000])
def test_max_states_bounds_all_states_and_theory_keeps_a_tenth(prepare, games, limit):
    curriculum, report = prepare("--book", games / "book.tsv", "--max-states", limit)
    theory = np.count_nonzero(curriculum.kind)
    assert limit - 1 <= len(curriculum.x) == report["states"] <= limit
    assert limit // 10 - 1 <= theory <= len(curriculum.x) / 10


def test_the_larger_source_is_cut_evenly_over_its_whole_input(prepare, games, tmp_path):
    (tmp_path / "small.pgn").write_text("".join(map(plainly, random_games()[:15:5])))
    curriculum, report = prepare("--source1", tmp_path / "small.pgn", "--validation-share", "0")
    large, small = report["sources"]
    assert large["kept"] == small["kept"] == large["plies"] - large["cut"] < large["plies"] / 4
    kept = curriculum.origin[(curriculum.kind == 0) & (curriculum.source == 0)]
    assert set(kept["file"]) == {0}
    assert 0.35 < (kept["game"] > 15).mean() < 0.65


def test_validation_games_give_no_training_state_even_when_they_come_twice(prepare, games, tmp_path):
    pgn = "".join(f'[WhiteElo "1400"]\n\n{moves} *\n\n' for moves in first_moves(games, 30))
    (tmp_path / "twice.pgn").write_text(pgn + pgn.replace("1400", "2000"))
    curriculum, report = prepare("--validation-share", "0.3", source=tmp_path / "twice.pgn")
    trained = {(game - 1) % 30 for game in curriculum.origin["game"].tolist()}
    assert 0 < report["validation_games"] == 2 * (30 - len(trained))
    rows, game_of = rows_of_pgn(pgn), replay_pgn(pgn).lines.line
    held_out = {x[:67].tobytes() for x, game in zip(rows.x, game_of, strict=True) if game not in trained}
    assert {x[:67].tobytes() for x in curriculum.val_x} <= held_out
    boards = {x[:67].tobytes() for x in curriculum.x}
    assert curriculum.val_unseen.tolist() == [x[:67].tobytes() not in boards for x in curriculum.val_x]


def test_the_same_game_in_two_files_counts_once(prepare, games, tmp_path):
    once, report = prepare(out="once")
    copies = [str(game).replace("1400", "?") for game in read_games(games / "games.pgn") if game.end().ply() >= 40]
    (tmp_path / "others.pgn").write_text("\n\n".join(copies).replace("grabber", "Grabber, G."))
    shutil.copy(games / "games.pgn", tmp_path / "same.pgn")
    twice, again = prepare("--source0", tmp_path / "others.pgn", tmp_path / "same.pgn", out="twice")
    assert again["skipped"] == {"duplicate": len(copies) + 30}
    assert all(again[key] == report[key] for key in ("games_used", "plies", "sources", "validation_games"))
    assert (twice.x.tolist(), twice.origin.tolist()) == (once.x.tolist(), once.origin.tolist())


def test_a_short_game_that_other_people_have_played_too_is_no_duplicate(prepare, games, tmp_path):
    pgn = "".join(f'[White "{name}"]\n\n1. e4 e5 2. Qh5 Nc6 3. Bc4 Nf6 4. Qxf7# 1-0\n\n' for name in "ABA")
    (tmp_path / "short.pgn").write_text(pgn)
    _, report = prepare("--source0", tmp_path / "short.pgn")
    assert (report["games_used"], report["skipped"]) == (32, {"duplicate": 1})
    assert report["first_skipped"]["duplicate"].startswith("short.pgn, line 9")


def test_the_bytes_do_not_depend_on_how_the_games_are_batched(prepare, monkeypatch):
    whole, _ = prepare("--max-states", "300", "--validation-states", "20", out="whole")
    monkeypatch.setattr("cm6.chess.readers.batches._BATCH_CHARACTERS", 1500)
    monkeypatch.setattr("cm6.chess.prepare.scan._PART", 50)
    pieces, _ = prepare("--max-states", "300", "--validation-states", "20", out="pieces")
    assert contents(whole.folder) == contents(pieces.folder)


def test_book_rows_have_players_and_a_history_like_any_other(prepare, games):
    curriculum, _ = prepare("--book", games / "book.tsv")
    book = curriculum.kind == 1
    players = [
        set(map(tuple, curriculum.x[rows, context.MOVER_RATING.slot : context.SOURCE.slot + 1]))
        for rows in (book, curriculum.kind == 0)
    ]
    assert players[0] == players[1]
    known_moves = (curriculum.x[book, 96:120:3] != context.UNKNOWN).sum(axis=1)
    assert known_moves.tolist() == curriculum.origin["ply"][book].tolist()


def test_theory_wins_over_a_played_move_in_the_same_context(prepare, tmp_path):
    (tmp_path / "one.pgn").write_text("1. f3 e5 2. g4 a6 *\n")
    (tmp_path / "two.pgn").write_text('[White "Someone else"]\n\n1. f3 e5 2. g4 a6 *\n')
    flags = "--source1", tmp_path / "two.pgn", "--theory-share", "0.5", "--validation-share", "0"
    curriculum, _ = prepare(*flags, source=tmp_path / "one.pgn")
    (theory,) = np.flatnonzero(curriculum.kind)
    assert ties_of(curriculum, theory) == {(chess.D8, chess.H4, 64)}
    assert (curriculum.x[:, :120] == curriculum.x[theory, :120]).all(axis=1).sum() == 1


def test_skipped_games_are_counted_by_reason_and_a_dry_run_reports_the_same(prepare, cm6, games, tmp_path):
    bad = '[Variant "Atomic"]\n\n1. e4 *\n\n' * 2 + '[Event "?"]\n\n1. e5 *\n\n'
    (tmp_path / "mixed.pgn").write_text(bad + (games / "games.pgn").read_text())
    _, report = prepare(source=tmp_path / "mixed.pgn")
    assert (report["games_read"], report["games_used"]) == (33, 30)
    assert report["skipped"] == {"variant": 2, "illegal_move": 1}
    dry = cm6("prepare", "chess", "--source0", tmp_path / "mixed.pgn", "--dry-run", "--json")
    assert (dry.pop("estimate")["sampled_share"], dry) == (1, report)
    assert "mixed.pgn, line 9" in cm6("prepare", "chess", "--source0", tmp_path / "mixed.pgn", "--dry-run")


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("<!DOCTYPE html>\n<html>Not found</html>", [], "games.pgn is not PGN"),
        ("", [], "games.pgn is not PGN"),
        ('[Variant "Atomic"]\n\n1. e4 *', [], "variant: 1, first games.pgn, line 1"),
        ("1. e4 *", ["--max-states", "2e7"], "over the limit of 16,260,162 positions"),
        ("1. e4 *", ["--book", "missing.tsv"], "missing.tsv does not exist"),
    ],
)
def test_bad_input_is_refused_and_leaves_no_folder(cm6, tmp_path, content, flags, message):
    (tmp_path / "games.pgn").write_text(content)
    error = cm6("prepare", "chess", "--source0", tmp_path / "games.pgn", "--out", tmp_path / "out", *flags, status=2)
    assert message in error
    assert [path.name for path in tmp_path.iterdir()] == ["games.pgn"]


def test_a_curriculum_is_never_overwritten(cm6, games, own_data, data):
    assert "already exists" in cm6("prepare", "chess", "--source0", games, "--out", own_data, status=2)
    assert contents(own_data) == contents(data)


@pytest.mark.parametrize("seed", range(10))
def test_a_sample_depends_on_neither_order_nor_batching(seed):
    rng = np.random.default_rng(seed)
    states = Handles(keys_of(rng.integers(0, 200, 500), seed), np.arange(500, dtype=np.uint64), np.arange(500))

    def sample(batches):
        chosen = Sample(30)
        for batch in batches:
            chosen.offer(states[batch[states.key[batch] <= chosen.threshold]])
        return chosen.chosen().place.tolist()

    firsts = np.unique(states.key, return_index=True)[1][:30].tolist()
    assert sample([np.arange(500)]) == sample(np.array_split(rng.permutation(500), 40)) == firsts


@needs_real_data
def test_real_games_books_and_tables_make_a_curriculum_that_passes_a_full_audit(prepare, cm6):
    curriculum, report = prepare(
        *("--source1", SHARED_DATA / "engine/tcec-cup10-final-comments.pgn.zst", "--syzygy", SHARED_DATA / "syzygy"),
        *("--book", SHARED_DATA / "openings/a.tsv", SHARED_DATA / "openings/lasker-trap.bin"),
        "--random-endgames=1000",
        source=SHARED_DATA / "human/lichess-db-slices.pgn.zst",
    )
    assert (report["games_read"], report["plies"]) == (1356 + 12, 90043 + 1620)
    assert min(report["theory"].values()) > 0
    random_endgames = curriculum.origin["file"] == len(curriculum.manifest.origin_files) - 1
    assert (curriculum.x[random_endgames][:, [69, 70, *range(96, 120)]] != context.UNKNOWN).all()
    assert cm6("audit", curriculum.folder, "--full", "--json")["status"] == "PASS"
