import json
import re

import numpy as np
import pytest
import safetensors.numpy

from benchmarks.job import CHECKOUT
from cm6.chess.evaluate.grading import questions
from cm6.chess.play.policy import Policy
from cm6.data.opening import open_curriculum
from cm6.model.trained import Trained
from tests.harness import flip_bit, run_example


def test_an_export_holds_the_final_state_and_scores_like_its_run(cm6, trained, games, tmp_path):
    run, out = trained(), tmp_path / "export"
    assert cm6("export", run.path, "--out", out, "--json")["files"] == ["config.json", "model.safetensors"]
    with np.load(run.final_state) as arrays:
        np.testing.assert_equal(safetensors.numpy.load_file(out / "model.safetensors"), dict(arrays))
    assert json.loads((out / "config.json").read_text())["identity"] == run.report["identity"]
    assert cm6("eval", out, "--theory", "--data", run.data) == cm6("eval", run.path, "--theory")
    assert "already exists" in cm6("export", run.path, "--out", out, status=2)
    flip_bit(out / "model.safetensors")
    assert "has changed since it was exported" in cm6("eval", out, "--games", games, status=2)


def assert_picks_the_same_moves(session, run):
    policy, rows = Policy(Trained(run.path)), open_curriculum(run.data).validation()
    for part in (slice(100), slice(1)):
        asked = questions(rows["x"][part], rows["y"][part, None])
        inputs = {"context": asked.x[:, :120].astype(int), "moves": asked.moves.astype(int)}
        (theirs,), ours = session.run(["log_probs"], inputs), policy.read(asked.x, asked.moves).scores
        np.testing.assert_allclose(theirs, ours, atol=1e-4)
        assert np.array_equal(*(np.where(asked.legal, scores, -np.inf).argmax(1) for scores in (theirs, ours)))


@pytest.mark.slow
def test_onnx_runtime_picks_the_same_moves_as_torch_and_the_manuals_example_prints_one(
    cm6, trained, tmp_path, monkeypatch, capsys
):
    onnxruntime = pytest.importorskip("onnxruntime")
    run, path = trained("causal"), tmp_path / "runs/cpu/export/model.onnx"
    assert "it gives the trained model's outputs" in cm6("export", run.path, "--out", path.parent, "--onnx")
    assert str(CHECKOUT).encode() not in path.read_bytes()
    assert_picks_the_same_moves(onnxruntime.InferenceSession(path), run)

    monkeypatch.chdir(tmp_path)
    run_example("evaluation.md")
    assert re.fullmatch(r"[a-h][12][a-h][34]\n", capsys.readouterr().out)
