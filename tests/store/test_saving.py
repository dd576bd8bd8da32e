"""A save that is killed, fails or would hold a non-finite value loses nothing that was saved before."""

import errno
import itertools
import os
import pathlib
import signal
import subprocess
import sys
import threading

import pytest

from benchmarks.job import CHECKOUT
from benchmarks.warm import WARM
from cm6 import files
from cm6.chess.model.board import BoardTask
from cm6.data.opening import open_curriculum
from cm6.errors import RunFailure
from cm6.run import checkpoint_writer
from cm6.run.trainer import Trainer
from cm6.step.train_step import TrainStep
from cm6.store.checkpoint import read_checkpoint
from cm6.store.nested import content_hash
from tests.harness import STEPS


def train_until_killed(run, name, stage):
    """SIGKILL this process at one stage of writing the file `name`, or of deleting it."""
    sync, replace, unlink = files.sync, pathlib.Path.replace, pathlib.Path.unlink
    renamed = threading.local()

    def kill_if(now, path):
        if stage == now and name in path.name:
            os.kill(os.getpid(), signal.SIGKILL)

    def planted_sync(path):
        if path.is_dir():
            sync(path)
            kill_if("durable", getattr(renamed, "path", path))
            return
        if stage == "half written" and name in path.name:
            os.truncate(path, path.stat().st_size // 2)
        kill_if("half written", path)
        kill_if("written", path)
        sync(path)
        kill_if("synced", path)

    def planted_replace(path, target):
        renamed.path = replace(path, target)
        kill_if("renamed", target)

    def planted_unlink(path, missing_ok=False):
        unlink(path, missing_ok)
        if path.name == name:
            kill_if("deleted", path)

    files.sync, pathlib.Path.replace, pathlib.Path.unlink = planted_sync, planted_replace, planted_unlink
    run.train()


STAGES = ("half written", "written", "synced", "renamed", "durable")


@pytest.mark.parametrize(
    ("name", "stage"),
    [
        *itertools.product(["step-00000010.pt", f"step-{STEPS:08d}.pt"], STAGES),
        *itertools.product(
            [
                "identity.json",
                "config.yaml",
                "step-00000000.pt",
                "final_state.npz",
                "training_results.json",
                "status.json",
            ],
            ["half written", "renamed"],
        ),
        ("step-00000005.pt", "deleted"),
    ],
)
def test_a_kill_at_any_stage_of_a_save_changes_nothing(new_light, light_reference, name, stage, capsys):
    run = new_light("run.keep_last=1")
    process = WARM.Process(target=train_until_killed, args=(run, name, stage))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert run.train().result == light_reference.result
    assert run.state == ("finished", STEPS)
    assert "WARNING" not in capsys.readouterr().err
    assert not list(run.path.rglob("*.partial"))


def test_a_file_is_synced_before_its_rename_and_its_folder_after(tmp_path, monkeypatch):
    synced = []

    def fsync(descriptor):
        synced.append((os.path.isdir(descriptor), (tmp_path / "file").exists(), os.fstat(descriptor).st_size))  # noqa: PTH112

    monkeypatch.setattr(os, "fsync", fsync)
    with files.atomic_write(tmp_path / "file") as file:
        file.write(b"12345")
    assert synced[0] == (False, False, 5)
    assert synced[1][:2] == (True, True)


def test_a_slow_save_holds_its_own_step_while_training_goes_on(light, light_reference, monkeypatch):
    write, advance, moved_on = checkpoint_writer.write_checkpoint, Trainer.advance, threading.Event()

    def slow_write(path, checkpoint, *rest):
        assert checkpoint["step"] != 5 or moved_on.wait(60)
        write(path, checkpoint, *rest)

    def watched_advance(trainer, batch, **options):
        advance(trainer, batch, **options)
        if trainer.step == 9:
            moved_on.set()

    monkeypatch.setattr(checkpoint_writer, "write_checkpoint", slow_write)
    monkeypatch.setattr(Trainer, "advance", watched_advance)
    light.train()
    assert content_hash(read_checkpoint(light.checkpoint(5))) == content_hash(
        read_checkpoint(light_reference.checkpoint(5))
    )


def test_the_last_few_checkpoints_and_the_milestones_are_kept(light):
    light.train("run.checkpoint_every=2", "run.keep_last=2", "run.keep_every=9", "run.keep_steps=3,5")
    assert light.checkpoint_steps() == [0, 3, 5, 9, 18, 22, 23]


def test_checkpoints_can_go_by_minutes(light):
    seconds = itertools.count(step=10)  # for each reading, of which there is one a step
    light.train("run.checkpoint_every=", "run.checkpoint_minutes=1", clock=lambda: next(seconds))
    assert light.checkpoint_steps() == [0, 5, 11, 17, 23]


def test_a_failed_fsync_deletes_no_older_checkpoint(new_light, light_reference, monkeypatch):
    def failing(path):
        if "step-00000010" in path.name:
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    run = new_light("run.keep_last=1")
    with monkeypatch.context() as patch:
        patch.setattr(files, "sync", failing)
        with pytest.raises(RunFailure, match="Input/output error"):
            run.train()
    assert sorted(run.path.glob("checkpoints/*.pt*")) == [run.checkpoint(0), run.checkpoint(5)]
    assert run.train().result == light_reference.result


def test_a_write_that_the_kernel_refuses_stops_both_ranks_cleanly(light, light_reference):
    with light.start(fault=["full_disk", 7]) as job:
        assert job.wait() == 1
    assert light.state[0] == "failed"
    assert "step-00000010.pt: File too large. The earlier checkpoints are intact" in light.read_status()["reason"]
    assert light.checkpoint_steps() == [0, 5]
    assert light.train().result == light_reference.result


def test_a_disk_that_really_fills_up_costs_only_the_unsaved_steps(light, light_reference, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    size = int(2.5 * light_reference.checkpoint(5).stat().st_size)
    private = ["unshare", "--map-root-user", "--mount", "bash", "-c"]
    mount = f'mount -t tmpfs -o size={size} tmpfs "$DISK"'
    environment = os.environ | {"DISK": str(disk), "RUN": str(light.path)}
    if subprocess.run([*private, mount], env=environment).returncode:
        pytest.skip("needs a mount namespace for a small disk")
    script = f'{mount}; "$@" --run-dir "$DISK"; code=$?; cp -r "$DISK" "$RUN"; exit $code'
    trainer = [sys.executable, CHECKOUT / "train.py", *light.arguments()]
    done = subprocess.run([*private, script, "-", *trainer], env=environment, capture_output=True, text=True)
    assert done.returncode == 1
    assert "No space left on device" in done.stderr
    assert "Traceback" not in done.stderr
    assert light.checkpoint_steps()[:2] == [0, 5]
    assert light.train().result == light_reference.result


def test_a_non_finite_loss_names_its_step_and_state_and_reaches_no_checkpoint(run, data, monkeypatch):
    predict, calls = BoardTask.predict, itertools.count()

    def poisoned(model, h, x):
        logits = predict(model, h, x)
        if run.checkpoint_steps() and next(calls) == 2 * 7 + 1:  # after the first checks: step 8, lane 1
            logits[2] = logits[2] * float("nan")
        return logits

    monkeypatch.setattr(BoardTask, "predict", poisoned)
    state = open_curriculum(data).schedule["record"][7 * 16 + 8 + 2]
    with pytest.raises(RunFailure, match=rf"loss is not finite at step 8, on samples {state}\. "):
        run.train("run.log_every=1000")
    assert (run.state, run.checkpoint_steps()) == (("failed", 5), [0, 5])


def test_a_non_finite_gradient_in_the_last_step_gives_no_result(run, monkeypatch):
    def poisoned(train_step, batch, midway=None):
        def spoil():
            if batch.step == STEPS:
                train_step.state.task.squares.grad[0, 0] = float("inf")
            midway()

        return take(train_step, batch, spoil)

    take = TrainStep.__call__
    monkeypatch.setattr(TrainStep, "__call__", poisoned)
    with pytest.raises(RunFailure, match=f"gradient is not finite at step {STEPS}"):
        run.train()
    assert (run.checkpoint_steps()[-1], run.final_state.exists()) == (20, False)
