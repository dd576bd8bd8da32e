"""Processes forked from one that has imported torch, which spares each of them six seconds.

A WarmJob is torchrun's own code with its own store, signals and restarts. Only its start and its workers' differ.
"""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

from benchmarks.job import Job

WARM = multiprocessing.get_context("forkserver")
WARM.set_forkserver_preload(["tests.harness", "torch._dynamo", "cm6.train.check"])


class Forked:
    """As much of subprocess.Popen as torchrun and Job use."""

    def __init__(self, context, target, *arguments):
        self._process = context.Process(target=target, args=arguments)
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("a forked process", timeout)
        return self.poll()


class WarmJob(Job):
    def _start(self, arguments, environment):
        return Forked(WARM, _be_torchrun, arguments, environment, self._log.name)


def _be_torchrun(arguments, environment, log):
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(output, stream)
    os.environ.update(environment)
    SubprocessHandler._popen = lambda _, command, env: Forked(
        multiprocessing.get_context("fork"), _be_worker, command, env
    )
    run.main(arguments)


def _be_worker(command, environment):
    os.setsid()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    os.environ.update(environment)
    _, _, *sys.argv = command  # python -u SCRIPT ...
    sys.stdout.reconfigure(line_buffering=True)
    runpy.run_path(sys.argv[0], run_name="__main__")
