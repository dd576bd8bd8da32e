"""The subcommands that make curricula of text."""

import argparse
from pathlib import Path
from typing import Any

from cm6.cli.commands import Answer, add_command, add_passes_flag, in_passes, ready, whole_number
from cm6.report.curricula import render_counts
from cm6.tables import printable
from cm6.text import windows
from cm6.text.shards import DTYPES

_MOST_NAMED = 20


def add_commands(kinds: Any) -> None:
    _add_tokens_flags(add_command(kinds, "tokens", _prepare_tokens, "make a curriculum of windows of tokens or text"))


def _add_tokens_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="FOLDER_OR_TEXT", help="shards for train and val, or UTF-8 text")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the new curriculum")
    parser.add_argument("--block-size", type=whole_number, required=True, metavar="N", help="tokens in a window")
    parser.add_argument("--stride", type=whole_number, metavar="N", help="between windows (default: the block size)")
    parser.add_argument("--order", choices=windows.ORDERS, default="permuted", help="default: %(default)s")
    seed: dict[str, Any] = {"type": whole_number, "default": windows.DEFAULT_SEED, "help": "default: %(default)s"}
    parser.add_argument("--seed", metavar="N", **seed)
    add_passes_flag(parser)
    parser.add_argument("--dtype", choices=DTYPES, help="of shards with no header (default: uint16)")
    vocabulary = "default: the number of characters, or the largest token plus one"
    parser.add_argument("--vocabulary", type=whole_number, metavar="N", help=vocabulary)


def _prepare_tokens(arguments: argparse.Namespace) -> Answer:
    from cm6.text.prepare import prepare_tokens

    names = ("source", "block_size", "stride", "order", "seed", "dtype", "vocabulary")
    report = in_passes(
        arguments, lambda out: prepare_tokens(out=out, **{name: getattr(arguments, name) for name in names})
    )
    counts = render_counts({name: value for name, value in report.items() if isinstance(value, int)})
    files = [_listing("Read", report["files"]), _listing("Passed over", report["passed_over"])]
    return report, ready("\n".join([counts, "", *filter(None, files)]), arguments.out)


def _listing(title: str, names: list[str]) -> str:
    more = f", and {len(names) - _MOST_NAMED:,} more, which --json names" if len(names) > _MOST_NAMED else ""
    return printable(f"{title}: {', '.join(names[:_MOST_NAMED])}{more}.") if names else ""
