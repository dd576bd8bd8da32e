"""What people watch while a run goes on: TensorBoard and the progress line."""

import sys
import time
from collections.abc import Callable
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from cm6.step.validation import Scores

_SECONDS_BETWEEN_LOG_LINES = 20


class Monitor:
    def __init__(
        self, folder: Path, step: int, cursor: int, steps: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        # Events after the checkpoint describe steps that will be done again.
        self._writer = SummaryWriter(str(folder), purge_step=step + 1, flush_secs=10)
        self._steps, self._clock = steps, clock
        self._start = (clock(), step, cursor)
        self._last_line = -float("inf")
        self._line_is_open = False

    def report(self, step: int, metrics: dict[str, float], exposure: dict[str, int]) -> None:
        for group, values in (("train", metrics), ("exposure", exposure)):
            for name, value in values.items():
                self._writer.add_scalar(f"{group}/{name}", value, step)
        now = self._clock()
        started, first_step, first_cursor = self._start
        seconds = max(now - started, 1e-9)
        left = tqdm.format_interval(seconds / (step - first_step) * (self._steps - step))
        rate = (exposure["cursor"] - first_cursor) / seconds
        line = (
            f"step {step:,}/{self._steps:,} ({step / self._steps:.0%})  loss {metrics['loss']:.4f}  "
            f"accuracy {metrics['accuracy']:.1%}  {rate:,.0f} rows/s  ETA {left}"
        )
        if sys.stdout.isatty():
            print(f"\r{line}\x1b[K", end="", flush=True)
            self._line_is_open = True
        elif now - self._last_line >= _SECONDS_BETWEEN_LOG_LINES or step == self._steps:
            print(line, flush=True)
            self._last_line = now

    def report_validation(self, step: int, scores: Scores) -> None:
        for part, score in scores.items():
            for name in ("loss", "accuracy"):
                self._writer.add_scalar(f"validation/{name}" + ("" if part == "all" else f"_{part}"), score[name], step)
        if scores:
            self.say(
                f"step {step:,}  validation loss {scores['all']['loss']:.4f}  accuracy {scores['all']['accuracy']:.1%}"
            )

    def say(self, message: str) -> None:
        self._end_line()
        print(message, flush=True)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._end_line()
        self._writer.close()

    def _end_line(self) -> None:
        if self._line_is_open:
            print(flush=True)
            self._line_is_open = False
