"""What the proof costs on cpu.yaml: hashing the content, a seam, and `cm6 verify` as a run grows."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path

from benchmarks.inputs import TENTH_SIZE, curriculum_of
from benchmarks.job import CHECKOUT, wait_for
from benchmarks.measure import CORES, alternating
from cm6.config.loading import load_config, read_request
from cm6.config.settings import Config
from cm6.data.gather import Chains, gather, lane_digests
from cm6.distributed.world import join_world
from cm6.run.context import build_context
from cm6.run.launch import launch
from cm6.run.resume import begin, find_start
from cm6.run.resume_check import hashes_of_step
from cm6.store.folder import RunFolder
from cm6.tables import table
from cm6.verify.chain import verify

_INTERVAL, _LENGTHS = 20, (40, 320)
_CPU_INTERVAL = load_config("cpu").run.checkpoint_every or 1


def _seconds(work: Callable[[], object], times: int = 1) -> float:
    started = time.perf_counter()
    for _ in range(times):
        work()
    return (time.perf_counter() - started) / times


def _step_costs(config: Config, empty: RunFolder) -> list[tuple[str, str]]:
    with join_world(timedelta(minutes=10)) as world:
        context = build_context(config, world)
        trainer, _ = begin(context, find_start(context, empty, None), None, time.time())
        with trainer.batches() as batches:
            batch = next(batches)
        fed, chains = gather(context.curriculum, context.plan.entries(1)).rows, Chains.begun(0, len(batch.rows))
        rivals = (lambda: trainer.advance(batch), 3), (lambda: chains.extended(lane_digests(fed)), 300)
        step, hashing = alternating(9, *(partial(_seconds, *rival) for rival in rivals))
        note = _seconds(partial(hashes_of_step, trainer), 9)
    return [
        ("hashing, as a share of a step", f"{hashing / step:.3%}"),
        ("hashing, in rows a second", f"{batch.step_rows / hashing:,.0f}"),
        ("a save's note, as a share of cpu.yaml's interval", f"{note / step / _CPU_INTERVAL:.4%}"),
    ]


def _launch(checkout: Path, run: RunFolder, *settings: str) -> "subprocess.Popen[bytes]":
    chosen = f"run.data={curriculum_of(TENTH_SIZE)}", f"run.dir={run.path}", "run.probe_every=", *settings
    command = [sys.executable, "train.py", "--config=cpu", *(f"--set={setting}" for setting in chosen)]
    return subprocess.Popen(command, cwd=checkout, stdout=subprocess.DEVNULL)


def _resume_seconds(checkout: Path, run: RunFolder) -> float:
    """From the command to the checkpoint of the next step."""
    step, started = run.checkpoint_steps()[-1] + 1, time.perf_counter()
    with _launch(checkout, run, f"run.stop_after_step={step}"):
        wait_for(run.checkpoint(step).exists, "the checkpoint", pause=0.005)
        return time.perf_counter() - started


def _sigterm_seconds(checkout: Path, run: RunFolder) -> float:
    """From the signal, which comes as a step begins, to the checkpoint."""
    step, size = run.checkpoint_steps()[-1], run.losses.stat().st_size
    with _launch(checkout, run, "run.log_every=1") as process:
        wait_for(lambda: run.losses.stat().st_size > size + 2048, "three steps", pause=0.005)
        time.sleep(0.05)
        process.terminate()
        return _seconds(partial(wait_for, lambda: run.checkpoint_steps()[-1] > step, "the checkpoint", pause=0.005))


def _beside(other: Path, scratch: Path) -> list[tuple[str, str]]:
    runs = {checkout: RunFolder(scratch / f"beside {number}") for number, checkout in enumerate((CHECKOUT, other))}
    for checkout, run in runs.items():
        _launch(checkout, run, "run.stop_after_step=5").wait()
    rows = []
    for name, measure in (("a resume and a step", _resume_seconds), ("SIGTERM to its checkpoint", _sigterm_seconds)):
        ours, theirs = alternating(3, *(partial(measure, *pair) for pair in runs.items()))
        rows.append((name, f"{ours:.2f} s, and {theirs:.2f} s in {other}"))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT", help="also time a resume and a pause beside its")
    other = parser.parse_args().beside
    os.sched_setaffinity(0, CORES[:1])
    settings = {"run.data": curriculum_of(TENTH_SIZE), "run.checkpoint_every": _INTERVAL, "run.probe_every": None}
    with tempfile.TemporaryDirectory() as scratch:
        rows = _step_costs(load_config("cpu", values=settings), RunFolder(Path(scratch)))
        rows += _beside(other, Path(scratch)) if other else []
        runs = [Path(scratch, str(steps)) for steps in _LENGTHS]
        for steps, run in zip(_LENGTHS, runs, strict=True):
            launch(read_request("cpu", values=settings | {"run.dir": run, "run.stop_after_step": steps}))
        costs = alternating(3, *(partial(_seconds, partial(_verified, run)) for run in runs))
    rows += [(f"verify after {steps} steps", f"{cost:.1f} s") for steps, cost in zip(_LENGTHS, costs, strict=True)]
    print(table(rows))


def _verified(run: Path) -> None:
    if (report := verify(run))["status"] != "PASS":
        raise AssertionError(report)


if __name__ == "__main__":
    main()
