"""Measures where a launch's time goes, from one report to the next."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from cm6.store.dashboard import Scalars
from cm6.train.flops import flops_per_row, peak_flops
from cm6.train.prefetch import Batch
from cm6.train.training import Setup


class Pace:
    def __init__(self, setup: Setup) -> None:
        peak = peak_flops(setup.hardware, setup.team)
        self._peak_rows = peak and peak / flops_per_row(setup.config.model, setup.curriculum.manifest.rows)
        self._since = time.perf_counter()
        self._seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def timing(self, what: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[what] += time.perf_counter() - started

    def next_of(self, batches: Iterator[Batch]) -> Batch:
        with self.timing("data"):
            return next(batches)

    def scalars(self, rows: int) -> Scalars:
        """The time is all that has passed, with validations and saves in it."""
        now = time.perf_counter()
        elapsed, self._since = now - self._since, now
        scalars = {"speed/rows_per_second": rows / elapsed, "speed/data_wait_share": self._seconds["data"] / elapsed}
        if self._peak_rows:
            scalars["speed/mfu"] = rows / elapsed / self._peak_rows
        if "save" in self._seconds:
            scalars["speed/checkpoint_stall_seconds"] = self._seconds["save"]
        self._seconds.clear()
        return scalars
