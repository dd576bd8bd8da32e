"""torchrun, without its tracebacks. A process that fails has said why, and one that pauses hasn't failed."""

import importlib
import logging
import os
import signal
import socket
import sys

_CPP_LOG_LEVEL = "TORCH_CPP_LOG_LEVEL"


def _import_torch_quietly() -> None:
    """Or a node that outlives the first prints a C++ stack for its next heartbeat. The workers keep their warnings."""
    if _CPP_LOG_LEVEL not in os.environ:
        os.environ[_CPP_LOG_LEVEL] = "ERROR"
        importlib.import_module("torch")  # It reads the variable once, now.
        del os.environ[_CPP_LOG_LEVEL]


def main() -> int:
    _import_torch_quietly()
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    logging.disable(logging.ERROR)
    try:
        run.main(sys.argv[1:])
    except SignalException as error:
        return 128 + error.sigval
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode > 0:
            return failure.exitcode
        hint = ", as happens when memory runs out" if failure.exitcode == -signal.SIGKILL else ""
        print(
            f"cm6: rank {rank} on {socket.gethostname()} was ended by {failure.signal_name()}{hint}.", file=sys.stderr
        )
        return 128 - failure.exitcode
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
