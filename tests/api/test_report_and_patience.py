"""`Task.report` sees a run and can't change it, and `train.patience` ends one."""

import random

import numpy as np
import pytest
import torch

import cm6 as api
from tests.api import tasks, twins
from tests.api.sets import result

SETTINGS = {"train.micro_batch": 4, "run.device": "cpu", "run.log_every": 2, "run.validate_every": 3}
ROWS, HELD_OUT = twins.some_rows(56), twins.some_rows(9, seed=1)


def test_report_gets_each_steps_scores_once_and_changes_no_byte(tmp_path):
    heard = []

    class Counting(twins.Counting):
        def report(self, step, scores):
            heard.append((step, scores, self.training, torch.is_grad_enabled()))
            self({name: torch.tensor(array) for name, array in HELD_OUT.items()})  # which moves its buffers
            torch.rand(3), np.random.rand(), random.random()

    told, silent = (
        api.fit(task, ROWS, tmp_path / name, SETTINGS, validation=HELD_OUT)
        for name, task in (("told", Counting), ("silent", twins.Counting))
    )
    assert result(told)[::2] == result(silent)[::2]
    steps, scores, *modes = zip(*heard, strict=True)
    assert (steps, np.any(modes)) == ((2, 3, 4, 6, 7), False)
    assert ["validation/loss" in one for one in scores] == [False, True, False, True, True]
    assert scores[0]["train/loss"] == pytest.approx(told.exposures()["loss"][:16].mean())
    assert scores[-1]["validation/loss"] == told.results["metrics"]["validation"]["all"]["loss"]


def test_after_a_report_that_changes_a_weight_the_run_goes_on_but_is_not_exact(tmp_path, capsys):
    class Meddling(twins.Twin):
        def report(self, step, scores):
            self.net[0].weight.data[0, 0] += 1e-6

    assert api.fit(Meddling, ROWS, tmp_path, SETTINGS).results["inexact"] == ["hidden state"]
    assert capsys.readouterr().err.count("has changed its net.0.weight in report") == 1


def test_a_rate_that_report_lowers_is_refused_and_no_step_is_lost_or_changed(tmp_path):
    class Lowering(twins.Twin):
        def optimizers(self, settings):
            self.optimizer = super().optimizers(settings)
            return self.optimizer

        def report(self, step, scores):
            if step == 4:
                self.optimizer.param_groups[0]["lr"] /= 10

    with pytest.raises(api.UserError, match=r"report changes a learning rate.*after_validation"):
        api.fit(Lowering, ROWS, tmp_path / "run", SETTINGS)
    stopped, plain = (
        api.Run(tmp_path / "run"),
        api.fit(twins.Twin, ROWS, tmp_path / "plain", SETTINGS | {"run.checkpoint_every": 1, "run.keep_last": 9}),
    )
    assert stopped.steps[-1] >= 4
    expected = plain.model(step=stopped.steps[-1]).state_dict()
    torch.testing.assert_close(stopped.model(Lowering).state_dict(), expected, rtol=0, atol=0)


def test_patience_ends_the_run_with_its_results_and_its_best_weights_whatever_the_pauses(tmp_path):
    def fit(name, **more):
        settings = SETTINGS | {"train.patience": 2, "train.lr": 0.05} | {f"run.{key}": more[key] for key in more}
        return api.fit(
            tasks.Plain,
            tasks.some_arrays(8),
            tmp_path / name,
            settings,
            validation=tasks.some_arrays(30, 1),
            passes=300,
        )

    run = fit("straight", keep_last=1)
    last = run.results["steps"]
    losses = {
        step: one["all"]["loss"]
        for step, one in torch.load(run.path / f"checkpoints/step-{last:08d}.pt")["metrics"]["validations"].items()
    }
    assert (run.results["ended"], min(losses, key=losses.get)) == ("finished", last - 6)
    assert last < 300
    assert run.evaluate(step="best")["loss"] == pytest.approx(losses[last - 6])
    assert run.verify(full=True)["status"] == "PASS"

    fit("paused", stop_after_step=last - 2)
    with pytest.raises(api.UserError, match=r"run\.validate_every is 3 in the run and 4 now"):
        fit("paused", validate_every=4)
    assert result(fit("paused")) == result(run)


def test_settings_that_could_not_act_are_told_before_the_first_step(tmp_path, capsys):
    with pytest.raises(api.UserError, match=r"train\.patience needs the validation loss"):
        api.fit(twins.Twin, ROWS, tmp_path, {"train.patience": 1})
    with pytest.raises(api.UserError, match=r"needs run\.validate_every"):
        api.fit(twins.Twin, ROWS, tmp_path, {"train.patience": 1, "run.validate_every": None})
    settings = {"train.micro_batch": 4, "train.max_steps": 1000, "train.patience": 1}
    api.fit(twins.Twin, ROWS, tmp_path, settings, validation=HELD_OUT)
    before = capsys.readouterr().out.partition("\nstep ")[0]
    assert "ends after step 7. That many steps take 143 epochs" in before
    assert "train.patience can't end this run early" in before
