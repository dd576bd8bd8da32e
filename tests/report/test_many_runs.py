"""Living with many runs: the best checkpoint, runs side by side, and two models' paired difference."""

import re

import numpy as np
import pytest
import torch

import cm6 as api
from cm6.chess.play.uci import serve
from cm6.store.weights import load_weights
from tests.api.conftest import TASKS
from tests.api.tasks import Plain, some_arrays
from tests.harness import Run
from tests.mix.parts import part


def test_the_best_checkpoint_is_kept_through_a_resume_and_changes_no_result(cm6, tmp_path):
    noise = some_arrays(24) | {"label": some_arrays(24, 5)["label"]}
    api.prepare_arrays(noise, data := tmp_path / "data", validation=some_arrays(30, 1), passes=30)
    settings = f"model.kind={TASKS}:Plain", "train.lr=0.03", "run.validate_every=2", "run.keep_last=1"
    plain, run = Run(tmp_path / "plain", data, settings).train(), Run(tmp_path / "run", data, settings)
    run.train("run.keep_best=true", "run.stop_after_step=30").train("run.keep_best=true")
    losses = {step: scores["all"]["loss"] for step, scores in run.newest()["metrics"]["validations"].items()}
    assert 0 < (best := min(losses, key=losses.get)) < 30
    assert run.checkpoint_steps() == [0, best, 45]
    assert run.result == plain.result

    batch = {name: torch.from_numpy(array) for name, array in some_arrays(30, 1).items()}
    assert api.Run(run.path).model(Plain, step="best")(batch).mean().item() == pytest.approx(losses[best])
    cm6("export", run.best, "--out", tmp_path / "export")
    assert load_weights(tmp_path / "export").step == best
    assert cm6("verify", run.path, "--export", tmp_path / "export", "--trust-code", "--json")["status"] == "PASS"
    assert "run.keep_best=true" in cm6("export", plain.best, "--out", tmp_path / "none", status=2)


def test_eval_and_uci_take_the_best_checkpoint(cm6, run):
    run.train("run.keep_best=true", "run.validate_every=7", "train.lr=0.3")
    assert cm6("eval", run.best, "--json")["step"] == load_weights(run.best).step
    serve(run.best, ["position startpos", "go"], (lines := []).append)
    assert re.fullmatch(r"bestmove [a-h][12][a-h][34]", lines[-1])


def test_keep_best_needs_a_validation_set(tmp_path):
    run = Run(tmp_path / "run", part(tmp_path / "data", 20), (f"model.kind={TASKS}:Plain",))
    with pytest.raises(api.UserError, match=r"run.keep_best .* validation"):
        run.train("run.keep_best=true")


def test_several_runs_give_one_table_and_page_with_only_the_settings_that_differ(cm6, reference, data, tmp_path):
    other = Run(tmp_path / "<i>", data).train("train.lr=0.01", "run.stop_after_step=10")
    report = cm6("inspect", reference.path, other.path, "--json")
    assert report["differing"] == ["train.lr"]
    assert [run["steps"] for run in report["runs"]] == [23, 10]
    text = cm6("inspect", reference.path, other.path, "--html", tmp_path / "page.html")
    assert f"{reference.report['metrics']['validation']['all']['loss']:.4f}" in text
    assert "paused" in text
    assert "model.width" not in text
    page = (tmp_path / "page.html").read_text()
    assert page.count("<polyline") == 4
    assert "<i>" not in page
    assert "only runs can be shown side by side" in cm6("inspect", reference.path, data, status=2)


def test_two_models_give_their_paired_difference(cm6, trained, games, tmp_path):
    early, late = trained().checkpoint(50), trained().path
    (tmp_path / "some.pgn").write_text("[Event".join((games / "games.pgn").read_text().split("[Event")[:13]))
    flags = "--games", tmp_path / "some.pgn", "--keep-trained", "--json"
    first, second = (cm6("eval", model, *flags)["games"] for model in (early, late))
    paired = cm6("eval", early, late, *flags)["games"]
    assert paired["loss"] == first["loss"]
    for name in ("top1", "loss"):
        assert paired["difference"][name] == pytest.approx(second[name] - first[name], abs=1e-6)
    assert np.ptp(paired["difference"]["loss_interval"]) < np.ptp(first["loss_interval"]) + np.ptp(
        second["loss_interval"]
    )
    same = cm6("eval", late, late, "--json")["validation"]["source0"]["difference"]
    assert (same["loss"], same["loss_interval"]) == (0, [0, 0])
    assert "paired difference" in cm6("eval", early, late)
