"""Signals, the stop file, the lock, dead workers and the deadline, with real processes where it matters."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from benchmarks.job import CHECKOUT, is_alive, wait_for
from benchmarks.soak import soak
from cm6.errors import UserError
from tests.harness import DEVICES, STEPS, contents, two_nodes


@pytest.mark.parametrize(("name", "rank", "times"), [("SIGTERM", 1, 1), ("SIGINT", None, 3), ("SIGUSR1", 0, 2)])
def test_a_signal_to_one_rank_or_to_all_pauses_them_at_one_step(light, light_reference, name, rank, times):
    light.torchrun(fault=["send", name, 7, rank, times])
    assert light.read_status() == {"state": "paused", "step": 7, "cursor": 7 * 16, "reason": f"received {name}"}
    assert light.train().result == light_reference.result


def test_a_live_run_keeps_a_second_launch_out_and_obeys_the_stop_file(light, light_reference, tmp_path):
    with light.start(fault=["hold", 8, str(tmp_path / "gate")]) as job:
        light.wait_for_step(5)
        with pytest.raises(UserError, match="Another launch is training"):
            light.train()
        light.stop_file.touch()
        (tmp_path / "gate").touch()
        assert job.wait() == 0, job.output
    assert light.read_status()["reason"] == "found the stop file"
    assert light.train().result == light_reference.result


def test_workers_die_with_their_launcher_and_leave_no_lock(light, light_reference, tmp_path):
    with light.start(fault=["hold", 8, str(tmp_path / "never")], cold=True) as job:
        light.wait_for_step(5)
        workers = job.workers().values()
        assert [is_alive(pid) for pid in workers] == [True, True]
        job.launcher.send_signal(signal.SIGKILL)
        wait_for(lambda: not any(map(is_alive, workers)), "the workers to die", seconds=30)
    assert light.train().result == light_reference.result


def test_a_closed_terminal_pauses_the_run(light, light_reference, tmp_path):
    """The hang-up comes when the output already has nowhere to go."""
    environment = os.environ | {"FAULT": json.dumps(["hold", 8, str(tmp_path / "gate")])}
    command = ["env", "--default-signal=HUP", sys.executable, CHECKOUT / "tests/faults.py", *light.arguments()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as trainer:
        light.wait_for_step(5)
        trainer.stdout.close()
        trainer.send_signal(signal.SIGHUP)
        (tmp_path / "gate").touch()
    assert (trainer.returncode, light.read_status()["reason"]) == (0, "received SIGHUP")
    assert light.train().result == light_reference.result


@pytest.mark.parametrize("device", DEVICES)
def test_when_one_rank_fails_all_exit_and_the_status_says_why(new_light, device):
    run = new_light(f"run.device={device}")
    with run.start(fault=["crash", 8, 1]) as job:
        assert job.wait() == 1  # Its own limit is half of run.timeout_minutes.
    assert run.read_status()["state"] == "failed"
    assert run.read_status()["reason"] == "Rank 1 failed: ZeroDivisionError: division by zero"
    assert run.train().result == new_light(f"run.device={device}").train().result


@pytest.mark.parametrize("rank", [0, 1])
def test_a_killed_worker_is_recorded(light, rank):
    with light.start(fault=["send", "SIGKILL", 8, rank]) as job:
        assert job.wait() == 1
    assert light.read_status()["state"] == "failed"
    assert f"Rank {1 - rank} lost contact" in light.read_status()["reason"]


def test_max_restarts_recovers_from_a_killed_worker(light, light_reference, tmp_path):
    fault = ["die_once", 13, 1, str(tmp_path / "died")]
    with light.start(fault=fault, flags=["--standalone", "--max-restarts=1"]) as job:
        assert job.wait() == 0, job.output
        assert "Resuming after step 10" in job.output
    assert light.result == light_reference.result


def test_two_nodes_on_loopback_recover_and_match_one_process(light, light_reference, tmp_path):
    """Only the node whose worker died counts a restart."""
    flags = [*two_nodes(), "--max-restarts=2"]
    node = {"flags": flags, "processes": 1, "fault": ["die_once", 13, 1, str(tmp_path / "died")]}
    with light.start(**node) as first, light.start(**node) as second:
        assert (first.wait(), second.wait()) == (0, 0), first.output + second.output
        assert "Resuming after step" in first.output + second.output
    assert light.result == light_reference.result


@pytest.mark.soak
def test_a_short_soak_of_kills_changes_nothing(tmp_path):
    assert soak(tmp_path, kills=3, seed=1, cold=True)["kills"] == 3


def test_a_duration_is_fixed_at_the_first_launch_and_can_pass_in_the_queue(new_light):
    run = new_light("run.deadline=1:30:00").train("run.stop_after_step=4", clock=lambda: 1000.0)
    assert run.train("run.stop_after_step=6", "run.deadline=90m", clock=lambda: 6399.0).state == ("paused", 6)
    assert run.newest()["deadline"] == 6400.0
    assert run.train(clock=lambda: 6400.0).state == ("deadline", 6)
    assert run.newest()["terminal"] is True
    assert (run.report["ended"], run.report["exposures"]["cursor"]) == ("deadline", 6 * 16)


def test_a_deadline_that_has_passed_before_the_first_step_ends_the_run(light):
    assert light.train("run.deadline=2001-01-01T00:00").state == ("deadline", 0)
    assert light.report["exposures"]["decision_exposures"] == 0


def test_one_ranks_clock_ends_the_run_for_all(light):
    assert light.torchrun("run.deadline=1h", fault=["late_clock", 9, 1]).state == ("deadline", 9)


@pytest.mark.parametrize(("first", "second"), [("1h", "2h"), ("1h", ""), ("", "1h")])
def test_a_changed_deadline_is_refused(light, first, second):
    light.train(f"run.deadline={first}", "run.stop_after_step=2")
    with pytest.raises(UserError, match=r"run\.deadline was"):
        light.train(f"run.deadline={second}")


def test_stop_after_step_is_ignored_once_reached(new_light):
    run = new_light("run.stop_after_step=4")
    assert [run.train().state for _ in range(2)] == [("paused", 4), ("finished", STEPS)]


def test_launching_an_ended_run_changes_no_file(light, capsys):
    before = contents(light.train().path)
    light.train(clock=lambda: time.time() + 1e6)
    assert "has ended" in capsys.readouterr().out
    assert contents(light.path) == before
