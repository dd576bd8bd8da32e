"""A limit on the CPU time of a call into code that came with a model. Unlike a signal, it works in any thread."""

import ctypes
import os
import threading
import time
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")

_POLL = 0.1  # seconds
_IDLE_POLLS = 10


class Overdue(BaseException):
    """No `except Exception` within the call can swallow it."""


class _Watch:
    """One thread for all calls, since starting one takes as long as a short call. It ends when they stop coming."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)  # A child has none of its parent's threads.

    def _reset(self) -> None:
        self._lock, self._is_running, self._idle = threading.Lock(), False, 0
        self._deadlines: dict[int, tuple[float, float]] = {}  # by thread: on the wall's clock, and on the process's

    def begin(self, seconds: float) -> None:
        with self._lock:
            self._deadlines[threading.get_ident()] = time.monotonic() + seconds, time.process_time() + seconds
            self._idle = 0
            if not self._is_running:
                threading.Thread(target=self._run, daemon=True).start()
                self._is_running = True

    def end(self) -> None:
        with self._lock:
            self._deadlines.pop(threading.get_ident(), None)

    def _run(self) -> None:
        while True:
            time.sleep(_POLL)
            with self._lock:
                for thread in [thread for thread, due in self._deadlines.items() if _has_passed(*due)]:
                    del self._deadlines[thread]
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(Overdue))
                self._idle += not self._deadlines
                if self._idle > _IDLE_POLLS:
                    self._is_running = False
                    return


def _has_passed(wall: float, computed: float) -> bool:
    """Both, since a process may be suspended, and its other threads may compute on many cores."""
    return time.monotonic() > wall and time.process_time() > computed


_WATCH = _Watch()


def within(seconds: float, call: Callable[[], Result]) -> Result:
    """Raise `Overdue` within the call once the process has computed for that long."""
    _WATCH.begin(seconds)
    try:
        return call()
    finally:
        _WATCH.end()
