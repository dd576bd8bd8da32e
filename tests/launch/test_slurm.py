"""launch/*.sbatch, unchanged, on a real SLURM. cluster.sh starts one; CM6_TEST_SLURM_CONF names its slurm.conf.

The variable is not SLURM's own, so that the tests on a login node submit nothing to the real cluster.
"""

import copy
import os
import re
import shutil
import socket
import subprocess
import sys
import time

import pytest

from benchmarks.job import CHECKOUT, wait_for
from cm6 import Run as Opened
from tests.harness import Run

CONF = os.environ.get("CM6_TEST_SLURM_CONF")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CONF, reason="needs a test SLURM: see tests/launch/cluster.sh")]

# Long enough to be interrupted from outside: 90 steps with a save after each.
SLOW = ("train.micro_batch=1", "run.checkpoint_every=1", "run.keep_last=2", "model.layers=2")


def slurm(*command, cwd=None, **variables):
    environment = os.environ | {"SLURM_CONF": CONF, "PYTHON": sys.executable, "RENDEZVOUS_HOST": "127.0.0.1"}
    return subprocess.check_output(command, env=environment | variables, cwd=cwd, text=True).strip()


class BatchJob:
    def __init__(self, run, *flags, arguments=None, script=CHECKOUT / "launch/train.sbatch", **variables):
        self.folder, arguments = run.path.parent, arguments or run.arguments()
        self.id = slurm("sbatch", "--parsable", *flags, script, *arguments, cwd=self.folder, **variables)

    @property
    def log(self):
        return self.folder / f"slurm-{self.id}.out"

    def task(self, number):
        """Of an array."""
        task = copy.copy(self)
        task.id = f"{self.id}_{number}"
        return task

    def field(self, name):
        return slurm("squeue", "--noheader", "--states=all", "--array", f"--jobs={self.id}", f"--Format={name}")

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
            wait_for(lambda: run.state[0] == "paused", "the pause")
            job.warn()
        job.wait_for_requeue(count)
        assert run.state[0] == "paused"
    assert job.wait() == ("COMPLETED", 2), job.log.read_text()
    log = job.log.read_text()
    assert (log.count("Resuming after step"), log.count(f"starts on {socket.gethostname()}")) == (2, 3)
    assert all(re.match(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d  |slurmstepd", line) for line in log.splitlines()), log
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
    assert run.read_status()["reason"] in ("received SIGTERM", "the job is about to end")
    assert "Traceback" not in (log := job.log.read_text())
    assert len(log.partition("the job is being stopped")[2].splitlines()) < 8, log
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
    assert (run.state[0], run.read_status()["reason"]) == ("paused", "the job is about to end")
    assert run.train("run.checkpoint_every=").result == straight.result


def test_requeues_end_at_their_cap(run):
    job = BatchJob(run, MAX_REQUEUES="0")
    run.wait_for_step(2)
    job.warn()
    assert job.wait() == ("FAILED", 0)
    assert "paused after 0 requeues" in job.log.read_text()


def test_a_job_whose_warning_comes_at_once_still_does_its_work(run, straight):
    job = BatchJob(run, "--time=5")
    run.wait_for_step(2)
    job.warn()  # SLURM's own comes at any time in the first 30 seconds.
    assert job.wait() == ("COMPLETED", 0)
    assert run.result == straight.result


def test_a_launch_that_can_do_no_work_says_so_and_fails(run):
    job = BatchJob(run)
    wait_for(lambda: job.log.exists() and "starts on" in job.log.read_text(), "the job to start")
    job.warn()
    assert job.wait() == ("FAILED", 0)
    assert "had to pause before it had done any work" in job.log.read_text()


SCRIPT = """
import sys, time
import cm6
from tests.api.tasks import Plain, some_arrays

class Slow(Plain):
    def after_step(self, step):
        time.sleep(0.05)

settings = {"train.micro_batch": 2, "run.checkpoint_every": 1}
first = cm6.fit(Slow, some_arrays(40), "first", settings | {"run.stop_after_step": 3})
second = cm6.fit(Slow, some_arrays(40), "second", settings, passes=8)
print("done with", sys.argv[1:], first.status["step"], second.status["step"])
"""


@pytest.fixture
def script(run, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT))
    (path := run.path.with_name("my script.py")).write_text(SCRIPT)
    return path


def test_a_script_carries_on_in_its_second_fit_under_the_batch_script_that_cm6_writes(cm6, run, script):
    cm6("sbatch", "--out", written := script.with_name("train.sbatch"))
    job = BatchJob(run, "--gres=none", arguments=[script.name, "--log", "a b", "--sweep"], script=written)
    Run(script.with_name("second"), None).wait_for_step(2)
    job.warn()
    job.wait_for_requeue(1)
    assert job.wait() == ("COMPLETED", 1), job.log.read_text()
    assert job.log.read_text().count("done with ['--log', 'a b', '--sweep'] 3 80") == 2  # one for each rank
    assert Opened(script.with_name("second")).results["exact"]


def test_each_task_of_a_sweep_has_its_setting_and_folder_and_is_cancelled_or_requeued_alone(cm6, run, script):
    """The last task has the id of the whole array."""
    arguments = ["--sweep", "train.lr=0.1,0.01,1e-3", script.name]
    array = BatchJob(run, "--array=0-2", "--gres=none", arguments=arguments, PROCESSES="1")
    runs = [Run(script.with_name("second") / f"lr={lr}", None) for lr in ("0.1", "0.01", "1e-3")]
    runs[0].wait_for_step(2)
    slurm("scancel", array.task(0).id)
    runs[2].wait_for_step(2)
    array.task(2).warn()
    array.task(2).wait_for_requeue(1)
    assert [array.task(number).wait() for number in range(3)] == [("CANCELLED", 0), ("COMPLETED", 0), ("COMPLETED", 1)]
    shown = cm6("inspect", script.with_name("second"), "--json")["runs"]
    states = {one["settings"]["train.lr"]: one["status"]["state"] for one in shown}
    assert states == {0.1: "paused", 0.01: "finished", 0.001: "finished"}


def test_a_branchs_config_needs_no_run_dir(cm6, run, straight):
    cm6("branch", straight.path, "--set=train.max_steps=30", "--out", run.path)
    assert BatchJob(run, arguments=["--config", run.config]).wait() == ("COMPLETED", 0)
    assert run.state == ("finished", 30)


def test_blame_saves_its_work_for_a_requeue_and_prints_its_answer_without_times(cm6, run, tmp_path):
    blame = "blame", run.train().path, "--check=0", "--csv"
    answer, log = tmp_path / "answer.csv", tmp_path / "log"
    job = BatchJob(run, f"--output={answer}", f"--error={log}", arguments=["cm6", *blame])
    wait_for(lambda: log.exists() and "blame will take" in log.read_text(), "blame to begin")
    job.warn()
    job.wait_for_requeue(1)
    assert job.wait() == ("COMPLETED", 1), log.read_text()
    shutil.rmtree(run.path / "blame")
    assert answer.read_text() == cm6(*blame)


def test_a_launch_that_fails_is_not_requeued_even_if_warned(run):
    run.train("run.stop_after_step=2", "train.seed=1")
    job = BatchJob(Run(run.path, run.data, (*run.settings, "train.seed=0")))
    wait_for(lambda: job.log.exists() and "starts on" in job.log.read_text(), "the job to start")
    job.warn()
    assert job.wait() == ("FAILED", 0)
    assert "train.seed is 1 in the run and 0 now" in job.log.read_text()
    assert "Traceback" not in job.log.read_text()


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
