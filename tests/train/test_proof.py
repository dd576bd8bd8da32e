"""Whatever changes under a run, its result is right, refused or marked inexact."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.job import CHECKOUT, wait_for
from cm6.data import gate
from cm6.errors import RunFailure, UserError
from cm6.feed import prefetch
from cm6.run.trainer import Trainer
from tests.api.conftest import TASKS
from tests.api.tasks import some_arrays
from tests.harness import Run, contents


@pytest.fixture
def own(tmp_path):
    """A run of a task whose source may be edited, and whose output layer starts at zero."""
    from cm6 import prepare_arrays

    prepare_arrays(some_arrays(50), tmp_path / "arrays", passes=3)
    source = TASKS.read_text().replace(
        "nn.Linear(hidden, 4))", "nn.Linear(hidden, 4))\n        self.net[3].weight.data *= 0"
    )
    (tmp_path / "mine.py").write_text(source)
    return lambda name: Run(tmp_path / name, tmp_path / "arrays", (f"model.kind={tmp_path / 'mine.py'}:Plain",))


def edit(run, old, new):
    path = run.path.with_name("mine.py")
    path.write_text(path.read_text().replace(old, new))


def test_an_edit_that_changes_the_arithmetic_is_refused_or_marked(own, cm6):
    run = own("run").train("run.stop_after_step=5")
    before = contents(run.path)
    edit(run, "nn.GELU()", "nn.GELU('tanh')")
    with pytest.raises(UserError, match=r"step 6 gives other losses.*the sha256 of mine\.py is"):
        run.train()
    assert contents(run.path) == before
    run.train("run.allow_inexact=true", "run.stop_after_step=7").train()
    assert (run.report["exact"], run.report["inexact"]) == (False, ["arithmetic"])
    assert "not exact: it had more than one arithmetic" in cm6("verify", run.path, "--full", "--trust-code", status=1)


def test_an_edit_that_changes_nothing_is_let_through(own):
    straight, run = own("straight").train(), own("run").train("run.stop_after_step=1")
    edit(run, "import cm6", "import cm6  # a remark")
    assert run.train("run.stop_after_step=5").train().result == straight.result


@pytest.mark.parametrize("variable", ["MKL_CBWR=COMPATIBLE", "OMP_THREAD_LIMIT=1"])
@pytest.mark.slow
def test_a_resume_under_another_variable_is_right_or_refused(new_run, variable):
    name, value = variable.split("=")
    settings = "train.threads=2", "model.width=128", "train.lanes=1", "train.micro_batch=16", "train.max_steps=5"
    run = new_run(*settings).train("run.stop_after_step=4")
    command = [sys.executable, CHECKOUT / "train.py", *run.arguments()]
    done = subprocess.run(command, env=os.environ | {name: value}, capture_output=True, text=True)
    if done.returncode:
        assert f"{name} is not set in the run and {value} now" in done.stderr
    assert run.train().result == new_run(*settings).train().result


def before_step(monkeypatch, actions):
    """Between two steps, and with nothing gathered ahead."""
    advance = Trainer.advance

    def planted(trainer, *arguments, **options):
        actions.pop(trainer.step + 1, lambda: None)()
        advance(trainer, *arguments, **options)

    monkeypatch.setattr(Trainer, "advance", planted)
    monkeypatch.setattr(prefetch, "_JOBS_AHEAD", 0)
    monkeypatch.setattr(prefetch, "_JOB_STEPS", 1)


@pytest.mark.parametrize("small", [True, False], ids=["small", "large"])
@pytest.mark.parametrize("back_at", [9, None], ids=["for a moment", "for good"])
def test_rows_that_change_under_a_run_reach_no_checkpoint(own_data, reference, tmp_path, monkeypatch, back_at, small):
    run, path = Run(tmp_path / "run", own_data), own_data / "x.npy"
    right = path.read_bytes()

    def change():
        np.load(path, mmap_mode="r+")[:, 69] = 220

    def put_back():
        with path.open("r+b") as file:
            file.write(right)

    if not small:
        monkeypatch.setattr(gate, "_SMALL", 0)
    before_step(monkeypatch, {7: lambda: (wait_for(run.checkpoint(5).exists, "a save"), change()), back_at: put_back})
    with pytest.raises(RunFailure, match="was changed or cut short while the run was reading it"):
        run.train()
    assert (run.state[0], run.checkpoint_steps()) == ("failed", [0, 5])
    put_back()
    assert run.train().result == reference.result


def test_files_that_are_only_touched_or_removed_stop_nothing(own_data, reference, tmp_path, monkeypatch):
    before_step(monkeypatch, {2: (own_data / "x.npy").touch, 3: lambda: shutil.rmtree(own_data)})
    assert Run(tmp_path / "run", own_data).train().result == reference.result


def test_a_file_cut_short_under_a_run_is_named_and_the_run_resumes(own_data, reference, tmp_path):
    run, path = Run(tmp_path / "run", own_data), own_data / "x.npy"
    right = path.read_bytes()
    with run.start(fault=["hold", 7, str(tmp_path / "go")]) as job:
        wait_for((tmp_path / "held").exists, "the hold")
        path.write_bytes(b"")
        (tmp_path / "go").touch()
        assert job.wait() == 1
        assert f"cm6: error: {path} was changed or cut short" in job.output
    assert f"{path} was changed or cut short" in run.read_status()["reason"]
    path.write_bytes(right)
    assert run.train().result == reference.result


@pytest.mark.parametrize("emptied", [False, True], ids=["removed", "emptied"])
def test_a_suspended_launch_writes_nothing_into_the_run_that_took_its_place(light, tmp_path, emptied):
    with light.start(fault=["hold", 7, str(tmp_path / "go")]) as job:
        wait_for((tmp_path / "held").exists, "the hold")
        if emptied:
            for part in list(light.path.iterdir()):
                part.rename(tmp_path / part.name)
        else:
            shutil.rmtree(light.path)
        theirs = contents(light.train("train.seed=1", "run.stop_after_step=2").path)
        (tmp_path / "go").touch()
        assert job.wait() == 1
        assert "is no longer the folder that this launch locked" in job.output
    assert contents(light.path) == theirs
