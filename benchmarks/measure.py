"""Times whole commands, and sets rivals side by side."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cm6.store.folder import RunFolder
from cm6.tables import table

CORES = sorted(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Cost:
    seconds: float
    private_bytes: int  # the peak, over all its processes, of the memory that no file backs
    output: str
    largest_bytes: int = 0  # the same for one process


def python(*arguments: object, cores: int = len(CORES), cwd: Path | None = None) -> Cost:
    """Run this interpreter to its end on so many cores. Its memory is read twenty times a second."""
    pin, peak, largest = partial(os.sched_setaffinity, 0, CORES[:cores]), 0, 0
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        command = [sys.executable, *map(str, arguments)]
        with subprocess.Popen(command, stdout=output, stderr=errors, preexec_fn=pin, cwd=cwd) as process:
            while process.poll() is None:
                sizes = list(_private_bytes(process.pid))
                peak, largest = max(peak, sum(sizes)), max([largest, *sizes])
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.05)
        seconds = time.perf_counter() - started
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            raise RuntimeError(f"{' '.join(command)} failed:\n{output.read()}{errors.read()}")
        return Cost(seconds, peak, output.read(), largest)


def _private_bytes(pid: int | str) -> Iterator[int]:
    with suppress(OSError, IndexError):  # It has just ended.
        yield 1024 * int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0])
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                yield from _private_bytes(child)


def logged(run: RunFolder, tag: str, summary: Callable[[list[float]], float] = statistics.median) -> float:
    """Of one of a run's TensorBoard scalars."""
    return summary([event.value for event in EventAccumulator(str(run.tensorboard)).Reload().Scalars(tag)])


def median_costs(rounds: int, *rivals: Callable[[], Cost]) -> list[Cost]:
    """Like `alternating`: each rival's run of median length."""
    results = [[rival() for rival in rivals] for _ in range(rounds)]
    return [sorted(column, key=lambda cost: cost.seconds)[rounds // 2] for column in zip(*results, strict=True)]


def alternating(rounds: int, *rivals: Callable[[], float]) -> list[float]:
    """Each rival's median. They take turns, so that a change in the machine's speed touches all alike."""
    results = [[rival() for rival in rivals] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*results, strict=True)]


def growth_table(sizes: tuple[int, int], small: dict[str, Cost], large: dict[str, Cost]) -> str:
    rows = [
        (
            *(name, f"{few.seconds:.3g} s", f"{many.seconds:.3g} s", f"{many.seconds / few.seconds:.1f}"),
            *(f"{cost.private_bytes / 1e6:,.0f} MB" for cost in (few, many)),
            f"{many.private_bytes / few.private_bytes:.1f}",
        )
        for (name, few), many in zip(small.items(), large.values(), strict=True)
    ]
    return table(rows, ("states", *2 * (f"{sizes[0]:,}", f"{sizes[1]:,}", "ratio")))
