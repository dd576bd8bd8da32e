"""A real torchrun in the background, and its workers as Linux sees them."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self, TypeVar

Value = TypeVar("Value")

CHECKOUT = Path(__file__).parent.parent


def wait_for(condition: Callable[[], Value | None], what: str, seconds: float = 180, pause: float = 0.02) -> Value:
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > give_up:
            raise TimeoutError(f"Waited {seconds} s for {what}.")
        time.sleep(pause)
    return value


def is_alive(pid: int) -> bool:
    """A zombie is not, unless its other threads still hold its files."""
    with suppress(OSError):
        zombie = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
        return not zombie or len(list(Path(f"/proc/{pid}/task").iterdir())) > 1
    return False


class Job:
    """`torchrun FLAGS... SCRIPT ARGUMENTS...`, killed at the end of its `with` block."""

    def __init__(
        self,
        arguments: Sequence[str | Path],
        processes: int = 2,
        flags: Sequence[str] = ("--standalone",),
        script: Path = CHECKOUT / "train.py",
        environment: Mapping[str, str] = {},
    ) -> None:
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        words = [f"--nproc_per_node={processes}", *flags, str(script), *map(str, arguments)]
        self.launcher = self._start(words, {"OMP_NUM_THREADS": "1", **os.environ, **environment})

    def _start(self, arguments: list[str], environment: dict[str, str]) -> "subprocess.Popen[bytes]":
        command = [sys.executable, "-m", "torch.distributed.run", *arguments]
        return subprocess.Popen(command, stdout=self._log, stderr=subprocess.STDOUT, env=environment)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.launcher.kill()
        self.launcher.wait()
        self._log.close()

    @property
    def output(self) -> str:
        return Path(self._log.name).read_text()

    @property
    def running(self) -> bool:
        return self.launcher.poll() is None

    def wait(self) -> int:
        return self.launcher.wait(timeout=300)

    def workers(self) -> dict[int, int]:
        """The process id of each rank that has started."""
        pids = {}
        for children in Path(f"/proc/{self.launcher.pid}/task").glob("*/children"):
            with suppress(OSError):
                for pid in children.read_text().split():
                    for variable in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
                        if variable.startswith(b"RANK="):
                            pids[int(variable[5:])] = int(pid)
        return pids
