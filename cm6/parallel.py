"""Work that runs ahead of its consumer, in order, on threads or on processes that die with their parent."""

import ctypes
import gc
import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

Result = TypeVar("Result")

_PR_SET_PDEATHSIG = 1
FRESH = multiprocessing.get_context("spawn")


@dataclass(frozen=True)
class Workers:
    executor: Executor
    ahead: int

    def run(self, jobs: Iterable[Callable[[], Result]]) -> Generator[Result, None, None]:
        """Yield the jobs' results in order. Unlike `Executor.map`, this takes only `ahead` jobs in advance."""
        started: deque[Future[Result]] = deque()
        try:
            for job in jobs:
                started.append(self.executor.submit(job))
                if len(started) > self.ahead:
                    yield started.popleft().result()
            while started:
                yield started.popleft().result()
        finally:
            for future in started:
                future.cancel()


def die_with_parent() -> None:
    """Have Linux kill this process when its parent ends, however that happens."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _start_worker() -> None:
    die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.


def core_count() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@contextmanager
def worker_processes(count: int | None = None) -> Iterator[Workers]:
    """Yield `count` processes, by default one for each core. A single one is a thread, which needs no pickling."""
    count = count or core_count()
    if count > 1:
        gc.collect()  # A fork that collects a process group of its parent's waits for threads that it lacks.
    with ProcessPoolExecutor(count, initializer=_start_worker) if count > 1 else ThreadPoolExecutor(1) as executor:
        yield Workers(executor, ahead=2 * count)


def fresh_process() -> Executor:
    """One that inherits nothing, and so may use a GPU."""
    return ProcessPoolExecutor(1, FRESH, _start_worker)
