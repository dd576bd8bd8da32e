"""Runs any subcommand but `train`. Each imports what it needs when it runs, so that few of them load torch."""

import argparse
import io
import signal
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor

from cm6 import __version__, builtin
from cm6.cli.declaring import Answer, Flags
from cm6.cli.engine import engine_commands
from cm6.cli.listing import Listing
from cm6.errors import RunFailure, UserError, explain, is_out_of_memory
from cm6.files import json_text
from cm6.report.page import Page, page_path
from cm6.signals import die_with_launcher

_EXIT_STATUS = {"FAIL": 1, "UNPROVEN": 3}
_TAKE_MEMORY = "max_states", "random_endgames", "validation_states", "workers", "block_size"


def answer(argv: Sequence[str]) -> int:
    flags = Flags(_parser().parse_args(argv))
    die_with_launcher()
    try:
        report, text = _report(flags)
    except (UserError, RunFailure, OSError) as error:
        print(f"cm6: error: {explain(error)}", file=sys.stderr)
        return 1 if isinstance(error, RunFailure) else 2
    except (MemoryError, RuntimeError) as error:
        if not (is_out_of_memory(error) or isinstance(error, BrokenExecutor)):
            raise
        cause = "memory ran out" if is_out_of_memory(error) else "a worker was killed, most likely for lack of memory"
        print(f"cm6: error: {cause}. {_less(flags)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    if report.get("rank"):  # Under torchrun, the leader speaks for all. torchrun would end it if another failed first.
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # A report may have any character.
    try:
        pieces = text if isinstance(text, Iterator) else [f"{text}\n" if text else ""]
        sys.stdout.writelines([json_text(report)] if flags["json"] else pieces)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has all it wants.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.raise_signal(signal.SIGPIPE)
    return _EXIT_STATUS.get(str(report.get("status")), 0)


def _report(flags: Flags) -> Answer:
    """A page goes to its file, and comes back as text."""
    path = flags["html"] and page_path(flags["html"], "--html")
    report, page = flags.command.answer(flags)
    if not isinstance(page, Page):
        return report, page
    if path:
        page.write(path)
    return report, f"{page}\n\nWrote {path}." if path else str(page)


def _less(flags: Flags) -> str:
    names = [spelling for name, spelling in flags.command.spellings.items() if name in _TAKE_MEMORY]
    less = f"Lower {' or '.join(names)}" if names else "Give it less input"
    return f"{less}, or ask for more memory."


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cm6",
        description=(
            "cm6 trains PyTorch models reproducibly, and can prove which samples they saw.\n"
            "To train your own model, call cm6.fit from Python. docs/tutorial.md shows how."
        ),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"cm6 {__version__}")
    commands = engine_commands(Listing(parser))
    for path in builtin.COMMANDS:
        builtin.load(path)(commands)
    return parser
