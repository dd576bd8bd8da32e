"""A job's log, in which each line has its time."""

import io
import sys
import threading
import time
from typing import IO, TextIO

_WRITING = threading.Lock()


def say(text: str) -> None:
    _write(f"cm6: {text}\n", sys.stderr)


def relay(source: IO[bytes], log: TextIO) -> threading.Thread:
    """Copy a process's output as it comes. Each redrawing of a progress bar becomes a line."""

    def copy() -> None:
        for line in io.TextIOWrapper(source, "utf-8", "replace"):
            _write(line.rstrip("\n") + "\n", log)

    thread = threading.Thread(target=copy, daemon=True)
    thread.start()
    return thread


def _write(line: str, log: TextIO) -> None:
    with _WRITING:
        try:
            log.buffer.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {line}".encode(errors="replace"))
            log.buffer.flush()
        except OSError:  # A full disk must not block the processes, which may still be able to save elsewhere.
            pass
