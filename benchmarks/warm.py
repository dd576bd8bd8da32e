"""Processes forked from one that has imported torch, which spares each of them six seconds.

A WarmJob is torchrun's own code with its own store, signals and restarts. Only its start and its workers' differ.
"""

import gc
import importlib
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

from benchmarks.job import Job

WARM = multiprocessing.get_context("forkserver")
PRELOADED = ["pytest", "cm6.train.dry_run", "cm6.chess.model.board", "cm6.text.causal", __name__]
WARM.set_forkserver_preload(PRELOADED)
_NO_GPU = patch("torch.cuda.is_available", bool)  # Once torchrun has asked, its forks can't use CUDA.
# For a line of a log that nobody reads, torchrun looks through every module that is imported.
_NO_CALLERS = patch("torch.distributed.elastic.rendezvous.dynamic_rendezvous.get_method_name", str)
gc.freeze()  # A fork's collections would copy every page of what is imported.


class Forked:
    """As much of subprocess.Popen as torchrun and Job use."""

    def __init__(self, context: Any, target: Callable[..., None], *arguments: object) -> None:
        self._process = context.Process(target=target, args=arguments)
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    def poll(self) -> int | None:
        return self._process.exitcode

    def wait(self, timeout: float | None = None) -> int | None:
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("a forked process", timeout or 0)
        return self.poll()


class WarmJob(Job):
    _LAUNCHER = run.__name__

    def _start(self, arguments: list[str], environment: dict[str, str]) -> Any:
        return Forked(WARM, _be_torchrun, self._LAUNCHER, arguments, environment, self._log.name)

    def workers(self) -> dict[int, int]:
        """A fork's environment doesn't show from outside, but they start in the order of their ranks."""
        with suppress(OSError):
            return dict(enumerate(_children(self.launcher.pid)))
        return {}


class OlderWarmJob(WarmJob):
    _LAUNCHER = "torch.distributed.launch"


def _children(pid: int) -> list[int]:
    return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))


def _be_torchrun(launcher: str, arguments: list[str], environment: dict[str, str], log: str) -> None:
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(output, stream)
    os.environ.update(environment)
    fork = multiprocessing.get_context("fork")
    SubprocessHandler._popen = lambda _, command, env: Forked(fork, _be_worker, command, env)  # type: ignore[assignment, method-assign, return-value]
    _NO_GPU.start()
    _NO_CALLERS.start()
    importlib.import_module(launcher).main(arguments)


def _be_worker(command: Sequence[str], environment: dict[str, str]) -> None:
    os.setsid()
    _NO_GPU.stop()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    os.environ.update(environment)
    # Calling the store wakes its thread in torchrun, and a worker forked just then would inherit that thread's locks.
    while len(_children(os.getppid())) < int(environment["LOCAL_WORLD_SIZE"]):
        time.sleep(0.005)
    _, _, *sys.argv = command  # python -u SCRIPT ..., or python -u -m MODULE ...
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    if sys.argv[0] == "-m":
        del sys.argv[0]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")
