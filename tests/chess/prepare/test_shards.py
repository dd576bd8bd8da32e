"""Shards of one input, the estimate of a dry run, and the games that are kept for testing."""

import gc
import gzip
import resource
import shutil
import subprocess
import sys
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from cm6.chess.prepare import estimate
from cm6.chess.prepare.build import prepare_chess
from cm6.chess.prepare.recipe import Filters, Recipe
from cm6.chess.readers.batches import GameBatch
from cm6.data.opening import open_curriculum
from tests.chess.readers.decorations import plainly
from tests.chess.readers.play import random_line
from tests.harness import Run, contents

GAMES, COPIES = 90, 30


@pytest.fixture(scope="module")
def pgn(tmp_path_factory):
    """Game number n + GAMES is game n in another spelling, and the last can't be read."""
    boards = [random_line(seed, 44).board for seed in range(GAMES)]
    copies = ('[Event "Test"]\n[WhiteElo "1500"]\n\n' + " ".join(map(str, b.move_stack)) + " *\n\n" for b in boards)
    path = tmp_path_factory.mktemp("shards") / "games.pgn"
    path.write_text("".join([*map(plainly, boards), *list(copies)[:COPIES], "1. e4 e4 *"]))
    return path


def recipe(pgn, games, **options):
    options = {"layout": "v2", "validation_share": 0.2, "theory_share": 0.5} | options
    return Recipe([pgn], book=[games / "book.tsv"], **options)


@pytest.fixture(scope="module")
def shards(pgn, games):
    folders = [pgn.parent / f"shard-{number}" for number in (1, 2, 3)]
    for number, folder in enumerate(folders, 1):
        prepare_chess(recipe(pgn, games, shard=(number, 3)), folder, 1)
    return folders


def games_in(folder):
    origin = open_curriculum(folder).origin
    return set(origin["game"][origin["file"] == 0].tolist())


def test_the_shards_have_each_game_once_and_hold_out_what_one_curriculum_would(cm6, pgn, games, shards, tmp_path):
    whole = prepare_chess(recipe(pgn, games), tmp_path / "whole", 1)
    parts = [open_curriculum(folder).manifest.preparation for folder in shards]
    assert Counter(game for folder in shards for game in games_in(folder)) == Counter(games_in(tmp_path / "whole"))
    assert len(games_in(tmp_path / "whole")) == GAMES - whole["validation_games"] < GAMES
    for name in ("games_used", "validation_games", "plies"):
        assert 0 < max(part[name] for part in parts) < sum(part[name] for part in parts) == whole[name]
    assert sum(part["skipped"]["duplicate"] for part in parts) == COPIES
    for part in parts:
        assert part["skipped"]["illegal_move"] == 1
        counted = part["games_used"] + part["games_in_other_shards"] + sum(part["skipped"].values())
        assert counted == part["games_read"] == whole["games_read"]
    assert sum(part["theory"]["book"] for part in parts) == whole["theory"]["book"] > 0

    report = cm6("join", *shards[::-1], "--out", tmp_path / "all", "--passes=2", "--json")
    assert report["schedule_entries"] == 2 * sum(part["schedule_entries"] for part in parts)
    assert report["validation_states"] > 100
    assert not any(report["validation_in_other_parts"].values())
    settings = "train.max_steps=6", "model.layers=1", "model.value_weight=0.1", "run.validate_every="
    straight, paused = (Run(tmp_path / name, tmp_path / "all", settings) for name in ("straight", "paused"))
    assert paused.train("run.stop_after_step=4").train().result == straight.train().result


def test_a_shard_reruns_alone_to_the_same_bytes(cm6, pgn, games, shards, tmp_path):
    flags = "--layout=v2", "--validation-share=0.2", "--theory-share=0.5", "--book", games / "book.tsv"
    cm6(
        "prepare",
        "chess",
        "--source0",
        pgn,
        *flags,
        "--shard=2/3",
        "--reader=python-chess",
        "--out",
        tmp_path / "again",
    )
    assert contents(tmp_path / "again") == contents(shards[1])


def test_one_shard_of_one_has_the_very_states_of_no_shard(games, tmp_path):
    """So nothing is lost on the way through a shard's files. With no validation, since a shard's has no openings."""
    odd = '[FEN "4k3/1P6/8/8/1p6/8/P7/R3K3 w Q - 7 30"]\n\n30. a4 {[%eval -1.5]} bxa3 31. O-O-O Kf7 32. b8=N 1-0\n\n'
    (tmp_path / "odd.pgn").write_text(odd + "1. Nf3 Nf6 2. Ng1 Ng8 " * 300 + "*")
    options = {"layout": "v2", "validation_share": 0, "filters": (Filters(skip_plies=1, min_clock=590), Filters())}
    for name, shard in (("whole", None), ("shard", (1, 1))):
        prepare_chess(Recipe([games / "games.pgn", tmp_path / "odd.pgn"], shard=shard, **options), tmp_path / name, 1)
    whole, shard = (open_curriculum(tmp_path / name).manifest for name in ("whole", "shard"))
    assert shard.hashes() == whole.hashes()
    assert shard.preparation["plies_filtered_out"] > 0


def test_the_input_is_read_once_for_all_shards_and_again_if_it_changes(pgn, games, shards, tmp_path, monkeypatch):
    replayed, replay = [], GameBatch.replay
    monkeypatch.setattr(GameBatch, "replay", lambda batch, *a: replayed.extend(batch.texts) or replay(batch, *a))
    own = Path(shutil.copy(pgn, tmp_path))

    def make(number, name):
        replayed.clear()
        prepare_chess(recipe(own, games, shard=(number, 3)), tmp_path / name, 1)
        return len(replayed)

    assert [make(2, "b"), make(1, "a"), make(1, "a again"), make(3, "c")] == [GAMES + COPIES + 1, 0] * 2
    assert [contents(tmp_path / name) for name in "abc"] == list(map(contents, shards))
    shutil.rmtree(tmp_path / "b")
    assert make(2, "b")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "a again", "b", "c", "games.pgn"]

    for name in ("a", "a again", "b", "c"):
        shutil.rmtree(tmp_path / name)
    make(1, "a")
    own.write_text(own.read_text().replace("1. e4 e4", "1. e4 e5"))
    assert make(2, "b")
    assert "illegal_move" not in open_curriculum(tmp_path / "b").manifest.preparation["skipped"]


def test_shards_that_start_together_wait_for_one_reader_and_outlive_its_death(pgn, games, shards, tmp_path):
    flags = "--layout=v2", "--validation-share=0.2", "--theory-share=0.5", "--book", games / "book.tsv", "--workers=1"

    def start(number, patch=""):
        code = f"import sys, time, cm6.cli, cm6.chess.prepare.dealing as d; {patch}sys.exit(cm6.cli.main())"
        own = f"--shard={number}/3", "--out", tmp_path / str(number)
        command = sys.executable, "-c", code, "prepare", "chess", "--source0", pgn, *flags, *own
        return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)

    with start(1, "d.write_json = lambda *_: (print('stuck', file=sys.stderr), time.sleep(999)); ") as stuck:
        try:
            assert stuck.stderr.readline() == "stuck\n"
            others = [start(number) for number in (2, 3)]
            assert all("waiting for another shard" in other.stderr.readline() for other in others)
        finally:
            stuck.kill()
    assert sum("games of the other shards are kept in" in other.communicate()[1] for other in others) == 1
    prepare_chess(recipe(pgn, games, shard=(1, 3)), tmp_path / "1", 1)
    assert [contents(tmp_path / name) for name in "123"] == list(map(contents, shards))
    assert sorted(path.name for path in tmp_path.iterdir()) == list("123")


def test_only_all_the_shards_of_one_input_join(cm6, pgn, games, shards, data, tmp_path):
    def refusal(*folders):
        return cm6("join", *folders, "--out", tmp_path / "all", status=2)

    (tmp_path / "games.pgn").write_text(pgn.read_text().replace("1. e4 e4", "1. e4 e5"))
    prepare_chess(recipe(tmp_path / "games.pgn", games, shard=(3, 3)), tmp_path / "other games", 1)
    prepare_chess(recipe(pgn, games, shard=(3, 3), seed=1), tmp_path / "other seed", 1)
    assert "these are missing: 1,3" in refusal(shards[1])
    assert "games_hash is" in refusal(*shards[:2], tmp_path / "other games")
    assert "seed is 20261029" in refusal(*shards[:2], tmp_path / "other seed")
    assert "shard 2" in refusal(*shards, shutil.copytree(shards[1], tmp_path / "copy"))
    assert "is not a shard" in refusal(*shards, data)
    assert not (tmp_path / "all").exists()


def test_a_mix_opens_more_files_than_the_usual_limit(cm6, shards, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    for command in (("join", *shards, "--out", tmp_path / "all"), ("inspect", tmp_path / "all")):
        gc.collect()
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(list(Path("/proc/self/fd").iterdir())) + 20, limits[1]))
        try:
            cm6(*command)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("flags", [["--shard=0/2"], ["--shard=3/2"], ["--shard=1/256"], ["--shard=1/2", "--passes=2"]])
def test_a_shard_that_cannot_be_is_refused(cm6, pgn, tmp_path, flags):
    assert "shard" in cm6("prepare", "chess", "--source0", pgn, "--out", tmp_path / "data", *flags, status=2)


def test_games_for_testing_give_no_state_and_are_the_ones_that_eval_scores(cm6, pgn, games, tmp_path):
    without = prepare_chess(recipe(pgn, games), tmp_path / "all", 1)
    report = prepare_chess(recipe(pgn, games, test_share=0.2), tmp_path / "data", 1)
    untouched = games_in(tmp_path / "all") - games_in(tmp_path / "data")
    assert len(untouched) == report["test_games"] > 5
    assert report["validation_games"] == without["validation_games"]
    run = Run(tmp_path / "run", tmp_path / "data", ("train.max_steps=1", "model.layers=1")).train()
    scored = cm6("eval", run.path, "--games", pgn, "--test", "--json")["games"]
    assert any(game <= COPIES for game in untouched)
    assert (scored["games_scored"], scored["skipped"]["duplicate"]) == (len(untouched), COPIES)


@pytest.mark.parametrize("form", ["pgn", "gz", "zip", "many files"])
def test_a_dry_run_estimates_a_large_input_from_a_small_part_of_it(cm6, pgn, tmp_path, monkeypatch, form):
    rng, openings = (
        np.random.default_rng(0),
        [text.split(" 20. ")[0] for text in pgn.read_text().split("\n\n")[1:180:2]],
    )
    texts = [
        f'[WhiteElo "{rng.integers(4000)}"]\n[BlackElo "{rng.integers(4000)}"]\n\n'
        f"{{{rng.bytes(400).hex()}}} {moves} *\n\n"
        for moves in rng.choice(openings, 1500)
    ]
    (folder := tmp_path / "games").mkdir()
    if form == "zip":
        with zipfile.ZipFile(folder / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("a.pgn", "".join(texts))
    elif form == "gz":
        (folder / "a.pgn.gz").write_bytes(gzip.compress("".join(texts).encode(), 1))
    for number, text in enumerate({"pgn": ["".join(texts)], "many files": texts}.get(form, ())):
        (folder / f"{number}.pgn").write_text(text)
    monkeypatch.setattr(estimate, "SAMPLE", 200_000)
    monkeypatch.setattr("cm6.chess.audit.legality._SAMPLE", 10)
    command = "prepare", "chess", "--source0", folder, "--layout=v2", "--validation-states=0", "--workers=1", "--json"
    guessed, real = cm6(*command, "--dry-run"), cm6(*command, "--out", tmp_path / "data")
    assert form != "pgn" or cm6(*command, "--dry-run", "exact") == real
    assert guessed["estimate"]["sampled_share"] < 0.15
    for name in ("games_read", "plies", "states"):
        assert guessed[name] == pytest.approx(real[name], rel=0.1), name
    size = sum(map(len, contents(tmp_path / "data").values()))
    assert guessed["estimate"]["disk_bytes"] == pytest.approx(size, rel=0.1)
