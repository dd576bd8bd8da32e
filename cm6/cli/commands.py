"""What the subcommands have in common."""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Answer = tuple[dict[str, Any], str | Iterator[str]]  # the report, and the same as text or as pieces of a long text

FILES: dict[str, Any] = {"type": Path, "nargs": "+", "action": "extend", "default": [], "metavar": "FILE"}


def add_command(
    group: Any, name: str, answer: Callable[[argparse.Namespace], Answer], about: str, reports: bool = True
) -> argparse.ArgumentParser:
    parser = group.add_parser(name, help=about, description=about, allow_abbrev=False)
    parser.set_defaults(answer=answer, json=False)
    if reports:
        parser.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def add_data_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, metavar="DIR", help="the run's curriculum, if it has moved")


def whole_number(text: str) -> int:
    """Not negative. 500000, 500_000 and 5e5 are all fine."""
    number = int(text) if text.isdigit() else float(text)
    if not 0 <= number < 2**63 or number != int(number):
        raise argparse.ArgumentTypeError(f"expected a whole number, at least 0 and less than 2**63, not {text:.40}")
    return int(number)


def ready(text: str, out: Path | None) -> str:
    return f"{text}\n\n" + (f"{out} has passed the audit and is ready." if out else "Nothing was written.")
