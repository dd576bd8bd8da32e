"""train.py with a fault planted in it. FAULT holds a function's name and its arguments, as JSON."""

import json
import os
import signal
import time
from pathlib import Path

import cm6
from cm6.train import main


def before_step(step, rank, action):
    from cm6.train.training import Training

    advance = Training.advance

    def planted(training, batch, **options):
        if step in (None, training.step + 1) and rank in (None, training.setup.team.rank):
            action()
        advance(training, batch, **options)

    Training.advance = planted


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
    from cm6.train.keeper import Keeper

    check_saves = Keeper.check_saves

    def planted(keeper):
        check_saves(keeper)
        if keeper._training.step == step - 1 and keeper._training.setup.team.leader:
            keeper._saver.wait()
            os.kill(os.getpid(), signal.SIGKILL)

    Keeper.check_saves = planted


def other_version(rank):
    if os.environ["RANK"] == str(rank):
        cm6.__version__ = "9.9"


def crash(step, rank):
    before_step(step, rank, lambda: 1 / 0)


def hold(step, gate):
    """Wait before a step until the file `gate` exists. Beside it, `held` says that the leader writes nothing more."""
    from cm6.train.keeper import Keeper

    check_saves = Keeper.check_saves

    def planted(keeper):
        check_saves(keeper)
        if keeper._training.step == step - 1 and keeper._training.setup.team.leader:
            keeper._saver.wait()
            Path(gate).with_name("held").touch()

    Keeper.check_saves = planted

    def wait():
        while not Path(gate).exists():
            time.sleep(0.02)

    before_step(step, None, wait)


def spy(folder):
    """Write down each row that reaches the model in training, and the loss that it gets, by rank."""

    from cm6.train.learner import Learner

    start = Learner.__init__

    def write_down(task, inputs, answer):
        if task.training:
            with Path(folder, f"rank{os.environ['RANK']}").open("a") as file:
                print(
                    json.dumps([inputs[0]["x"].tolist(), inputs[0]["y"].tolist(), answer.loss.mean(1).tolist()]),
                    file=file,
                )

    def planted(learner, *arguments):
        start(learner, *arguments)
        learner.task.register_forward_hook(write_down)

    Learner.__init__ = planted


def late_clock(step, rank):
    """One rank's clock jumps a day ahead."""
    from cm6.train.votes import Votes

    cast = Votes.cast

    def planted(votes):
        if votes._training.step + 1 == step and votes._training.setup.team.rank == rank:
            votes._clock = lambda: time.time() + 86400
        cast(votes)

    Votes.cast = planted


def full_disk(step, size=50_000):
    """From the save of this step on, the kernel refuses the process any file as large as a checkpoint."""
    import resource

    from cm6.train import keeper

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    write = keeper.write_checkpoint

    def limited(path, checkpoint, *rest):  # on the thread that saves, which may be steps behind
        if checkpoint["step"] >= step:
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
        write(path, checkpoint, *rest)

    keeper.write_checkpoint = limited


if __name__ == "__main__":
    name, *arguments = json.loads(os.environ["FAULT"])
    globals()[name](*arguments)
    raise SystemExit(main())
