import contextlib

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import cm6 as api
from benchmarks import spikes
from cm6.diagnose.jumps import Levels
from cm6.diagnose.narrowing import smallest
from cm6.train import main
from tests.reruns.spiking import STEP, Flaky, ids_at, planted_rows, trained


def mean_losses(run, first, last):
    fed = api.Run(run).exposures()
    return np.array([np.nanmedian(fed["loss"][fed["step"] == step]) for step in range(first, last + 1)])


def test_it_names_the_planted_samples_and_not_a_louder_one_and_the_branch_goes_on_calmly(cm6, tmp_path):
    rows, ids = planted_rows()
    run = trained(tmp_path, rows)
    fed = api.Run(run).exposures()
    assert fed["state"][fed["loss"].argmax()] not in ids
    flags = "diagnose", run, "--trust-code"
    report = cm6(*flags, "--json")
    assert (report["cause"], report["step"], report["states"]) == ("data", STEP, ids)
    assert report["steps_taken"] < 3 * (STEP - report["checkpoint"]) + 300
    assert all(one["gradient_norm"] > 10 * one["usual"] for one in report["layers"])
    assert {one["layer"] for one in report["layers"]} == {"net.0", "net.3", "net.5"}

    again = cm6(*flags, "--json", "--out", tmp_path / "new", "--html", tmp_path / "d.html")
    assert (again["states"], again["steps_taken"]) == (ids, 0)
    assert (tmp_path / "d.html").read_text().count("<svg") == 2
    assert main(["--config", again["branch"]["config"]]) == 0
    spiking, calm = (mean_losses(path, STEP + 2, STEP + 8).mean() for path in (run, tmp_path / "new"))
    assert calm < spiking - 0.7
    fed = api.Run(tmp_path / "new").exposures()
    for at in report["curves"]["without"]:
        assert at["loss"] == pytest.approx(np.nanmean(fed["loss"][fed["step"] == at["step"]]), rel=1e-5)
    assert cm6("diagnose", tmp_path / "new", "--trust-code", "--json")["cause"] == "none"
    assert "exists already" in cm6(*flags, "--out", tmp_path / "new", status=2)
    assert "--step" in cm6(*flags, "--step=999", status=2)
    assert "--trust-code" in cm6("diagnose", run, status=2)
    assert "is not a run folder" in cm6("diagnose", tmp_path / "data", status=2)


def test_a_run_that_stops_on_a_nan_names_diagnose_which_finds_the_sample(tmp_path):
    rows, settings = spikes.some_rows(0), {"train.micro_batch": 16, "train.max_steps": 80}
    fed = api.fit(spikes.Net, rows, tmp_path / "clean", settings).exposures()
    bad = fed["state"][fed["step"] == STEP][5].item()
    rows["image"][bad, 3] = np.nan
    with pytest.raises(api.RunFailure, match="cm6 diagnose"):
        api.fit(spikes.Net, rows, tmp_path / "run", settings)
    report = api.Run(tmp_path / "run", rows, spikes.Net).diagnose(out=tmp_path / "new")
    assert (report["cause"], report["states"], report["is_finite"]) == ("data", [bad], False)
    assert report["step"] == STEP
    assert api.fit(spikes.Net, rows, tmp_path / "new").results["steps"] == 80


@pytest.mark.parametrize("step", [1, 2, 80])
def test_a_nan_in_the_first_or_the_last_step(tmp_path, step):
    rows, (bad,) = spikes.some_rows(0), ids_at(step, [20])
    rows["image"][bad, 3] = np.inf
    report = api.Run(trained(tmp_path, rows), task=spikes.Net).diagnose()
    assert (report["cause"], report["step"], report["states"]) == ("data", step, [bad])


def test_a_stretch_of_corrupt_steps_is_named_whole(tmp_path):
    rows = spikes.some_rows(0)
    bad = [*(one for step in range(STEP, STEP + 4) for one in ids_at(step, range(32))), *ids_at(STEP + 4, [0, 1])]
    rows["image"][bad], rows["label"][bad] = 3, 0
    rows["image"][bad[-2:]] = 40
    report = api.Run(trained(tmp_path, rows, {"train.lr": 0.01}), task=spikes.Net).diagnose()
    assert (report["cause"], report["step"], report["states"]) == ("data", STEP, sorted(bad))


@pytest.mark.parametrize("rate", [0.005, 0.02])
def test_a_stretch_of_shifted_labels_is_named_though_no_sample_stands_out(tmp_path, rate):
    rows, bad = spikes.some_rows(0), [one for step in range(STEP, STEP + 5) for one in ids_at(step, range(32))]
    rows["label"][bad] = (rows["label"][bad] + 1) % 10
    run = trained(tmp_path, rows, {"model.options.optimizer": "adamw", "train.lr": rate})
    report = api.Run(run, task=spikes.Net).diagnose()
    assert (report["cause"], report["step"], report["states"]) == ("data", STEP, sorted(bad))


def test_harder_samples_that_do_no_harm_are_no_jump(tmp_path):
    rows = spikes.some_rows(0)
    rows["extra"][[one for step in range(STEP, STEP + 3) for one in ids_at(step, range(32))]] = 5
    report = api.Run(trained(tmp_path, rows), task=spikes.Net).diagnose(out=tmp_path / "new")
    assert (report["cause"], report["states"], "only harder" in report["verdict"]) == ("none", [], True)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("rate", [3, 1e4], ids=["a jump", "not finite"])
def test_a_rate_that_is_too_high_is_the_models_fault_and_a_lower_one_goes_on(cm6, tmp_path, rate):
    run = trained(tmp_path, spikes.some_rows(0), {"train.changes": [{"step": STEP, "lr": rate}]})
    report = cm6("diagnose", run, "--trust-code", "--json")
    assert (report["cause"], report["states"]) == ("model", [])
    assert STEP <= report["step"] <= STEP + 8
    _, *advice = report["verdict"].partition("try: ")[2].replace("RATE", "0.03").split()
    assert main(["--config", cm6(*advice[:-1], tmp_path / "new", "--json")["config"]]) == 0
    assert mean_losses(tmp_path / "new", 70, 80).mean() < 1


def test_a_jump_that_does_not_come_again_is_the_hardwares(tmp_path, monkeypatch):
    monkeypatch.setenv("FLIP_AT", str(STEP))
    run = trained(tmp_path, spikes.some_rows(0), task=Flaky)
    monkeypatch.delenv("FLIP_AT")
    report = api.Run(run, task=Flaky).diagnose()
    assert (report["cause"], report["step"], report["states"]) == ("hardware", STEP + 1, [])


def test_a_jump_past_the_newest_checkpoint_is_found_as_in_a_run_that_is_training(tmp_path):
    rows, ids = planted_rows()
    run = trained(tmp_path, rows)
    for later in sorted(run.glob("checkpoints/step-*.pt"))[2:]:
        later.unlink()
    assert torch.load(max(run.glob("checkpoints/step-*.pt")))["step"] < STEP
    assert api.Run(run, task=spikes.Net).diagnose()["states"] == ids


@pytest.mark.parametrize("seed", range(5))
def test_a_jump_is_found_in_noise_where_it_was_put_and_one_high_step_is_none(seed):
    rng = np.random.default_rng(seed)
    levels, at = 1 + 3 * np.exp(-np.arange(500) / 80) + rng.normal(0, 0.05, 500), int(rng.integers(50, 480))
    levels[at - 20] += 9
    assert (Levels(levels).jumps(), Levels(levels).climb()) == ([], None)
    assert Levels(levels + np.maximum(np.arange(500) - 300, 0) / 150).climb().rise == pytest.approx(1.25, abs=0.15)
    levels[at - 1 :][:5] += 1
    assert [jump.step for jump in Levels(levels).jumps()] == [at]


@pytest.mark.parametrize("seed", range(5))
def test_a_few_among_many_are_narrowed_down_in_few_tests(seed):
    guilty, tests = set(np.random.default_rng(seed).choice(512, seed + 1, replace=False).tolist()), []
    assert set(smallest(range(512), lambda some: tests.append(some) or guilty <= set(some))) == guilty
    assert len(tests) <= 2 * 9 * len(guilty)


class Line(api.Task):
    def __init__(self, data, optimizer="sgd"):
        super().__init__()
        self.net, self.optimizer = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1)), optimizer

    def forward(self, batch):
        return (self.net(batch[0])[:, 0] - batch[1]) ** 2

    def optimizers(self, settings):
        return torch.optim.SGD(self.parameters(), 0.003, 0.9) if self.optimizer == "sgd" else None


def with_an_outlier(folder, target, passes, settings=()):
    x = torch.randn(1640, 8, generator=torch.Generator().manual_seed(0))
    y = x[:, :4].sum(1).index_fill(0, torch.tensor(777), target)
    training, validation = TensorDataset(x[:1600], y[:1600]), TensorDataset(x[1600:], y[1600:])
    own = {"train.micro_batch": 8, "train.lr": 0.01, "run.checkpoint_every": 25, "run.pictures": False}
    with contextlib.suppress(api.RunFailure):
        api.fit(Line, training, folder, own | dict(settings), validation=validation, passes=passes, config="plain")
    with pytest.raises(api.UserError, match="the same data=, validation="):
        api.Run(folder, training, Line).diagnose()
    return api.Run(folder, training, Line, validation=validation)


@pytest.mark.parametrize(("optimizer", "target"), [("sgd", 3e3), ("adamw", 1e6)])
def test_an_outlier_that_returns_in_each_epoch_is_named(tmp_path, optimizer, target):
    report = with_an_outlier(tmp_path, target, 3, {"model.options.optimizer": optimizer}).diagnose()
    assert (report["cause"], report["states"]) == ("data", [777])


def test_an_outlier_that_clipping_has_tamed_is_no_jump_but_its_step_is_named(tmp_path):
    run = with_an_outlier(tmp_path, 1e6, 1, {"train.clip_norm": 1})
    fed, report = run.exposures(), run.diagnose()
    assert (report["cause"], f"--step {fed['step'][fed['state'] == 777][0]}`" in report["verdict"]) == ("none", True)


def test_blame_sees_an_outlier_whose_loss_is_too_large_for_fp32_to_show_a_change(tmp_path):
    run = with_an_outlier(tmp_path, 1e6, 1, {"model.options.optimizer": "adamw"})
    forecasts, real = run.blame(check=0)["forecast"], run.effect(without=[777], placebos=0)["target"]["change"]
    assert (forecasts.argmin(), 0.25 < forecasts[777] / real < 4) == (777, True)
