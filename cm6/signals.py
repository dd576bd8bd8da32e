"""Turns signals into a request to pause, and ties a worker's life to its launcher's."""

import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn

from cm6.parallel import die_with_parent

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)


class _Interrupted(SystemExit, KeyboardInterrupt):
    """Ctrl-C, which a script may catch as usual. If the script doesn't, it ends with no traceback."""


@dataclass
class Signals:
    received: int = 0

    def listen(self) -> None:
        def note(number: int, frame: object) -> None:
            self.received = self.received or number

        for number in _SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, note)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Listen for a while, and then put the caller's handlers back."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        handlers = {number: signal.getsignal(number) for number in _SIGNALS}
        self.listen()
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def pass_on(self) -> None:
        """Give a signal that has come to the handler that it was meant for."""
        if self.received:
            signal.raise_signal(self.received)

    def end_the_script(self) -> NoReturn:
        """After a pause. If the script has a handler of its own for the signal, that runs first."""
        handler = signal.getsignal(self.received) if self.received else None
        if handler is signal.default_int_handler:
            raise _Interrupted(0)
        if callable(handler):
            self.pass_on()
        raise SystemExit(0)

    def release(self) -> None:
        """Let signals end the process after all, also one that has come already."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.default_int_handler)
        if self.received:
            raise KeyboardInterrupt

    def ignore(self) -> None:
        """Python puts the default actions back as it exits, and a late signal would turn success into failure."""
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_IGN)


def die_with_launcher() -> None:
    """Otherwise, a killed torchrun leaves its workers training as orphans."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return
    die_with_parent()
    # The launcher may have died before that call. Its store listens before any worker starts, so a refusal tells.
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        try:
            socket.create_connection((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])), timeout=5).close()
        except ConnectionRefusedError:
            raise SystemExit("cm6: the launcher has gone, so this process stops too") from None
        except OSError:
            pass  # A slow or unknown host is for torch's rendezvous to retry and report.
