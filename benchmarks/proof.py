"""What the proof costs on cpu.yaml: hashing the content, the test at a resume, and `cm6 verify` as a run grows."""

import os
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path

from benchmarks.inputs import TENTH_SIZE, curriculum_of
from benchmarks.measure import CORES, alternating
from cm6.config.loading import load_config, read_request
from cm6.config.settings import Config
from cm6.data.content import Chains, lane_digests
from cm6.store.folder import RunFolder
from cm6.store.proof import FIRST_STEPS
from cm6.tables import table
from cm6.train.launch import launch
from cm6.train.setup import set_up
from cm6.train.start import begin, find_start
from cm6.train.team import join_team
from cm6.verify.chain import verify

_INTERVAL, _LENGTHS = 20, (40, 320)


def _seconds(work: Callable[[], object], times: int = 1) -> float:
    started = time.perf_counter()
    for _ in range(times):
        work()
    return (time.perf_counter() - started) / times


def _step_costs(config: Config, empty: RunFolder) -> list[tuple[str, str]]:
    with join_team(timedelta(minutes=10)) as team:
        setup = set_up(config, team)
        training = begin(setup, find_start(setup, empty, None, time.time()))
        test = _seconds(lambda: (training.run_to(FIRST_STEPS), training.state_hash()))  # type: ignore[func-returns-value]
        with training.batches() as batches:
            batch = next(batches)
        fed, chains = {name: tensor.numpy() for name, tensor in batch.tensors.items()}, Chains.begun(0, len(batch.rows))
        rivals = (lambda: training.advance(batch), 3), (lambda: chains.extended(lane_digests(fed)), 300)
        step, hashing = alternating(9, *(partial(_seconds, *rival) for rival in rivals))
    return [
        ("hashing, as a share of a step", f"{hashing / step:.3%}"),
        ("hashing, in rows a second", f"{batch.step_rows / hashing:,.0f}"),
        ("the test at a resume", f"{test:.1f} s"),
    ]


def main() -> None:
    os.sched_setaffinity(0, CORES[:1])
    settings = {"run.data": curriculum_of(TENTH_SIZE), "run.checkpoint_every": _INTERVAL, "run.probe_every": None}
    with tempfile.TemporaryDirectory() as scratch:
        rows = _step_costs(load_config("cpu", values=settings), RunFolder(Path(scratch)))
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
