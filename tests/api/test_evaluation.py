"""`cm6 eval` scores any task on any rows."""

import numpy as np
import pytest
import torch

import cm6 as api
from tests.api import tasks, twins
from tests.api.conftest import TASKS
from tests.harness import Run


def mean_loss(run, rows, step=None):
    model = api.Run(run.path).model(tasks.Plain, step)
    return model({name: torch.tensor(array) for name, array in rows.items()}).mean().item()


@pytest.fixture(scope="module")
def plain(arrays, tmp_path_factory):
    return Run(tmp_path_factory.mktemp("eval") / "run", arrays, (f"model.kind={TASKS}:Plain", "train.lr=0.05")).train()


def test_each_checkpoint_is_scored_on_the_validation_set_as_plain_torch_would(cm6, plain, tmp_path):
    report = cm6("eval", plain.path, "--trust-code", "--every-checkpoint", "--json", "--html", tmp_path / "page.html")
    expected = {step: pytest.approx(mean_loss(plain, tasks.some_arrays(10, seed=1), step)) for step in (0, 5, 10)}
    assert {at["step"]: at["scores"]["all"]["loss"] for at in report["by_step"]} == expected
    assert "<polyline" in (tmp_path / "page.html").read_text()


def test_two_models_are_paired_on_given_rows(cm6, plain, tmp_path):
    np.savez(tmp_path / "rows.npz", **(rows := tasks.some_arrays(33, seed=2)))
    flags = "--rows", tmp_path / "rows.npz", f"--task={TASKS}:Plain", "--json"
    scores = cm6("eval", plain.path, plain.checkpoint(0), *flags)["scores"]["all"]
    assert (scores["states"], scores["loss"]) == (33, pytest.approx(mean_loss(plain, rows)))
    assert scores["difference"]["loss"] == pytest.approx(mean_loss(plain, rows, 0) - scores["loss"], rel=1e-5)
    assert scores["loss_interval"][0] < scores["loss"] < scores["loss_interval"][1]


def test_rows_count_by_their_weights(cm6, tmp_path):
    api.prepare_arrays(twins.some_rows(20), tmp_path / "data", validation=(rows := twins.some_rows(19, seed=1)))
    run = api.fit(twins.Tokens, tmp_path / "data", tmp_path / "run", {"run.device": "cpu"})
    expected = run.model().plain({name: torch.tensor(array) for name, array in rows.items()}).item()
    assert cm6("eval", run.path, "--trust-code", "--json")["scores"]["all"]["loss"] == pytest.approx(expected)


@pytest.mark.parametrize("change", [{"image": np.zeros((3, 6, 6), "f4")}, {"label": np.full(3, 0.5)}])
def test_rows_unlike_those_of_training_are_refused(cm6, plain, tmp_path, change):
    np.savez(tmp_path / "rows.npz", **tasks.some_arrays(3) | change)
    error = cm6("eval", plain.path, "--trust-code", "--rows", tmp_path / "rows.npz", status=2)
    assert f"needs {next(iter(change))} as in training" in error


def test_a_model_of_text_has_the_loss_of_its_last_validation(cm6, text_data, tmp_path):
    run = Run(tmp_path / "run", text_data, ("model.kind=causal", "train.max_steps=2")).train()
    expected = run.report["metrics"]["validation"]["all"]["loss"]
    assert cm6("eval", run.path, "--json")["scores"]["all"]["loss"] == pytest.approx(expected)


@pytest.mark.cuda
def test_a_gpu_gives_the_scores_of_the_cpu(cm6, plain):
    command = "eval", plain.path, "--trust-code", "--json"
    cpu, *on_a_gpu = (cm6(*command, f"--device={one}")["scores"]["all"]["loss"] for one in ("cpu", "cuda", "auto"))
    assert on_a_gpu == pytest.approx([cpu, cpu], rel=1e-3)
