"""Games that training had: `eval` leaves them out, and a list from `trace` withholds them for good."""

import csv
import io
import random

import chess
import numpy as np
import pytest

from cm6.chess.evaluate import matching
from cm6.chess.prepare.build import prepare_chess
from cm6.chess.prepare.recipe import Recipe
from cm6.data.opening import open_curriculum
from cm6.train import main
from tests.chess.readers.play import random_line
from tests.harness import Run
from tests.mix.parts import by_passes, mixed

OPENING = random_line(999, 24).board.move_stack
SMALL = "model.layers=1", "train.micro_batch=32", "run.validate_every=", "run.probe_every="


def mates(board, move):
    board.push(move)
    is_mate = board.is_checkmate()
    board.pop()
    return is_mate


def game(seed, rating=1500):
    """All share 24 plies and their ratings. A mate is never missed, so that some give theory."""
    board, rng = chess.Board(), random.Random(seed)
    for move in OPENING:
        board.push(move)
    while len(board.move_stack) < 120 and not board.is_game_over():
        moves = list(board.legal_moves)
        board.push(next((move for move in moves if mates(board, move)), rng.choice(moves)))
    return f'[WhiteElo "{rating}"]\n[BlackElo "{rating}"]\n\n{" ".join(map(str, board.move_stack))} *\n\n'


@pytest.fixture(scope="module")
def texts():
    return [game(seed) for seed in range(30)]


def prepared(folder, first, second=(), **options):
    folder.mkdir()
    sources = [[folder / f"{number}.pgn"] * bool(own) for number, own in enumerate((first, second))]
    for number, own in enumerate((first, second)):
        (folder / f"{number}.pgn").write_text("".join(own))
    prepare_chess(Recipe(*sources, layout="v2", validation_share=0, **options), folder / "data", 1)
    return folder / "data"


@pytest.fixture(scope="module")
def parent(texts, tmp_path_factory):
    """Its curriculum has a fifth of the moves of games 1 to 20, and its schedule half of those."""
    folder = tmp_path_factory.mktemp("recognition")
    others = [text.replace("1500", "2500") for text in texts[10:20]]
    part = prepared(folder / "part", texts[:10], others, max_states=300, theory_share=0.3)
    return Run(folder / "run", mixed(folder / "mix", by_passes({part: 0.5})), SMALL).train()


def games_fed(run):
    curriculum = open_curriculum(run.data)
    origin = curriculum.leaves()[0][1].origin[curriculum.schedule["record"]]
    return set(origin[["file", "game"]].tolist())


def scored(cm6, texts, folder, *arguments):
    (folder / "test.pgn").write_text("".join(texts))
    return cm6("eval", *arguments, "--games", folder / "test.pgn", "--json")["games"]


def test_eval_leaves_out_and_counts_the_games_that_training_had(cm6, parent, texts, tmp_path):
    """Games 11 to 20 come with other ratings than in training. 21 to 30 only share their opening with it."""
    assert len(games_fed(parent)) == 20
    report, unseen = (scored(cm6, own, tmp_path, parent.path) for own in (texts[5:15] + texts[20:], texts[20:]))
    assert (report["games_trained"], report["games_scored"], unseen["games_trained"]) == (10, 10, 0)
    assert (report["positions"], report["top1"]) == (unseen["positions"], unseen["top1"])
    kept = scored(cm6, texts[:2] + texts[29:], tmp_path, parent.path, "--keep-trained")
    assert (kept["games_trained"], kept["games_scored"]) == (2, 3)
    assert "2 that the model was trained on are left out" in cm6("eval", parent.path, "--games", tmp_path / "test.pgn")
    assert scored(cm6, texts[:2], tmp_path, parent.checkpoint(0))["games_trained"] == 0
    assert "The model was trained on 2 of these 2 games" in cm6(
        "eval", parent.path, "--games", tmp_path / "test.pgn", status=2
    )


def test_so_are_those_of_an_ancestor_and_of_the_other_model(cm6, parent, texts, tmp_path):
    data, some = prepared(tmp_path / "part", texts[20:22]), [texts[0], texts[20], texts[29]]
    child = Run(tmp_path / "child", data, SMALL).train(f"train.init_from={parent.path}")
    assert scored(cm6, some, tmp_path, parent.path)["games_trained"] == 1
    assert scored(cm6, some, tmp_path, child.path)["games_trained"] == 2
    assert scored(cm6, some, tmp_path, parent.path, child.path)["games_trained"] == 2


def test_copies_of_a_game_count_once(cm6, parent, texts, tmp_path, monkeypatch):
    def answers(games):
        report = scored(cm6, games, tmp_path, parent.path)
        return report, cm6("trace", parent.path, "--games", tmp_path / "test.pgn", "--json")

    monkeypatch.setattr(matching, "_BATCH_GAMES", 7)
    games = [*texts[18:], "1. e4 e5 *\n\n"]
    for once, thrice in zip(answers(games), answers(games * 3), strict=True):
        assert (thrice["games_read"], thrice["skipped"], thrice["games_trained"]) == (39, {"duplicate": 26}, 2)
        assert {name for name in once if once[name] != thrice[name]} == {"games_read", "skipped", "first_skipped"}
    assert "10 of 39 games" in (text := cm6("eval", parent.path, "--games", tmp_path / "test.pgn"))
    assert "26 skipped (duplicate); 2 that the model was trained on are left out; 1 with no move to score." in text


def test_a_short_game_is_known_by_its_end(cm6, tmp_path):
    short = ["1. f3 e5 2. g4 Qh4# 0-1\n\n", "1. e4 e5 2. Nf3 *\n\n", "1. e4 e5 2. Nf3 Nc6 *\n\n"]
    run = Run(tmp_path / "run", prepared(tmp_path / "part", short[:2]), SMALL).train()
    report = scored(cm6, short, tmp_path, run.path, "--all-moves")
    assert (report["games_trained"], report["positions"]) == (2, 4)


def test_a_model_whose_curriculum_is_unknown_is_said_to_be_unchecked(cm6, parent, texts, tmp_path):
    cm6("export", parent.path, "--out", tmp_path / "export")
    assert "is unknown" in scored(cm6, texts[:1] + texts[29:], tmp_path, tmp_path / "export")["not_checked"][0]
    assert "NOT checked" in cm6("eval", tmp_path / "export", "--games", tmp_path / "test.pgn")
    report = scored(cm6, texts[:1] + texts[29:], tmp_path, tmp_path / "export", "--data", parent.data)
    assert (report["games_trained"], report["not_checked"]) == (1, [])


def test_withheld_games_stay_out_of_a_longer_mix(cm6, parent, texts, tmp_path):
    (tmp_path / "five.pgn").write_text("".join(texts[:5]))
    (tmp_path / "five.csv").write_text(listed := cm6("trace", parent.path, "--games", tmp_path / "five.pgn", "--csv"))
    rows, part = list(csv.DictReader(io.StringIO(listed))), open_curriculum(parent.data).leaves()[0][1]
    theirs = (part.origin["file"] == 0) & (part.origin["game"] <= 5)
    shared = (part.origin["file"] == 0) & (part.origin["ply"] < len(OPENING))
    assert {int(row["state"]) for row in rows} == set(np.flatnonzero(theirs | shared).tolist())
    assert {row["step"] == "" for row in rows} == {True, False}
    assert (theirs & (part.kind == 2) & (part.source == 1)).any()  # Theory that has borrowed other players.

    longer = mixed(tmp_path / "longer", by_passes({part.folder: 0.5}), by_passes({part.folder: 1}))
    cm6("branch", parent.path, "--without", tmp_path / "five.csv", "--out", tmp_path / "without")
    assert main(["--config", str(tmp_path / "without/config.yaml")]) == 0
    assert cm6("branch", tmp_path / "without", "--data", longer, "--out", tmp_path / "on", "--json")["steps"] > 5
    assert main(["--config", str(tmp_path / "on/config.yaml")]) == 0
    fed = {int(row["state"]) for row in csv.DictReader(io.StringIO(cm6("trace", tmp_path / "on", "--csv")))}
    assert fed == set(np.flatnonzero(~(theirs | shared)).tolist())
    report = scored(cm6, texts[:7], tmp_path, tmp_path / "on")
    assert (report["games_trained"], report["games_scored"]) == (2, 5)
    shown = {row["state"] for row in rows if row["step"]}
    assert cm6("effect", parent.path, tmp_path / "without", "--json")["withheld"]["states"] == len(shown)
