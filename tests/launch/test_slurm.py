"""launch/*.sbatch, unchanged, on a real SLURM. cluster.sh starts one; CM6_TEST_SLURM_CONF names its slurm.conf.

The variable is not SLURM's own, so that the tests on a login node submit nothing to the real cluster.
"""

import os
import subprocess
import sys
import time

import pytest

from benchmarks.job import CHECKOUT, wait_for
from tests.harness import Run

CONF = os.environ.get("CM6_TEST_SLURM_CONF")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CONF, reason="needs a test SLURM: see tests/launch/cluster.sh")]

# Long enough to be interrupted from outside: 90 steps with a save after each.
SLOW = ("train.micro_batch=1", "run.checkpoint_every=1", "run.keep_last=2", "model.layers=2")


def slurm(*command, cwd=None, **variables):
    environment = os.environ | {"SLURM_CONF": CONF, "PYTHON": sys.executable, "RENDEZVOUS_HOST": "127.0.0.1"}
    return subprocess.check_output(command, env=environment | variables, cwd=cwd, text=True).strip()


class BatchJob:
    def __init__(self, run, *flags, **variables):
        self.run, folder = run, run.path.parent
        script = CHECKOUT / "launch/train.sbatch"
        self.id = slurm("sbatch", "--parsable", *flags, script, *run.arguments(), cwd=folder, **variables)
        self.log = folder / f"slurm-{self.id}.out"

    def field(self, name):
        return slurm("squeue", "--noheader", "--states=all", f"--jobs={self.id}", f"--Format={name}")

    def warn(self):
        slurm("scancel", "--batch", "--signal=USR1", self.id)

    def wait_for_requeue(self, count):
        wait_for(lambda: (self.field("RestartCnt"), self.field("State")) == (str(count), "PENDING"), "a requeue")
        time.sleep(2)  # SLURM takes a start in the second of the requeue for the old job, and kills it.
        slurm("scontrol", "update", f"job={self.id}", "StartTime=now")

    def wait(self):
        """The final state, and the number of requeues."""
        wait_for(lambda: self.field("State") in ("COMPLETED", "FAILED", "CANCELLED"), "the job to end", pause=0.2)
        return self.field("State"), int(self.field("RestartCnt"))


@pytest.fixture(scope="module")
def straight(data, tmp_path_factory):
    return Run(tmp_path_factory.mktemp("slurm") / "straight", data, SLOW).train("run.checkpoint_every=")


@pytest.fixture
def run(own_data, tmp_path):
    folder = tmp_path / "a folder with spaces"
    folder.mkdir()
    yield Run(folder / "my run's $name", own_data.rename(folder / "my data"), SLOW)
    slurm("scancel", "--partition=gpu")


def test_two_requeues_end_as_a_straight_run_does(run, straight):
    job = BatchJob(run)
    for count in (1, 2):
        run.wait_for_step(run.state[1] + 2 if count > 1 else 2)
        job.warn()
        if count == 2:  # One more warning, after the save and before the workers have exited, changes nothing.
            wait_for(lambda: run.state[0] == "paused" and not run.stop_file.exists(), "the pause")
            job.warn()
        job.wait_for_requeue(count)
        assert run.state[0] == "paused"
    assert job.wait() == ("COMPLETED", 2), job.log.read_text()
    assert job.log.read_text().count("Resuming after step") == 2
    assert run.result == straight.result


def test_two_nodes_requeue_and_end_as_one_process_does(run, straight):
    job = BatchJob(run, "--nodes=2", "--gres=gpu:1", "--ntasks-per-node=2")  # still one torchrun for each
    run.wait_for_step(2)
    job.warn()
    job.wait_for_requeue(1)
    assert job.wait() == ("COMPLETED", 1), job.log.read_text()
    assert "on 2 process" in job.log.read_text()
    assert run.result == straight.result


@pytest.mark.parametrize("flags", ["--nodes=1", "--nodes=2 --gres=gpu:1"])
def test_scancel_saves_and_stays_cancelled(run, straight, flags):
    job = BatchJob(run, *flags.split())
    run.wait_for_step(2)
    slurm("scancel", job.id)
    assert job.wait() == ("CANCELLED", 0)
    assert run.read_status()["reason"] in ("received SIGTERM", "found the stop file")
    assert run.train("run.checkpoint_every=").result == straight.result


@pytest.mark.parametrize(("flags", "warned"), [("--nodes=1", False), ("--nodes=2 --gres=gpu:1", True)])
def test_sigterm_to_the_batch_shell_alone_saves_and_never_requeues(run, straight, flags, warned):
    """That is all that scancel sends where jobs are tracked with cgroups."""
    job = BatchJob(run, *flags.split())
    run.wait_for_step(2)
    slurm("scancel", "--batch", "--signal=TERM", job.id)
    if warned:
        job.warn()
    assert job.wait() == ("COMPLETED", 0)
    assert (run.state[0], run.read_status()["reason"]) == ("paused", "found the stop file")
    assert not run.stop_file.exists()
    assert run.train("run.checkpoint_every=").result == straight.result


def test_slurms_own_warning_during_start_up_requeues_up_to_the_cap(run):
    """A time limit inside the warning's lead makes SLURM send it at its first chance."""
    run = Run(run.path, run.data, (*SLOW, "model.width=512", "model.layers=12", "run.checkpoint_every="))
    job = BatchJob(run, "--time=2", MAX_REQUEUES="0")
    assert job.wait() == ("FAILED", 0)
    assert "paused after 0 requeues" in job.log.read_text()
    assert run.read_status()["reason"] == "found the stop file"


def test_the_warning_to_an_arrays_last_task_requeues_it_alone(run):
    """That task has the id of the whole array."""
    folder, script = run.path.parent, CHECKOUT / "launch/train.sbatch"
    sweep = folder / "sweep.sh"
    sweep.write_text(f'#!/bin/bash\n((SLURM_ARRAY_TASK_ID == 2)) && exec bash "{script}" "$@"\nsleep 100\n')
    array = slurm("sbatch", "--parsable", "--array=0-2", "--requeue", sweep, *run.arguments(), cwd=folder)

    def tasks():
        lines = slurm(
            "squeue", "--noheader", "--states=all", "--array", "--Format=ArrayJobID,ArrayTaskID,RestartCnt,State"
        )
        return sorted(line.split()[1:] for line in lines.splitlines() if line.split()[0] == array)

    run.wait_for_step(2)
    slurm("scancel", f"{array}_0")
    slurm("scancel", "--batch", "--signal=USR1", f"{array}_2")
    wait_for(lambda: tasks()[2] == ["2", "1", "PENDING"], "the requeue", pause=0.2)
    assert tasks()[:2] == [["0", "0", "CANCELLED"], ["1", "0", "RUNNING"]]


def test_a_launch_that_fails_is_not_requeued_even_if_warned(run):
    run.train("run.stop_after_step=2", "train.seed=1")
    run.stop_file.touch()
    job = BatchJob(Run(run.path, run.data, (*run.settings, "train.seed=0")))
    wait_for(lambda: not run.stop_file.exists(), "the script to clear the stale stop file")
    wait_for(lambda: job.warn() or run.stop_file.exists(), "the warning", pause=0.2)
    assert job.wait() == ("FAILED", 0)
    assert "train.seed is 1 in the run and 0 now" in job.log.read_text()
    assert not run.stop_file.exists()


def test_an_array_prepares_shards_and_the_rerun_of_a_failed_one_joins_them(cm6, games, tmp_path):
    out, python = tmp_path / "a month", tmp_path / "python"
    python.write_text(f'#!/bin/sh\n[ "$SLURM_ARRAY_TASK_ID" = 2 ] && exit 1\nexec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    job = CHECKOUT / "launch/prepare.sbatch", "2", out, "--layout=v2", "--source0", games / "games.pgn"
    with pytest.raises(subprocess.CalledProcessError):
        slurm("sbatch", "--wait", "--array=1-2", *job, cwd=tmp_path, PYTHON=str(python))
    assert sorted(path.name[:6] for path in out.iterdir()) == ["dealt-", "shard-"]
    slurm("sbatch", "--wait", "--array=2", *job, cwd=tmp_path)
    assert sorted(path.name for path in out.glob("[a-z]*")) == ["all", "shard-1", "shard-2"]
    assert cm6("audit", out / "all", "--json")["status"] == "PASS"
    assert sum(cm6("inspect", out / f"shard-{n}", "--json")["preparation"]["games_used"] for n in (1, 2)) == 30
