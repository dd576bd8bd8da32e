"""The value head: what it learns from, and what eval, uci and an export make of it."""

import json
import random

import chess
import chess.engine
import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from cm6.chess.context import DRAW, LOSS, MATE, NO_EVAL, NO_RESULT, WIN, centipawns_of
from cm6.chess.evaluate.grading import baseline_features
from cm6.chess.model.board import value_targets
from cm6.chess.play.player import Situation
from cm6.chess.play.policy import Policy
from cm6.chess.play.uci import serve
from cm6.chess.prepare.build import prepare_chess
from cm6.chess.prepare.recipe import Filters, Recipe
from cm6.errors import UserError
from cm6.model.trained import Trained
from tests.chess.play.test_export import assert_picks_the_same_moves
from tests.chess.readers.play import random_line, rows_of_pgn
from tests.harness import Run

# White has a queen more, a queen less, or neither, and the result follows.
ODDS = {
    "1-0": "rnb1kbnr/8/8/8/8/8/8/RNBQKBNR",
    "0-1": "rnbqkbnr/8/8/8/8/8/8/RNB1KBNR",
    "1/2-1/2": "rnb1kbnr/8/8/8/8/8/8/RNB1KBNR",
}


def games_at_odds(seeds):
    pgn, results = "", []
    for seed in seeds:
        result = random.Random(seed).choice(list(ODDS))
        moves = random_line(seed, 6, fen := f"{ODDS[result]} w - - 0 1").board.move_stack
        pgn += f'[FEN "{fen}"]\n[White "P{seed % 2}"]\n\n{" ".join(map(str, moves))} {result}\n\n'
        results += [
            {"1-0": (WIN, LOSS), "0-1": (LOSS, WIN)}.get(result, (DRAW, DRAW))[ply % 2] for ply in range(len(moves))
        ]
    return pgn, np.array(results)


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    folder = tmp_path_factory.mktemp("value")
    (folder / "games.pgn").write_text(games_at_odds(range(250))[0])
    prepare_chess(Recipe([folder / "games.pgn"], layout="v2", validation_share=0.1), folder / "data", 1)
    settings = (
        "model.value_weight=1",
        "model.tactics=true",
        "model.lookahead=4",
        "model.layers=1",
        "train.lanes=1",
        "train.micro_batch=16",
        "train.lr=0.03",
    )
    return Run(folder / "run", folder / "data", settings).train()


def test_the_target_is_the_result_the_evaluation_or_their_mean():
    results, evals = [DRAW, NO_RESULT, NO_RESULT, LOSS, NO_RESULT], [NO_EVAL, 0, 300, MATE - 2, NO_EVAL]
    targets = value_targets(torch.tensor(results, dtype=torch.uint8), torch.tensor(evals, dtype=torch.int16)).numpy()
    expected = [[0, 1, 0], [0.45, 0.1, 0.45], [0.711, 0.076, 0.213], [0.5, 0, 0.5], [0, 0, 0]]
    np.testing.assert_allclose(targets, expected, atol=1e-3)
    assert centipawns_of(*targets[2, :2]) == pytest.approx(300, abs=3)


def test_eval_gives_the_log_loss_of_the_head_and_of_a_regression_on_material(cm6, judge, tmp_path):
    pgn, results = games_at_odds(range(1000, 1060))
    (tmp_path / "test.pgn").write_text(pgn + "1. e4 e5 *")
    command = "eval", judge.path, judge.path, "--games", tmp_path / "test.pgn", "--all-moves"
    value, x = cm6(*command, "--json")["games"]["value"], rows_of_pgn(pgn).x
    chances = np.exp(Policy(Trained(judge.path)).read(x, rows_of_pgn(pgn).y[:, None]).log_wdl)
    assert value["positions"] == len(results)
    assert value["log_loss"] == pytest.approx(log_loss(results, chances), rel=1e-4)
    assert value["log_loss"] < 0.7 < np.log(3)
    features = np.column_stack([baseline_features(x), np.ones(len(x))])
    baseline = LogisticRegression(C=0.5, fit_intercept=False, tol=1e-8, max_iter=999).fit(features, results)
    assert value["baseline"]["log_loss"] == pytest.approx(log_loss(results, baseline.predict_proba(features)), rel=1e-2)
    assert value["less_baseline"]["log_loss"] == pytest.approx(value["log_loss"] - value["baseline"]["log_loss"])
    assert value["difference"]["log_loss"] == 0
    assert [value["calibration"][end]["scored"] for end in (0, -1)] == pytest.approx([0, 1], abs=0.15)
    assert "material and ratings" in cm6(*command)
    assert "value" in cm6("eval", judge.path, "--json")["validation"]["source0"]
    assert cm6(*command, "--player", "p1", "--json")["games"]["positions"] == 30 * 3


def test_uci_scores_a_move_by_the_position_after_it(judge):
    def info(fen, *options):
        lines = []
        serve(judge.path, [*(f"setoption name {one}" for one in options), f"position fen {fen}", "go"], lines.append)
        return [chess.engine._parse_uci_info(line[5:], chess.Board(fen)) for line in lines if " score " in line]

    for turn in "wb":
        (ahead,), (behind,) = (
            info(f"{ODDS[result]} {turn} - - 0 1", "UCI_ShowWDL value true") for result in ("1-0", "0-1")
        )
        assert ahead["score"].white().score() > 200 > -200 > behind["score"].white().score()
        assert ahead["wdl"].white().wins > 500 < behind["wdl"].white().losses
        assert ahead["wdl"].white().total() == 1000
    scores = {line["pv"][0].uci(): line for line in info("7k/8/6K1/8/8/8/8/5Q2 w - - 0 1", "MultiPV value 99")}
    assert (str(scores["f1f8"]["score"].white()), str(scores["f1f7"]["score"].white())) == ("#+1", "0")
    assert "wdl" not in scores["f1f8"]


def test_a_head_that_has_seen_only_one_player_move_still_finds_a_level_position_level(judge, tmp_path):
    """That player loses every game, so the head learns that whoever is to move is lost."""
    fen, pgn = f"{ODDS['1/2-1/2']} w - - 0 1", ""
    for seed in range(60):
        moves = " ".join(map(str, random_line(seed, 8, fen).board.move_stack))
        pgn += f'[FEN "{fen}"]\n[{("White", "Black")[seed % 2]} "Loser"]\n\n{moves} {("0-1", "1-0")[seed % 2]}\n\n'
    (tmp_path / "games.pgn").write_text(pgn)
    only_theirs = Filters(player=["Loser"]), Filters()
    prepare_chess(Recipe([tmp_path / "games.pgn"], filters=only_theirs, layout="v2"), tmp_path / "data", 1)
    child = Run(tmp_path / "run", tmp_path / "data", (*judge.settings, f"train.init_from={judge.path}")).train()
    _, (log_wdl,) = Policy(Trained(child.path)).read_situations([Situation(chess.Board(fen))])
    assert centipawns_of(*np.exp(log_wdl[:2])) < -500
    lines = []
    serve(child.path, [f"position fen {fen}", "go searchmoves e1e2"], lines.append)
    assert abs(int(lines[0].split("score cp ")[1].split()[0])) < 100


def rows_at_odds():
    return np.array([Situation(chess.Board(f"{placement} b - - 0 1")).row() for placement in ODDS.values()])


def log_wdl_at_odds(model):
    return Policy(Trained(model)).read(rows_at_odds(), np.zeros((3, 1, 3))).log_wdl


def test_an_export_carries_the_head(cm6, judge, tmp_path):
    cm6("export", judge.path, "--out", tmp_path / "export")
    np.testing.assert_equal(log_wdl_at_odds(tmp_path / "export"), log_wdl_at_odds(judge.path))
    assert json.loads((tmp_path / "export/config.json").read_text())["identity"]["model"]["value_weight"] == 1


@pytest.mark.slow
def test_onnx_runtime_has_the_head_and_picks_the_same_moves(cm6, judge, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    cm6("export", judge.path, "--out", tmp_path / "export", "--onnx")
    ours = log_wdl_at_odds(judge.path)
    np.testing.assert_equal(log_wdl_at_odds(tmp_path / "export"), ours)
    session = onnxruntime.InferenceSession(tmp_path / "export/model.onnx")
    assert_picks_the_same_moves(session, judge)
    (wdl,) = session.run(["wdl"], {"context": rows_at_odds()[:, :120].astype(int), "moves": np.zeros((3, 1, 3), int)})
    np.testing.assert_allclose(wdl, np.exp(ours), atol=1e-4)


@pytest.mark.parametrize(("kind", "remedy"), [("board", "--layout v2"), ("causal", "causal has no model.value_weight")])
def test_a_head_that_could_learn_nothing_is_refused(run, kind, remedy):
    with pytest.raises(UserError, match=remedy):
        run.train("model.value_weight=0.1", f"model.kind={kind}")


def test_a_fine_tune_may_weigh_the_head_otherwise_but_not_drop_it(judge, tmp_path):
    child = Run(tmp_path / "child", judge.data, (*judge.settings, f"train.init_from={judge.path}", "train.max_steps=1"))
    with pytest.raises(UserError, match=r"model\.value_weight is above 0 in the parent"):
        child.train("model.value_weight=0")
    assert child.train("model.value_weight=0.5").state == ("finished", 1)
