"""Kill real torchrun launches with SIGKILL at seeded moments, and check that every run ends as if left alone."""

import argparse
import hashlib
import os
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np

from benchmarks.job import Job, is_alive, wait_for
from cm6.chess.prepare.build import prepare_chess
from cm6.chess.prepare.generated import generate
from cm6.chess.prepare.recipe import Recipe
from cm6.data.folder import open_curriculum
from cm6.report.compare import compare
from cm6.store.checkpoint import read_checkpoint
from cm6.store.folder import RunFolder
from cm6.tables import table

_SETTINGS = ("train.lanes=4", "train.micro_batch=4", "train.max_steps=", "run.device=cpu", "run.checkpoint_every=3")
_MOMENTS = ("start-up", "training", "save", "save")
_VICTIMS = ("launcher", "rank 0", "another rank")


def soak(folder: Path, kills: int, seed: int) -> Counter[str]:
    """Return how many kills of each sort landed. Raise at the first run that goes wrong."""
    rng, data = random.Random(seed), folder / "data"
    generate(folder / "games", 40, seed)
    prepare_chess(Recipe([folder / "games/games.pgn"], book=[folder / "games/book.tsv"], max_states=2000), data)

    def launch(run: RunFolder, processes: int) -> Job:
        settings = [f"--set={setting}" for setting in _SETTINGS]
        return Job(["--config", "tiny", "--data", data, "--run-dir", run.path, *settings], processes)

    reference = RunFolder(folder / "reference")
    with launch(reference, 2) as job:
        _require(job.wait() == 0, job.output)
    counts: Counter[str] = Counter()
    while counts["kills"] < kills:
        counts["runs"] += 1
        run, processes = RunFolder(folder / f"run-{counts['runs']}"), 0
        while True:
            processes = rng.choice([count for count in (1, 2, 2, 4) if count != processes])
            moment, victim = rng.choice(_MOMENTS), rng.choice(_VICTIMS if processes > 1 else _VICTIMS[:2])
            with launch(run, processes) as job:
                if counts["kills"] == kills or not _kill(job, run, processes, moment, victim, rng):
                    _require(job.wait() == 0, job.output)
                    break
                _require("WARNING: /" not in job.output, f"A kill damaged a checkpoint:\n{job.output}")
            counts.update(["kills", f"victim: {victim}", f"moment: {moment}", f"processes: {processes}"])
            counts["left a half-written checkpoint"] += _saving(run)
        _require(compare(reference.path, run.path)["status"] == "PASS", f"{run.path} differs from the reference.")
        _check_exposures(run, data)
        print(f"run {counts['runs']} is byte-identical; {counts['kills']} kills so far", flush=True)
    return counts


def _kill(job: Job, run: RunFolder, processes: int, moment: str, victim: str, rng: random.Random) -> bool:
    """False if the run came to its end first."""
    rank = 0 if victim != "another rank" else rng.randrange(1, processes)
    delay = rng.uniform(0, 3 if moment == "start-up" else 0.05)
    step = _saved_step(run) + rng.randrange(-5, 25)
    wait_for(lambda: len(job.workers()) == processes or not job.running, "the workers to start")
    workers = job.workers()
    if moment != "start-up":
        wait_for(lambda: "Training a" in job.output or not job.running, "training to start")
        wait_for(lambda: _saved_step(run) >= step or not job.running, f"step {step}")
    time.sleep(delay)
    if moment == "save":
        wait_for(lambda: _saving(run) or not job.running, "a save", pause=0)
    if not job.running or rank not in workers:
        return False
    with suppress(ProcessLookupError):
        os.kill(job.launcher.pid if victim == "launcher" else workers[rank], signal.SIGKILL)
    code = job.wait()
    wait_for(lambda: not any(map(is_alive, workers.values())), "the workers to die with their launcher", seconds=30)
    return code != 0


def _saved_step(run: RunFolder) -> int:
    return max(run.checkpoint_steps(), default=0)


def _saving(run: RunFolder) -> bool:
    return any(run.path.glob("checkpoints/.*.partial"))


def _check_exposures(run: RunFolder, data: Path) -> None:
    """No entry was skipped or repeated. This reads the schedule for itself, without the trainer's ledger."""
    schedule = open_curriculum(data).schedule
    exposures = read_checkpoint(run.checkpoint(run.checkpoint_steps()[-1]))["exposures"]
    order = b"".join(int(id).to_bytes(8, "little") + int(tie).to_bytes(2, "little") for id, _, tie in schedule)
    _require(exposures["order_hash"] == hashlib.sha256(order).hexdigest(), f"{run.path} saw another order.")
    showings = np.bincount(schedule["record"].astype(np.int64))
    _require(np.array_equal(exposures["counts"], showings), f"{run.path} skipped or repeated a state.")


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the runs in this new folder")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print(table(sorted(soak(arguments.keep or Path(scratch), arguments.kills, arguments.seed).items())))


if __name__ == "__main__":
    main()
