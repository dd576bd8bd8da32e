"""What happens before the first step: the command line, the gate, staging, --check and train.init_from."""

import json
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

from benchmarks.job import CHECKOUT
from benchmarks.warm import OlderWarmJob, WarmJob
from cm6 import prepare_arrays
from cm6.config.loading import read_request
from cm6.errors import RunFailure, UserError
from cm6.run.launch import launch
from cm6.step.train_step import TrainStep
from cm6.train.dry_run import check
from tests.api.tasks import some_arrays
from tests.harness import DEVICES, STEPS, Run, contents, flip_bit


def python(*arguments):
    return subprocess.run([sys.executable, CHECKOUT / "train.py", *arguments], capture_output=True, text=True)


def test_the_older_launcher_works_too(light, light_reference):
    with OlderWarmJob([*light.arguments(), "--local_rank=0"], processes=1) as job:  # It adds the other spelling itself.
        assert job.wait() == 0, job.output
    assert light.result == light_reference.result


def test_plain_python_is_one_process(run, reference):
    done = python(*run.arguments())
    assert done.returncode == 0, done.stderr
    assert "on 1 process" in done.stdout
    assert "ETA" in done.stdout
    assert run.result == reference.result


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--set", "train.lrr=1"], "Did you mean train.lr?"), (["--confg", "tiny"], "unrecognized arguments")],
)
def test_a_mistake_exits_2_with_one_line(arguments, message):
    done = python(*arguments)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert message in done.stderr


def test_under_torchrun_a_mistake_is_told_once(light):
    with light.start("train.lanes=1") as job:
        assert job.wait() == 1
        assert job.output.count("cm6: error: train.lanes is 1, which 2 processes can't share evenly") == 1
    assert not light.path.exists()


@pytest.mark.parametrize("name", ["schedule.bin", "x.npy", "ties.npy", "val_y.npy"])
def test_a_changed_file_of_the_curriculum_is_refused_and_costs_nothing(own_data, tmp_path, reference, name):
    run = Run(tmp_path / "run", own_data).train("run.stop_after_step=4")
    before = contents(run.path)
    flip_bit(own_data / name)
    with pytest.raises(UserError, match=f"{name} has changed"):
        run.train()
    assert contents(run.path) == before
    flip_bit(own_data / name)
    assert run.train().result == reference.result


def test_a_users_own_config_in_the_run_folder_is_not_overwritten(light):
    light.path.mkdir()
    light.config.write_text("# mine")
    with pytest.raises(UserError, match="would overwrite"):
        light.train()
    assert light.config.read_text() == "# mine"


def test_ranks_in_different_environments_need_consent_and_are_recorded(light):
    with light.start(fault=["other_version", 1]) as job:
        assert job.wait() == 1
        assert "on rank 0 and 9.9 on rank 1" in job.output
    assert light.torchrun("run.allow_inexact=true", fault=["other_version", 1]).report["inexact"] == ["cm6"]


def test_running_out_of_memory_at_the_start_is_explained_in_the_status(light, monkeypatch):
    def too_large(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory")

    light.train("run.stop_after_step=4")
    monkeypatch.setattr(TrainStep, "__init__", too_large)
    with pytest.raises(RunFailure, match="ran out of GPU memory"):
        light.train()
    assert light.state == ("failed", 4)


def test_another_curriculum_is_another_run(run, games, tmp_path, cm6):
    cm6("prepare", "chess", "--source0", games / "games.pgn", "--out", tmp_path / "other")
    run.train("run.stop_after_step=4")
    with pytest.raises(UserError, match=r"curriculum\.sha256\.schedule\.bin is"):
        run.train(f"run.data={tmp_path / 'other'}")


def test_two_ranks_stage_one_copy_and_a_damaged_copy_is_made_again(new_run, data, reference, tmp_path):
    run = new_run(f"run.stage_dir={tmp_path / 'local'}").torchrun("run.stop_after_step=6")
    (copy,) = (path for path in (tmp_path / "local").iterdir() if path.is_dir())
    made = (copy / "x.npy").stat().st_mtime_ns
    run.train("run.stop_after_step=9")
    assert (copy / "x.npy").stat().st_mtime_ns == made
    flip_bit(copy / "x.npy")
    assert run.train().result == reference.result
    assert contents(copy) == contents(data)


def test_staging_blames_a_damaged_original(own_data, tmp_path):
    flip_bit(own_data / "x.npy")
    with pytest.raises(UserError, match=f"{own_data}/x.npy has changed"):
        Run(tmp_path / "run", own_data).train(f"run.stage_dir={tmp_path / 'local'}")


def test_check_reports_time_and_memory_and_makes_no_run_folder(light):
    with WarmJob([*light.arguments(), "--check", "--json"]) as job:
        assert job.wait() == 0, job.output
        report = json.loads(job.output[job.output.index("{") :])
    assert (report["steps"], report["processes"], report["mfu"]) == (STEPS, 2, None)
    assert min(report["expected_seconds"], report["host_memory_bytes"], report["rows_per_second"]) > 0
    assert (report["bound_by"], report["host_seconds"]) == (None, None)
    assert not light.path.exists()


@pytest.mark.cuda
@pytest.mark.parametrize("slow", ["host", "GPU"])
def test_check_says_whether_the_host_or_the_gpu_bounds_the_step(run, monkeypatch, capsys, slow):
    step, delay = (
        TrainStep.__call__,
        {"host": lambda: time.sleep(0.1), "GPU": lambda: torch.cuda._sleep(4 * 10**8)}[slow],
    )
    monkeypatch.setattr(TrainStep, "__call__", lambda *arguments: (step(*arguments), delay())[0])
    check(run.request("run.device=cuda"), None, as_json=False)
    said = " ".join(capsys.readouterr().out.split())
    assert f"the step is bound by the {slow}" in said
    assert "a process will need" in said


CACHING = """
import functools, numpy, torch
from tests.api.tasks import Plain

AT_IMPORT, cached = torch.arange(3.0), functools.cache(lambda: torch.arange(4.0))

class Mine(Plain):
    def __init__(self, data):
        super().__init__(data)
        self.register_buffer("table", torch.cat([AT_IMPORT, cached(), torch.from_numpy(numpy.ones(1, "float32"))]))
"""


@pytest.mark.parametrize("device", DEVICES)
def test_counting_the_memory_leaves_a_tasks_tables_their_values(tmp_path, capsys, monkeypatch, device):
    prepare_arrays(some_arrays(40), tmp_path / "data")
    (tmp_path / "caching.py").write_text(CACHING)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "caching", raising=False)
    run = Run(tmp_path / "run", tmp_path / "data", ("model.kind=caching:Mine", f"run.device={device}"))
    check(run.request(), None, as_json=True)
    assert json.loads(capsys.readouterr().out)["estimated_bytes"]["activations"] > 0
    assert (sys.modules["caching"].AT_IMPORT.tolist(), sys.modules["caching"].cached().sum()) == ([0, 1, 2], 6)


def test_check_leaves_a_paused_run_alone_and_finds_a_changed_setting(run, capsys):
    before = contents(run.train("run.stop_after_step=4").path)
    check(run.request(), None, as_json=False)
    assert "tried 19 of the 19 steps to go" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"train\.lr is 0.003 in the run and 0.1 now"):
        check(run.request("train.lr=0.1"), None, as_json=False)
    assert contents(run.path) == before


def test_init_from_starts_at_the_parents_weights_and_records_its_hash(new_run, reference):
    child = new_run(f"train.init_from={reference.path}", "run.deadline=2001-01-01T00:00").train()
    assert child.result[0] == reference.result[0]
    assert child.report["identity"]["train"]["init_from"] == reference.report["final_state_sha256"]


def test_a_child_resumes_after_its_parent_has_gone(new_light, light_reference, tmp_path):
    parent = tmp_path / "parent.pt"
    parent.write_bytes(light_reference.checkpoint(STEPS).read_bytes())
    child = new_light(f"train.init_from={parent}").train("run.stop_after_step=4")
    parent.unlink()
    assert child.train().result == new_light(f"train.init_from={light_reference.path}").train().result
    assert child.report["metrics"]["train"]["loss"] < light_reference.report["metrics"]["train"]["loss"]


def test_a_parent_of_another_shape_is_refused(run, reference):
    with pytest.raises(UserError, match=r"model\.width is 16 in the parent and 32 here"):
        run.train(f"train.init_from={reference.path}", "model.width=32")


def test_a_fine_tune_takes_the_parents_shape_over_a_shipped_configs(run, reference, capsys):
    paths = f"run.data={run.data}", f"run.dir={run.path}", f"train.init_from={reference.path}"
    launch(read_request("chess", [*paths, "train.compile=false", "train.max_steps=1"]))
    assert run.report["identity"]["model"] == reference.report["identity"]["model"] | {"dropout": 0}
    assert "takes its parent's model.width=16" in capsys.readouterr().err


def test_the_final_state_is_plain_finite_arrays(reference):
    weights = reference.newest()["model"]
    with np.load(reference.final_state, allow_pickle=False) as arrays:
        assert list(arrays) == sorted(weights)
        assert all(np.isfinite(arrays[name]).all() and np.array_equal(arrays[name], weights[name]) for name in arrays)
