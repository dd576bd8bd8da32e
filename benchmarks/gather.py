"""Batches with their ties from a full-size curriculum, on one core with a warm cache, beside a DataLoader."""

import itertools
import os
import time
from collections.abc import Iterable
from functools import partial

import torch
from torch.utils.data import DataLoader

from benchmarks.inputs import FULL_SIZE, curriculum_of
from benchmarks.measure import CORES, alternating
from benchmarks.plain import Rows
from cm6.config.loading import load_config
from cm6.data.curriculum import Curriculum
from cm6.data.folder import open_curriculum
from cm6.data.plan import Plan
from cm6.tables import table
from cm6.train.prefetch import Feeder


def _rows_per_second(batches: Iterable[object], steps: int, plan: Plan) -> float:
    started = time.perf_counter()
    return plan.step_size * sum(1 for _ in itertools.islice(batches, steps)) / (time.perf_counter() - started)


def ours(curriculum: Curriculum, plan: Plan) -> float:
    """The first third of the schedule, with a whole window of theory."""
    with Feeder(curriculum, plan, range(plan.settings.lanes), "blank", torch.device("cpu")).batches(1) as batches:
        return _rows_per_second(batches, plan.steps // 3, plan)


def per_row(curriculum: Curriculum, plan: Plan) -> float:
    return _rows_per_second(DataLoader(Rows(curriculum), plan.step_size), 150, plan)


def main() -> None:
    curriculum = open_curriculum(curriculum_of(FULL_SIZE))
    os.sched_setaffinity(0, CORES[:1])
    torch.set_num_threads(1)
    plan = Plan(len(curriculum.schedule), load_config("two-gpu").train)
    ours(curriculum, plan)  # warms the cache
    speeds = alternating(5, partial(per_row, curriculum, plan), partial(ours, curriculum, plan))
    names = "a per-row Dataset with a DataLoader", "cm6's prefetching gather"
    rows = [(name, round(speed), f"{speed / speeds[0]:.1f}") for name, speed in zip(names, speeds, strict=True)]
    print(table(rows, (f"steps of {plan.step_size:,} rows", "rows a second", "ratio")))


if __name__ == "__main__":
    main()
