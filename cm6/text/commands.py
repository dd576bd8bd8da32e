"""The subcommands of text, and its flags for the engine's."""

from cm6.cli.declaring import Command, Commands, Flags, preparing, render_counts, reporting
from cm6.cli.engine import tracing
from cm6.tables import printable
from cm6.text import windows
from cm6.text.token_files import DTYPES
from cm6.text.windows import DEFAULT_VALIDATION_SHARE
from cm6.types import Report

_MOST_NAMED = 20
_DOCUMENTS = "JSONL, Parquet or text files, or folders of them"


def add_commands(commands: Commands) -> None:
    _add_preparing(commands)
    _add_sample(commands)

    trace = commands.trace
    trace.section("in text")
    trace.flag("--document ID", "list the showings of every window with some of it")
    trace.flag("--text TEXT", "the same, wherever the documents have this string")
    trace.way(lambda flags: flags.has("document"), tracing("cm6.text.finding:trace_document"))
    trace.way(lambda flags: flags.has("text"), tracing("cm6.text.finding:trace_text"))

    score = commands.eval
    score.section("on documents, for a model of text")
    score.flag("--documents,--text FILE...", _DOCUMENTS)
    _add_fields(score)
    score.flag("--by-token", "also give each token's loss")
    answer = reporting("cm6.text.scoring:score_documents", "cm6.text.scoring:render_scores")
    score.way(lambda flags: flags.has("documents"), answer)

    commands.export.flag("--format", "hf is for transformers", "cm6", choices=("cm6", "hf"))
    commands.export.way(_is_for_hf, reporting("cm6.text.hf_export:export_hf", "cm6.store.weights:render_export"))


def _is_for_hf(flags: Flags) -> bool:
    return flags["format"] == "hf"


def _add_preparing(commands: Commands) -> None:
    answer = preparing("cm6.text.tokenizing:prepare_text", _render_preparation)
    text = commands.prepare("text", "make a curriculum of documents, with a tokenizer", answer)
    text.flag("sources FILE...", _DOCUMENTS)
    text.flag("--tokenizer NAME", "on the Hugging Face hub, or a folder or a tokenizer.json", required=True)
    _add_windows(text)
    _add_fields(text)
    text.flag("--end-token TEXT", "that closes each document (default: the tokenizer's own)")
    text.flag("--validation-share SHARE", "of the documents", DEFAULT_VALIDATION_SHARE)
    text.flag("--workers N", "default: one for each core")

    answer = preparing("cm6.text.tokens:prepare_tokens", _render_preparation)
    tokens = commands.prepare("tokens", "make a curriculum of tokens or of characters", answer)
    tokens.flag("source FOLDER_OR_TEXT", "shards for train and val, or UTF-8 text")
    _add_windows(tokens)
    tokens.flag("--dtype", "of shards with no header (default: uint16)", choices=DTYPES)
    tokens.flag("--vocabulary N", "default: the number of characters, or the largest token plus one")


def _add_fields(command: Command) -> None:
    command.flag("--field NAME", "that holds the text", "text")
    command.flag("--id-field NAME", "default: id, or without that, FILE:LINE")


def _add_windows(command: Command) -> None:
    command.out_flags()
    command.flag("--block-size N", "tokens in a window", required=True)
    command.flag("--stride N", "between windows (default: the block size)")
    command.flag("--order", default="permuted", choices=windows.ORDERS)
    command.flag("--seed N", default=windows.DEFAULT_SEED)


def _add_sample(commands: Commands) -> None:
    answer = reporting("cm6.text.sample:sample", lambda report: printable(report["text"], keep="\n\t"))
    sample = commands.new("sample", "generate text from a model of token windows", answer)
    sample.model_flags()
    sample.flag("--prompt TEXT", "or token ids, if the tokens came with no text")
    sample.flag("--tokens N", default=500)
    sample.flag("--temperature NUMBER", default=0.8)
    sample.flag("--top-k N", "draw from only the likeliest tokens")
    sample.flag("--seed N", default=0)
    sample.loops_flag()


def _render_preparation(report: Report, validation_share: float = 0) -> str:
    notes = [_listing("Read", report["files"]), _listing("Passed over", report["passed_over"])]
    if "end_token" in report:
        notes.append(printable(f"Each document ends with {report['end_token']}"))
    if validation_share and not report["validation_states"]:
        notes.append("What was held out fills no window, so there is no validation set. See --validation-share.")
    return "\n".join([render_counts(report), "", *filter(None, notes)])


def _listing(title: str, names: list[str]) -> str:
    more = f", and {len(names) - _MOST_NAMED:,} more, which --json names" if len(names) > _MOST_NAMED else ""
    return printable(f"{title}: {', '.join(names[:_MOST_NAMED])}{more}.") if names else ""
