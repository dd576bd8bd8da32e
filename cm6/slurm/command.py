"""From the batch script's arguments to the command that starts their processes, on one node or several."""

import os
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cm6.errors import UserError

_SHARING = (
    "train",
    "blame",
    "effect",
    "diagnose",
    "replay",
)  # the commands that divide their work among torchrun's processes
_USAGE = "Give a script, as in my_script.py ARGUMENT..., a command, as in cm6 blame RUN, or the flags of cm6 train."


@dataclass(frozen=True)
class Work:
    arguments: list[str]  # of Python
    sweeps: list[str]
    command: str | None = None  # of cm6

    @classmethod
    def of(cls, given: Sequence[str]) -> Self:
        """`--sweep` comes before a script, whose own flags are never read. For `cm6 train`, it may come anywhere."""
        sweeps, words = _without_sweeps(given, only_first=True)
        if words[:2] == ["-m", "cm6"]:
            words = words[1:]
        if words and words[0].startswith("--"):
            words = ["cm6", "train", *words]
        if words[:2] == ["cm6", "train"]:
            later, words = _without_sweeps(words, only_first=False)
            return cls(["-m", *words], sweeps + later, "train")
        if words[1:] and words[0] == "cm6":
            if sweeps:
                raise UserError(f"--sweep is for training, and not for cm6 {words[1]}. Leave it out.")
            return cls(["-m", *words], sweeps, words[1])
        if words and (Path(words[0]).is_file() or (words[0] == "-m" and words[1:])):
            return cls(words, sweeps)
        raise UserError(f"There is no file {words[0]} in {Path.cwd()}. {_USAGE}" if words else _USAGE)

    @property
    def prints_a_report(self) -> bool:
        """Then its standard output may be CSV or JSON."""
        return self.command not in (None, "train") or (self.command == "train" and "--json" in self.arguments)

    def command_line(self) -> list[str]:
        if self.command not in (None, *_SHARING):
            return [sys.executable, *self.arguments]
        environment, nodes = os.environ, int(os.environ.get("SLURM_JOB_NUM_NODES", 1))
        processes = environment.get("PROCESSES") or environment.get("SLURM_GPUS_ON_NODE") or 2
        torchrun = [sys.executable, "-m", "cm6.slurm.torchrun", f"--nproc_per_node={processes}"]
        # After the two dashes, torchrun leaves alone a flag that looks like one of its own.
        program = ["-m", "--", *self.arguments[1:]] if self.arguments[0] == "-m" else ["--", *self.arguments]
        if nodes == 1:
            return [*torchrun, "--standalone", *program]
        # One torchrun for each node, with the cores of all its tasks, however many sbatch was asked for.
        cores = int(environment.get("SLURM_CPUS_PER_TASK", 1)) * int(environment.get("SLURM_NTASKS_PER_NODE", 1))
        srun = ["srun", f"--ntasks={nodes}", "--ntasks-per-node=1", f"--cpus-per-task={cores}"]
        job, host = int(environment["SLURM_JOB_ID"]), environment.get("RENDEZVOUS_HOST") or socket.gethostname()
        meeting = [f"--rdzv-id={job}.{environment.get('SLURM_RESTART_COUNT', 0)}", "--rdzv-backend=c10d"]
        meeting += [f"--nnodes={nodes}", f"--rdzv-endpoint={host}:{20000 + job % 10000}"]
        return [*srun, *torchrun, *meeting, *program]


def _without_sweeps(words: Sequence[str], only_first: bool) -> tuple[list[str], list[str]]:
    sweeps, others, left = list[str](), list[str](), iter(words)
    for word in left:
        if word.partition("=")[0] != "--sweep" or (others and only_first):
            others.append(word)
        else:
            sweeps.append(word.partition("=")[2] or next(left, ""))
    return sweeps, others
