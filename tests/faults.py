"""train.py with a fault planted in it. FAULT holds a function's name and its arguments, as JSON."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import cm6
from cm6.train import main


def before_step(step, rank, action):
    from cm6.run.trainer import Trainer

    advance = Trainer.advance

    def planted(trainer, batch, **options):
        if step in (None, trainer.step + 1) and rank in (None, trainer.context.world.rank):
            action()
        advance(trainer, batch, **options)

    Trainer.advance = planted


def send(name, step, rank, times=1):
    before_step(step, rank, lambda: [os.kill(os.getpid(), signal.Signals[name]) for _ in range(times)])


def die_once(step, rank, marker):
    """Only in the first attempt, so that --max-restarts can get past it."""

    def die():
        Path(marker).touch()
        os.kill(os.getpid(), signal.SIGKILL)

    if not Path(marker).exists():
        before_step(step, rank, die)


def die_after_flushing(step):
    """The worst case for a resume: all that was done since the last checkpoint has reached the disk."""
    from cm6.run.checkpointer import Checkpointer

    check_saves = Checkpointer.check_saves

    def planted(checkpointer):
        check_saves(checkpointer)
        if checkpointer._trainer.step == step - 1 and checkpointer._trainer.context.world.leader:
            checkpointer._writer.wait()
            os.kill(os.getpid(), signal.SIGKILL)

    Checkpointer.check_saves = planted


def other_version(rank):
    if os.environ["RANK"] == str(rank):
        cm6.__version__ = "9.9"


def crash(step, rank):
    before_step(step, rank, lambda: 1 / 0)


def hold(step, gate):
    """Wait before a step until the file `gate` exists. Beside it, `held` says that the leader writes nothing more."""
    from cm6.run.checkpointer import Checkpointer

    check_saves = Checkpointer.check_saves

    def planted(checkpointer):
        check_saves(checkpointer)
        if checkpointer._trainer.step == step - 1 and checkpointer._trainer.context.world.leader:
            checkpointer._writer.wait()
            Path(gate).with_name("held").touch()

    Checkpointer.check_saves = planted

    def wait():
        while not Path(gate).exists():
            time.sleep(0.02)

    before_step(step, None, wait)


def spy(folder):
    """Write down each row that reaches the model in training, and the loss that it gets, by rank."""

    from cm6.step.train_step import TrainStep

    start = TrainStep.__init__

    def write_down(task, inputs, answer):
        if task.training:
            with Path(folder, f"rank{os.environ['RANK']}").open("a") as file:
                print(
                    json.dumps([inputs[0]["x"].tolist(), inputs[0]["y"].tolist(), answer.loss.mean(1).tolist()]),
                    file=file,
                )

    def planted(train_step, *arguments):
        start(train_step, *arguments)
        train_step.state.task.register_forward_hook(write_down)

    TrainStep.__init__ = planted


def late_clock(step, rank):
    """One rank's clock jumps a day ahead."""
    from cm6.run.stopping import StopVotes

    cast = StopVotes.cast

    def planted(votes):
        if votes._trainer.step + 1 == step and votes._trainer.context.world.rank == rank:
            votes._clock = lambda: time.time() + 86400
        cast(votes)

    StopVotes.cast = planted


def full_disk(step, size=50_000):
    """From the save of this step on, the kernel refuses the process any file as large as a checkpoint."""
    import resource

    from cm6.run import checkpoint_writer

    sys.dont_write_bytecode = True  # Python would keep a .pyc that the limit has cut short.
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    write = checkpoint_writer.write_checkpoint

    def limited(path, checkpoint, *rest):  # on the thread that saves, which may be steps behind
        if checkpoint["step"] >= step:
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
        write(path, checkpoint, *rest)

    checkpoint_writer.write_checkpoint = limited


if __name__ == "__main__":
    name, *arguments = json.loads(os.environ["FAULT"])
    globals()[name](*arguments)
    raise SystemExit(main())
