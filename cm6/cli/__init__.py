"""The `cm6` command. Each subcommand imports what it needs when it runs, so that few of them load torch."""

import argparse
import signal
import sys
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor

from cm6 import __version__
from cm6.cli import curricula, experiments, models, runs
from cm6.errors import RunFailure, UserError, explain, is_out_of_memory
from cm6.files import json_text

_EXIT_STATUS = {"FAIL": 1, "UNPROVEN": 3}
_TAKE_MEMORY = "max_states", "random_endgames", "validation_states", "workers", "block_size"


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        report, text = arguments.answer(arguments)
    except (UserError, RunFailure, OSError) as error:
        print(f"cm6: error: {explain(error)}", file=sys.stderr)
        return 1 if isinstance(error, RunFailure) else 2
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "chess":
            raise
        print("cm6: error: this needs python-chess, which is missing. Run: pip install chess", file=sys.stderr)
        return 2
    except (MemoryError, RuntimeError) as error:
        if not (is_out_of_memory(error) or isinstance(error, BrokenExecutor)):
            raise
        cause = "memory ran out" if is_out_of_memory(error) else "a worker was killed, most likely for lack of memory"
        print(f"cm6: error: {cause}. {_less(arguments)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    try:
        pieces = [text and text + "\n"] if isinstance(text, str) else text
        sys.stdout.writelines([json_text(report)] if arguments.json else pieces)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has all it wants.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.raise_signal(signal.SIGPIPE)
    return _EXIT_STATUS.get(str(report.get("status")), 0)


def _less(arguments: argparse.Namespace) -> str:
    flags = [f"--{name.replace('_', '-')}" for name in _TAKE_MEMORY if name in arguments]
    return f"Lower {' or '.join(flags)}, or ask for more." if flags else "Give it less input, or ask for more."


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cm6", description="The tools around training. To train: torchrun --nproc_per_node=2 -m cm6.train --help"
    )
    parser.add_argument("--version", action="version", version=f"cm6 {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for group in (curricula, runs, experiments, models):
        group.add_commands(commands)
    return parser
