"""A user's own network in `eval`, `uci` and `export --onnx`: that of examples/, and some with odd answers."""

import numpy as np
import pytest
import torch

import cm6 as api
from benchmarks.job import CHECKOUT
from benchmarks.match import engine_command, play_match
from cm6.chess.evaluate.grading import questions
from cm6.chess.play.uci import serve
from cm6.chess.readers.encoder import decode_position
from cm6.chess.readers.lines import move_of, target_of
from cm6.model.trained import Trained
from tests.chess.readers.play import random_line, rows_of_pgn

MAIA = f"{CHECKOUT}/examples/maia.py:Maia"
PROMOTIONS = '[FEN "8/1P4k1/8/8/8/8/5Kp1/8 w - - 0 40"]\n\n40. b8=N g1=Q+ 41. Kxg1 *'
PGN = f"{' '.join(map(str, random_line(7, 30).board.move_stack))} 1-0\n\n{PROMOTIONS}"


@pytest.fixture(scope="module")
def maia(data, tmp_path_factory):
    settings = {"model.options": {"filters": 8, "blocks": 1}, "train.micro_batch": 16}
    api.fit(MAIA, data, folder := tmp_path_factory.mktemp("maia") / "run", settings)
    return folder


@pytest.fixture
def pgn(tmp_path):
    (tmp_path / "test.pgn").write_text(PGN)
    return tmp_path / "test.pgn"


def by_its_own_loss(task, x):
    """Each legal move's log-probability among those, as training would have it."""
    moves = list(decode_position(x).legal_moves)
    batch = {"x": torch.tensor(x.astype(int)).expand(len(moves), -1), "y": torch.tensor(list(map(target_of, moves)))}
    return dict(zip(moves, (-task(batch)).log_softmax(0).tolist(), strict=True))


def test_eval_agrees_with_the_tasks_own_loss_and_runs_no_code_unasked(cm6, maia, trained, pgn):
    task, rows = Trained(maia, trust_code=True).built(), rows_of_pgn(PGN)
    found = [(by_its_own_loss(task, x), move_of(y.tolist())) for x, y in zip(rows.x, rows.y, strict=True)]
    flags = "--games", pgn, "--all-moves"
    assert "--trust-code" in cm6("eval", maia, *flags, status=2)
    report = cm6("eval", maia, *flags, "--trust-code", "--json")["games"]
    assert report["top1"] == pytest.approx(np.mean([max(own, key=own.get) == move for own, move in found]))
    assert report["loss"] == pytest.approx(-np.mean([own[move] for own, move in found]), rel=1e-5)
    assert "legal" not in report
    assert "top-3" in cm6("eval", maia, "--theory", "--trust-code")

    beside = cm6("eval", trained().path, maia, *flags, "--task", MAIA, "--json")["games"]
    assert beside["loss"] + beside["difference"]["loss"] == pytest.approx(report["loss"])
    assert beside["loss"] / 3 < cm6("eval", trained().path, *flags, "--json")["games"]["loss"]


@pytest.mark.slow
def test_it_plays_whole_games_through_python_chess(maia):
    assert play_match([*engine_command(maia), "--trust-code"], None, games=2, seed=0).total() == 2
    lines = []
    with pytest.raises(api.UserError):
        serve(maia, ["isready"], lines.append)
    assert "--trust-code" in lines[0]


@pytest.mark.slow
def test_onnx_runtime_gives_its_probabilities(cm6, maia, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    cm6("export", maia, "--onnx", "--task", MAIA, "--out", tmp_path / "export")
    session, rows = onnxruntime.InferenceSession(tmp_path / "export/model.onnx"), rows_of_pgn(PGN)
    task = Trained(tmp_path / "export", MAIA).built()
    for x, y in zip(rows.x[::4, None], rows.y[::4, None, None], strict=True):
        moves, expected = questions(x, y).moves.astype(int), by_its_own_loss(task, x[0])
        ((found,),) = session.run(["log_probs"], {"context": x[:, :120].astype(int), "moves": moves})
        np.testing.assert_allclose(found, [expected[move_of(move)] for move in moves[0].tolist()], atol=1e-4)


class Mute(api.Task):
    def __init__(self, data):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, batch):
        return (self.weight * batch["y"][:, 0]).square()


class Eager(Mute):
    """It likes the far end of the board, sees White win, and would fail on an illegal move."""

    def score_moves(self, context, moves):
        for x, own in zip(context.numpy(), moves.tolist(), strict=True):
            assert all(move_of(move) in decode_position(x).legal_moves for move in own)
        white = 5 - 10 * (context[:, 64] - 83.0)
        return (64 * moves[..., 1] + moves[..., 0]).float(), torch.stack([white, 0 * white, -white], 1)


class Flat(Mute):
    def score_moves(self, context, moves):
        return torch.zeros(len(context), 4096)


class Lost(Mute):
    def score_moves(self, context, moves):
        return torch.full(moves.shape[:2], torch.nan)


@pytest.fixture(scope="module")
def mute(tmp_path_factory):
    """Trained on plain arrays."""
    return api.fit(Mute, {"y": np.ones((16, 1), np.float32)}, tmp_path_factory.mktemp("mute") / "run").path


def test_any_scores_will_do_and_three_logits_are_a_value_head(cm6, mute, pgn):
    lines = []
    serve(
        mute,
        ["setoption name UCI_ShowWDL value true", "go", "position startpos moves e2e4", "go"],
        lines.append,
        task=Eager,
    )
    assert [line for line in lines if "bestmove" in line] == ["bestmove h2h4", "bestmove g8h6"]
    assert (" wdl 993 7 0 " in lines[0], " wdl 0 7 993 " in lines[3]) == (True, True)
    report = cm6("eval", mute, "--games", pgn, "--task", f"{__file__}:Eager", "--json")["games"]
    assert report["value"]["log_loss"] == pytest.approx(np.log(1 + np.exp(-5) + np.exp(-10)), rel=1e-3)
    assert report["not_checked"]


@pytest.mark.parametrize(
    ("task", "message"),
    [("Mute", "Give it score_moves(self, context, moves)"), ("Flat", "gave [(23, 4096)]"), ("Lost", "not finite")],
)
def test_an_answer_that_scores_no_moves_is_refused(cm6, mute, pgn, task, message):
    assert message in cm6("eval", mute, "--games", pgn, "--task", f"{__file__}:{task}", status=2)


@pytest.mark.slow
def test_a_method_that_torch_cannot_export_is_refused(cm6, mute, tmp_path):
    pytest.importorskip("onnxruntime")
    flags = "--onnx", "--task", f"{__file__}:Eager", "--out", tmp_path / "export"
    assert "can't export Eager" in cm6("export", mute, *flags, status=2)
    assert not (tmp_path / "export").exists()
