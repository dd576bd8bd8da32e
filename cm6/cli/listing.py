"""The list of commands in `cm6 --help`, grouped by job."""

import argparse
import shutil
import textwrap
from enum import Enum

_INDENT = 12  # of what a command does


class Job(Enum):
    PREPARE = "prepare data"
    TRAIN = "train"
    LOOK = "look at a run"
    CHECK = "check a run"
    EXPLAIN = "ask which data caused something"
    USE = "use the model"


class Listing:
    """Holds the parser's subcommands, and lists them at the end of its help."""

    def __init__(self, parser: argparse.ArgumentParser) -> None:
        self._parser = parser
        self.subparsers = parser.add_subparsers(required=True, metavar="COMMAND", help="one of the commands below")
        self._lines: dict[Job, list[str]] = {job: [] for job in Job}

    def add(self, job: Job, name: str, about: str) -> None:
        width = max(shutil.get_terminal_size().columns - 2, 3 * _INDENT)
        first = f"  {name} ".ljust(_INDENT)
        self._lines[job] += textwrap.wrap(about, width, initial_indent=first, subsequent_indent=" " * _INDENT)
        groups = ["\n".join([f"{one.value}:", *lines]) for one, lines in self._lines.items() if lines]
        self._parser.epilog = "\n\n".join([*groups, "`cm6 COMMAND --help` explains a command's flags."])
