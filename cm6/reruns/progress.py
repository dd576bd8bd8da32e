"""Tells how far a command has come: with a bar in a terminal, and with a line now and then in a log file."""

import sys
import time

from tqdm import tqdm

LINE_SECONDS = 30
_STEPS_TO_ESTIMATE = 3  # The first allocates and compiles, so it says nothing of the time.


class Progress:
    """It counts work in steps of training. Only the leader's is `heard`."""

    def __init__(self, heard: bool, command: str) -> None:
        form = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
        self._bar = tqdm(total=1, disable=None if heard else True, leave=False, bar_format=form, delay=1)
        self._heard, self._total, self._done, self._calls = heard, 0.0, 0.0, 0
        self._command = command
        self._first_at = self._line_at = time.monotonic()
        self._timed = 0.0  # the work since the first call

    def expect(self, work: float) -> None:
        """More of it."""
        self._total += work
        self._bar.total = self._total

    def skip(self, work: float) -> None:
        """That an earlier process has done, or that turns out not to be needed."""
        self.expect(-work)

    def advance(self, doing: str, work: float = 1) -> None:
        self._done, self._calls, now = self._done + work, self._calls + 1, time.monotonic()
        self._bar.set_description_str(doing, refresh=False)
        self._bar.update(work)
        if self._calls == 1:
            self._first_at = now
            return
        self._timed += work
        left = tqdm.format_interval(max(0, self._total - self._done) * (now - self._first_at) / self._timed)
        if self._calls == _STEPS_TO_ESTIMATE:
            self.say(f"{self._command} will take about {left}. If it is killed, the same command resumes it.")
        elif self._bar.disable and now > self._line_at + LINE_SECONDS:
            share = self._done / max(self._total, self._done)
            self.say(f"{self._command} is {doing}. {share:.0%} is done, and about {left} is left.")

    def say(self, text: str) -> None:
        self._line_at = time.monotonic()
        if self._heard:
            tqdm.write(f"cm6: {text}", sys.stderr)
            sys.stderr.flush()

    def close(self) -> None:
        self._bar.close()
