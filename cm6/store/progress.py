"""The progress line. In a terminal it rewrites itself, and in a log file it appears now and then."""

import os
import sys
import time
from collections.abc import Mapping

from tqdm import tqdm

from cm6.tables import measure_text

_SECONDS_BETWEEN_LOG_LINES = 20


class Progress:
    def __init__(self, step: int, cursor: int, steps: int) -> None:
        self._steps = steps
        self._start = (time.monotonic(), step, cursor)
        self._last_line = -float("inf")
        self._line_is_open = False

    def show(self, step: int, cursor: int, means: Mapping[str, float]) -> None:
        now = time.monotonic()
        started, first_step, first_cursor = self._start
        left = tqdm.format_interval((now - started) / (step - first_step) * (self._steps - step))
        line = (
            f"step {step:,}/{self._steps:,} ({step / self._steps:.0%})  {means_text(means)}  "
            f"{(cursor - first_cursor) / (now - started):,.0f} rows/s  ETA {left}"
        )
        if sys.stdout.isatty():
            _write(f"\r{line}\x1b[K")
            self._line_is_open = True
        elif now - self._last_line >= _SECONDS_BETWEEN_LOG_LINES or step == self._steps:
            _write(line + "\n")
            self._last_line = now

    def say(self, message: str) -> None:
        self.end_line()
        _write(message + "\n")

    def end_line(self) -> None:
        if self._line_is_open:
            _write("\n")
            self._line_is_open = False


def means_text(means: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {measure_text(name, mean)}" for name, mean in means.items())


def _write(text: str) -> None:
    """A closed terminal or pipe must not cost the run its last save. Later output, and the final flush, go nowhere."""
    try:
        print(text, end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
