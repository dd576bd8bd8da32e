"""Builds a mix of 500 million entries, and gathers from its eight parts beside one curriculum of as many states.

It needs 6 GB in $TMPDIR.
"""

import os
import tempfile
import time
from functools import partial
from itertools import islice
from pathlib import Path

import torch
import yaml

from benchmarks.inputs import FULL_SIZE, curriculum_of
from benchmarks.measure import CORES, Cost, alternating, python
from cm6.config.loading import load_config
from cm6.data.opening import open_curriculum
from cm6.data.plan import Plan
from cm6.feed.loader import Loader
from cm6.feed.prefetch import Feeder
from cm6.tables import table

_PARTS, _ENTRIES, _STEPS = 8, 500_000_000, 1000


def build(out: Path, entries: int) -> Cost:
    """The whole command, with its audit."""
    parts = [curriculum_of(FULL_SIZE // _PARTS + number) for number in range(_PARTS)]
    stage = {"entries": entries, "parts": {str(part): {"share": 1 / _PARTS} for part in parts}}
    (recipe := out.with_suffix(".yaml")).write_text(yaml.safe_dump({"stages": [stage]}))
    return python("-m", "cm6", "mix", recipe, "--out", out)


def rows_per_second(folder: Path) -> float:
    curriculum = open_curriculum(folder)
    plan = Plan(len(curriculum.schedule), load_config("two-gpu").train)
    loader = Loader(curriculum.manifest.rows, torch.device("cpu"))
    with Feeder(curriculum, plan, range(plan.settings.lanes), "blank", loader).batches(1) as batches:
        next(batches)
        started = time.perf_counter()
        return plan.step_size * sum(1 for _ in islice(batches, _STEPS)) / (time.perf_counter() - started)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        one, cost = curriculum_of(FULL_SIZE), build(mix := Path(scratch, "mix"), _ENTRIES)
        os.sched_setaffinity(0, CORES[:1])
        torch.set_num_threads(1)
        speeds = alternating(15, partial(rows_per_second, one), partial(rows_per_second, mix))
    print(f"A mix of {_ENTRIES:,} entries builds in {cost.seconds:.0f} s and {cost.private_bytes / 1e6:,.0f} MB.")
    names = "one curriculum", f"a mix of {_PARTS} parts"
    rows = [(name, round(speed), f"{speed / speeds[0]:.2f}") for name, speed in zip(names, speeds, strict=True)]
    print(table(rows, ("gathering from", "rows a second", "ratio")))


if __name__ == "__main__":
    main()
