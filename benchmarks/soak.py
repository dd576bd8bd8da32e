"""Kill real torchrun launches with SIGKILL at seeded moments, and check that every run ends as if left alone."""

import argparse
import hashlib
import os
import random
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from benchmarks.job import CHECKOUT, Job, is_alive, wait_for
from benchmarks.tasks import random_images
from benchmarks.warm import WarmJob
from cm6.api.preparing import prepare_arrays
from cm6.chess.prepare.build import prepare_chess
from cm6.chess.prepare.generated import generate
from cm6.chess.prepare.recipe import Recipe
from cm6.data.opening import open_curriculum
from cm6.report.compare import compare
from cm6.store.checkpoint import read_checkpoint
from cm6.store.folder import RunFolder
from cm6.store.proof import note_of
from cm6.tables import table
from cm6.text.tokens import prepare_tokens
from cm6.verify.chain import render_verification, verify

_SETTINGS = ("train.lanes=6", "train.micro_batch=3", "train.max_steps=", "run.device=cpu", "run.checkpoint_every=3")
_STEP_ROWS = 18
_MOMENTS = ("start-up", "training", "save", "before a note")
_TURNS = ("images", "chess", "images", "tokens", "sharded")
_VICTIMS = ("launcher", "rank 0", "another rank")


def _subjects(folder: Path, seed: int) -> dict[str, tuple[str, ...]]:
    """The settings of a run on each kind of rows, of about 150 steps, and of a sharded one. The data comes first."""
    games = folder / "games"
    generate(games, 40, seed)
    prepare_chess(Recipe([games / "games.pgn"], book=[games / "book.tsv"], max_states=2000), folder / "chess")
    prepare_tokens(games / "games.pgn", folder / "tokens", block_size=16, stride=3)
    prepare_arrays(random_images(900), folder / "images", validation=random_images(10, seed=1), passes=3)
    kinds = {
        "chess": ("model.kind=board",),
        "tokens": ("model.kind=causal", "train.max_steps=150"),
        "images": (
            f"model.kind={CHECKOUT}/benchmarks/tasks.py:AveragedImages",
            "model.options.width=4",
        ),
    }
    subjects = {name: (f"run.data={folder / name}", *settings) for name, settings in kinds.items()}
    return subjects | {"sharded": (*subjects["tokens"], "train.shard=true", "model.layers=2", "train.max_steps=60")}


def soak(folder: Path, kills: int, seed: int, cold: bool = False, turns: Sequence[str] = _TURNS) -> Counter[str]:
    """Return how many kills of each sort landed. Raise at the first run that goes wrong."""
    rng, subjects = random.Random(seed), _subjects(folder, seed)

    def launch(run: RunFolder, processes: int) -> Job:
        settings = [f"--set={setting}" for setting in (*_SETTINGS, *subjects[kind])]
        return (Job if cold else WarmJob)(["--config", "tiny", "--run-dir", run.path, *settings], processes)

    counts: Counter[str] = Counter()
    while counts["kills"] < kills:
        kind = turns[counts["runs"] % len(turns)]
        if not (reference := RunFolder(folder / f"{kind}-reference")).results.exists():
            with launch(reference, 2) as job:
                _require(job.wait() == 0, job.output)
        counts["runs"] += 1
        run, processes = RunFolder(folder / f"run-{counts['runs']}"), 0
        while True:
            processes = rng.choice([count for count in (1, 2, 3) if count != processes])
            moment, victim = rng.choice(_MOMENTS), rng.choice(_VICTIMS if processes > 1 else _VICTIMS[:2])
            with launch(run, processes) as job:
                if counts["kills"] == kills or not _kill(job, run, processes, moment, victim, rng):
                    _require(job.wait() == 0, job.output)
                    break
                _require("WARNING: /" not in job.output, f"A kill damaged a checkpoint:\n{job.output}")
            counts.update(
                ["kills", f"rows: {kind}", f"victim: {victim}", f"moment: {moment}", f"processes: {processes}"]
            )
            counts["left a half-written checkpoint"] += _saving(run)
            counts["left a checkpoint without its note"] += _lacks_a_note(run)
        _require(compare(reference.path, run.path)["status"] == "PASS", f"{run.path} differs from the reference.")
        _check_exposures(run, Path(subjects[kind][0].partition("=")[2]))
        report = verify(run.path, trust_code=True)
        _require(report["status"] == "PASS" and run.read_results()["exact"], render_verification(report))
        print(f"run {counts['runs']} is byte-identical and verifies; {counts['kills']} kills so far", flush=True)
    return counts


def _kill(job: Job, run: RunFolder, processes: int, moment: str, victim: str, rng: random.Random) -> bool:
    """False if the run came to its end first."""
    rank = 0 if victim != "another rank" else rng.randrange(1, processes)
    delay = rng.uniform(0, 0.05 if moment != "start-up" else 1 if isinstance(job, WarmJob) else 6)
    step = _saved_step(run) + rng.randrange(-5, 10)
    wait_for(lambda: len(job.workers()) == processes or not job.running, "the workers to start")
    workers = job.workers()
    if moment != "start-up":
        wait_for(lambda: "Training " in job.output or not job.running, "training to start")
        wait_for(lambda: _saved_step(run) >= step or not job.running, f"step {step}")
    time.sleep(delay)
    if moment == "save":
        wait_for(lambda: _saving(run) or not job.running, "a save", pause=0)
    if moment == "before a note":
        wait_for(lambda: _lacks_a_note(run) or not job.running, "a checkpoint without its note", pause=0)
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


def _lacks_a_note(run: RunFolder) -> bool:
    return run.checkpoint(step := _saved_step(run)).exists() and not note_of(run.checkpoint(step)).exists()


def _check_exposures(run: RunFolder, data: Path) -> None:
    """No entry was skipped or repeated. This reads the schedule for itself, without the trainer's ledger."""
    last = read_checkpoint(run.checkpoint(run.checkpoint_steps()[-1]))
    schedule, exposures = open_curriculum(data).schedule[: last["step"] * _STEP_ROWS], last["exposures"]
    order = b"".join(int(id).to_bytes(8, "little") + int(tie).to_bytes(2, "little") for id, _, tie in schedule)
    _require(exposures["order_hash"] == hashlib.sha256(order).hexdigest(), f"{run.path} saw another order.")
    showings = np.bincount(schedule["record"].astype(np.int64), minlength=len(exposures["counts"]))
    _require(np.array_equal(exposures["counts"], showings), f"{run.path} skipped or repeated a state.")


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=300)
    parser.add_argument("--cold", action="store_true", help="start each process anew, and not as a fork")
    parser.add_argument("--only", choices=sorted(set(_TURNS)), help="this kind of run")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the runs in this new folder")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        turns = [arguments.only] if arguments.only else _TURNS
        counts = soak(arguments.keep or Path(scratch), arguments.kills, arguments.seed, arguments.cold, turns)
    print(table(sorted(counts.items())))


if __name__ == "__main__":
    main()
