"""torchrun, without its tracebacks. A process that fails has said why, and one that pauses hasn't failed."""

import logging
import signal
import socket
import sys

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError


def main() -> int:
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
