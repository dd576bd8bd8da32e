"""What the subcommands have in common."""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from cm6.errors import UserError
from cm6.files import atomic_write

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


def add_code_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trust-code", action="store_true", help="import the task that the run names")
    parser.add_argument("--task", metavar="FILE.py:CLASS", help="import this one instead")


def add_page_flag(parser: Any, default: str) -> None:
    about = f"also write a page with plots (default: {default})"
    parser.add_argument("--html", type=Path, nargs="?", const=default, metavar="FILE", help=about)


def with_page(text: str, path: Path | None, render: Callable[[], str]) -> str:
    if path is None:
        return text
    if path.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--html would write {path}. Give a name that ends in .html.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(render().encode(errors="replace"))
    return f"{text}\n\nWrote {path}."


def add_passes_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--passes", type=float, default=1, metavar="N", help="up to 255, or a fraction (default: 1)")


def in_passes(arguments: argparse.Namespace, prepare: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
    """`prepare` is given its folder, which is None in a dry run."""
    from cm6.mix.build import with_passes

    if arguments.passes == 1 or arguments.out is None:
        return prepare(arguments.out)
    return with_passes(prepare, arguments.out, arguments.passes, arguments.seed)


def whole_number(text: str) -> int:
    """Not negative. 500000, 500_000 and 5e5 are all fine."""
    number = int(text) if text.isdigit() else float(text)
    if not 0 <= number < 2**63 or number != int(number):
        raise argparse.ArgumentTypeError(f"expected a whole number, at least 0 and less than 2**63, not {text:.40}")
    return int(number)


def ready(text: str, out: Path | None) -> str:
    return f"{text}\n\n" + (f"{out} has passed the audit and is ready." if out else "Nothing was written.")
