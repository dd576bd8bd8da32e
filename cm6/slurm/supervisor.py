"""The batch script's one process: it starts the work, pauses it before the time limit, and requeues the job."""

import json
import math
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from cm6 import job
from cm6.errors import UserError, explain
from cm6.slurm.command import Work
from cm6.slurm.log import relay, say
from cm6.slurm.sweep import own_settings

_SHORT_JOB, _AT_ONCE = 360, 60  # seconds. In a job of the first length, the script's warning comes within the second.
_LEAST_TO_SAVE, _LAST_MOMENT = 30, 5  # seconds before the time limit


def main(arguments: Sequence[str]) -> int:
    supervisor = Supervisor()
    try:
        return supervisor.run(arguments)
    except (UserError, OSError) as error:
        say(f"error: {explain(error)}")
        return 2


class Supervisor:
    def __init__(self) -> None:
        self._warned_at: list[float] = []
        self._is_cancelled = False  # or preempted, or requeued by someone else. SLURM decides what follows.
        signal.signal(signal.SIGUSR1, lambda *_: self._warned_at.append(time.monotonic()))
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_is_cancelled", True))

    def run(self, arguments: Sequence[str]) -> int:
        self._name, self._restarts = _job_name(), int(os.environ.get("SLURM_RESTART_COUNT", 0))
        nodes = os.environ.get("SLURM_JOB_NODELIST", "")
        again = f", after {self._restarts} requeue(s)" * bool(self._restarts)
        say(f"job {self._name} starts on {socket.gethostname()} (nodes: {nodes}){again}: {shlex.join(arguments)}")
        work = Work.of(arguments)
        if work.sweeps:
            os.environ[job.SWEEP] = json.dumps(swept := own_settings(work.sweeps))
            say(f"this task of the sweep has {' and '.join(swept[0])}.")
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # train.threads decides. This only spares torchrun's warning.
        with tempfile.TemporaryDirectory(prefix="cm6-job-") as os.environ[job.FOLDER]:
            return self._conclude(self._watch(work))

    def _watch(self, work: Work) -> int | None:
        """Return the work's exit status, or None if the time limit has come first."""
        output = None if work.prints_a_report else subprocess.PIPE
        is_one_log = output and os.path.sameopenfile(1, 2)  # One pipe then keeps the lines in order.
        errors = subprocess.STDOUT if is_one_log else subprocess.PIPE
        process = subprocess.Popen(work.command_line(), stdout=output, stderr=errors)
        pipes = (process.stdout, sys.stdout), (process.stderr, sys.stderr)
        relays, limit = [relay(pipe, log) for pipe, log in pipes if pipe], _TimeLimit.of(self._name)
        while process.poll() is None:
            if not job.has_sign("pause") and (self._is_cancelled or self._is_time_to_pause(limit)):
                job.give_sign("pause")
                say("the job is being stopped." if self._is_cancelled else "the time limit is near.")
            if limit.left < _LAST_MOMENT and job.has_sign("saved") and not self._is_cancelled:
                limit = _TimeLimit.of(self._name)  # It may have been raised.
                if limit.left < _LAST_MOMENT:
                    return None
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.1)
        for thread in relays:
            thread.join(2)  # A process that the script has left behind may hold the pipe open.
        return process.returncode

    def _is_time_to_pause(self, limit: "_TimeLimit") -> bool:
        """A short job gets SLURM's warning as it starts. It goes by the clock instead, or it would do no work."""
        if limit.seconds > _SHORT_JOB:
            return bool(self._warned_at)
        is_warned = any(at > limit.start + _AT_ONCE for at in self._warned_at)
        return is_warned or limit.left < max(limit.seconds / 5, _LEAST_TO_SAVE)

    def _conclude(self, status: int | None) -> int:
        if self._is_cancelled:
            return 0 if job.has_sign("paused") or not status else 1
        if status or not (status is None or job.has_sign("paused")):
            say(f"job {self._name} has " + (f"failed, with the exit status {status}." if status else "ended."))
            return status or 0
        if not job.has_sign("saved"):
            say(
                "error: the job had to pause before it had done any work, and would do the same after a requeue. "
                "Give it a longer --time, or a later warning with --signal=B:USR1@SECONDS."
            )
            return 1
        if self._restarts >= int(os.environ.get("MAX_REQUEUES", 100)):
            say(f"error: the job is paused after {self._restarts} requeues. Submit it again, or raise MAX_REQUEUES.")
            return 1
        say(f"job {self._name} goes back into the queue.")
        return subprocess.run(["scontrol", "requeue", self._name], check=False).returncode


def _job_name() -> str:
    """One task of an array has the array's own id, by which scontrol would requeue all of its tasks."""
    if "SLURM_JOB_ID" not in os.environ:
        raise UserError("This script runs as a SLURM job. Submit it with sbatch.")
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ["SLURM_JOB_ID"]


@dataclass(frozen=True)
class _TimeLimit:
    start: float  # of the job, on the monotonic clock
    seconds: float

    @classmethod
    def of(cls, name: str) -> "_TimeLimit":
        """Endless if SLURM doesn't answer. Its warning still comes."""
        query = ["squeue", "--noheader", "--format=%M %l", f"--jobs={name}"]
        used, limit, *_ = *subprocess.run(query, capture_output=True, text=True, check=False).stdout.split(), "0", ""
        return cls(time.monotonic() - _seconds(used), _seconds(limit) or math.inf)

    @property
    def left(self) -> float:
        return self.start + self.seconds - time.monotonic()


def _seconds(text: str) -> int:
    """Of one of squeue's times.

    >>> [_seconds(text) for text in ("0:07", "4:00:00", "1-00:00:30", "UNLIMITED")]
    [7, 14400, 86430, 0]
    """
    parts = text.replace("-", ":").split(":")[::-1]
    return sum(int(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False) if part.isdigit())
