"""The subcommands that make curricula of text."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cm6.cli.commands import Answer, add_command, add_passes_flag, in_passes, ready, whole_number
from cm6.report.curricula import render_counts
from cm6.tables import printable
from cm6.text import windows
from cm6.text.corpus import DEFAULT_VALIDATION_SHARE
from cm6.text.shards import DTYPES

_MOST_NAMED = 20


def add_commands(kinds: Any) -> None:
    _add_text_flags(add_command(kinds, "text", _prepare_text, "make a curriculum of documents, with a tokenizer"))
    _add_tokens_flags(add_command(kinds, "tokens", _prepare_tokens, "make a curriculum of tokens or of characters"))


def add_field_flags(parser: Any) -> None:
    parser.add_argument("--field", default="text", metavar="NAME", help="that holds the text (default: %(default)s)")
    parser.add_argument("--id-field", metavar="NAME", help="default: id, or without that, FILE:LINE")


def _add_text_flags(parser: argparse.ArgumentParser) -> None:
    about = "JSONL, Parquet or text files, or folders of them"
    parser.add_argument("sources", type=Path, nargs="+", metavar="FILE", help=about)
    about = "a name on the Hugging Face hub, a folder or a tokenizer.json"
    parser.add_argument("--tokenizer", required=True, metavar="NAME_OR_FILE", help=about)
    _add_window_flags(parser)
    add_field_flags(parser)
    parser.add_argument("--end-token", metavar="TEXT", help="that closes each document (default: the tokenizer's own)")
    share: dict[str, Any] = {"default": DEFAULT_VALIDATION_SHARE, "help": "of the documents (default: %(default)s)"}
    parser.add_argument("--validation-share", type=float, metavar="SHARE", **share)
    parser.add_argument("--workers", type=whole_number, metavar="N", help="default: one for each core")


def _add_window_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the new curriculum")
    parser.add_argument("--block-size", type=whole_number, required=True, metavar="N", help="tokens in a window")
    parser.add_argument("--stride", type=whole_number, metavar="N", help="between windows (default: the block size)")
    parser.add_argument("--order", choices=windows.ORDERS, default="permuted", help="default: %(default)s")
    seed: dict[str, Any] = {"type": whole_number, "default": windows.DEFAULT_SEED, "help": "default: %(default)s"}
    parser.add_argument("--seed", metavar="N", **seed)
    add_passes_flag(parser)


def _add_tokens_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="FOLDER_OR_TEXT", help="shards for train and val, or UTF-8 text")
    _add_window_flags(parser)
    parser.add_argument("--dtype", choices=DTYPES, help="of shards with no header (default: uint16)")
    vocabulary = "default: the number of characters, or the largest token plus one"
    parser.add_argument("--vocabulary", type=whole_number, metavar="N", help=vocabulary)


def _prepare_text(arguments: argparse.Namespace) -> Answer:
    from cm6.text.tokenizing import prepare_text

    names = "sources", "tokenizer", "field", "id_field", "end_token", "validation_share", "workers"
    return _prepared(arguments, prepare_text, *names)


def _prepare_tokens(arguments: argparse.Namespace) -> Answer:
    from cm6.text.prepare import prepare_tokens

    return _prepared(arguments, prepare_tokens, "source", "dtype", "vocabulary")


def _prepared(arguments: argparse.Namespace, prepare: Callable[..., dict[str, Any]], *names: str) -> Answer:
    options = {name: getattr(arguments, name) for name in (*names, "block_size", "stride", "order", "seed")}
    report = in_passes(arguments, lambda out: prepare(out=out, **options))
    counts = render_counts({name: value for name, value in report.items() if isinstance(value, int)})
    notes = [_listing("Read", report["files"]), _listing("Passed over", report["passed_over"])]
    if "end_token" in report:
        notes.append(printable(f"Each document ends with {report['end_token']}"))
        if arguments.validation_share and not report["validation_states"]:
            notes.append("What was held out fills no window, so there is no validation set. See --validation-share.")
    return report, ready("\n".join([counts, "", *filter(None, notes)]), arguments.out)


def _listing(title: str, names: list[str]) -> str:
    more = f", and {len(names) - _MOST_NAMED:,} more, which --json names" if len(names) > _MOST_NAMED else ""
    return printable(f"{title}: {', '.join(names[:_MOST_NAMED])}{more}.") if names else ""
