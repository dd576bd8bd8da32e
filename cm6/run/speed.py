"""Measures a launch's speed, and where its time goes."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from cm6.feed.prefetch import Batch
from cm6.types import Scalars


class Speedometer:
    """From one report to the next."""

    def __init__(self, peak: float | None, row_flops: float | None) -> None:
        self.peak_rows = peak / row_flops if peak and row_flops else None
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
