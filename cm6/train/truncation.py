"""Reading a mapped file that has been cut short raises SIGBUS, which would end the process without a word."""

import ctypes
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cm6.data.gate import Verified


@contextmanager
def explaining_truncation(verified: Verified, record: Callable[[str], object]) -> Iterator[None]:
    """A handler set through `signal` would run only after the read, which never ends. This one runs within it."""
    set_handler = ctypes.CDLL(None).signal
    set_handler.argtypes, set_handler.restype = (ctypes.c_int, ctypes.c_void_p), ctypes.c_void_p

    def explain(number: int) -> None:
        if name := verified.touched():
            print(f"cm6: error: {verified.failure(name)}", file=sys.stderr, flush=True)
            record(str(verified.failure(name)))
            os._exit(1)
        set_handler(number, previous)  # It has another cause, and will come again.

    handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(explain)
    previous = set_handler(signal.SIGBUS, handler)
    try:
        yield
    finally:
        set_handler(signal.SIGBUS, previous)
