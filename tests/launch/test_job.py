"""What the batch script makes of its arguments. No SLURM is needed for that."""

import json

import pytest

import cm6 as api
from cm6 import job
from cm6.errors import UserError
from cm6.slurm.command import Work
from cm6.slurm.sweep import own_settings
from tests.api.lines import Line, some_rows

WORK = {
    "--config tiny --sweep train.lr=1,2 --data d": ("-m cm6 train --config tiny --data d", ["train.lr=1,2"], True),
    "--sweep=a=1 --sweep b=2 -m my.module --sweep c": ("-m my.module --sweep c", ["a=1", "b=2"], True),
    "-m cm6 blame RUN": ("-m cm6 blame RUN", [], True),
    "cm6 verify RUN": ("-m cm6 verify RUN", [], False),
}


@pytest.mark.parametrize("given", WORK)
def test_only_what_shares_its_work_runs_under_torchrun(given):
    work = Work.of(given.split())
    assert (" ".join(work.arguments), work.sweeps, "--standalone" in work.command_line()) == WORK[given]


@pytest.mark.parametrize(
    ("given", "message"),
    [("", "Give a script"), ("python mine.py", "no file python"), ("--sweep a=1 cm6 blame RUN", "is for training")],
)
def test_other_arguments_are_refused(given, message):
    with pytest.raises(UserError, match=message):
        Work.of(given.split())


@pytest.mark.parametrize(
    ("sweeps", "message"),
    [
        ("train.lr=1,2", "needs sbatch --array=0-1. This is task 2"),
        ("train.lr", "expected a setting and its values"),
        ("train.lr=1,2 train.lr=3", "names a setting twice"),
        ("model.options.name=a/b,a_b,c", "would share a folder"),
    ],
)
def test_a_sweep_that_would_lose_a_setting_is_refused(monkeypatch, sweeps, message):
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "2")
    with pytest.raises(UserError, match=message):
        own_settings(sweeps.split())


def test_in_a_sweep_fit_takes_the_tasks_settings_and_a_folder_inside_its_own(monkeypatch, tmp_path):
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "2")
    monkeypatch.setenv(job.SWEEP, json.dumps(own_settings(["train.lr=0.5,0.25", "train.seed=7,8"])))
    run = api.fit(Line, some_rows(), tmp_path, {"train.lr": 1})
    assert (run.path, run.config.train.lr, run.config.train.seed) == (tmp_path / "lr=0.25,seed=7", 0.25, 7)


def test_the_batch_script_never_replaces_an_edited_one(cm6, tmp_path):
    cm6("sbatch", "--out", script := tmp_path / "train.sbatch")
    cm6("sbatch", "--out", script)
    script.write_text(edited := script.read_text().replace("gpu:2", "gpu:4"))
    assert "exists already" in cm6("sbatch", "--out", script, status=2)
    assert script.read_text() == edited != edited.replace("gpu:4", "")
