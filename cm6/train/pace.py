"""Measures where a launch's time goes, from one report to the next."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from cm6.store.dashboard import Scalars
from cm6.train.flops import peak_flops
from cm6.train.prefetch import Batch
from cm6.train.setup import Setup


class Pace:
    def __init__(self, setup: Setup) -> None:
        peak = peak_flops(setup.hardware, setup.team)
        self.peak_rows = peak / setup.row_flops if peak and setup.row_flops else None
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
        if self.peak_rows:
            scalars["speed/mfu"] = rows / elapsed / self.peak_rows
        if "save" in self._seconds:
            scalars["speed/checkpoint_stall_seconds"] = self._seconds["save"]
        self._seconds.clear()
        return scalars
