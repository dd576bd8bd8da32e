"""The subcommands of text, and its flags for the engine's."""

from cm6.cli.declaring import Command, Commands, Flags, preparing, render_counts, reporting
from cm6.cli.engine import blaming, tracing
from cm6.tables import printable
from cm6.text import windows
from cm6.text.token_files import DTYPES
from cm6.text.windows import DEFAULT_VALIDATION_SHARE
from cm6.types import Report

_MOST_NAMED = 20
_LAYOUT = "\n\t"
_LISTS = {"Read": "files", "For validation": "validation_files", "Passed over": "passed_over"}
_DOCUMENTS = "JSON, Parquet, Arrow, CSV or text files, or folders of them"


def add_commands(commands: Commands) -> None:
    _add_preparing(commands)
    _add_sample(commands)

    trace = commands.trace
    trace.section("in text")
    trace.flag("--document ID", "list the showings of every state with some of it")
    trace.flag("--text TEXT", "the same, wherever the documents have this string")
    trace.way(lambda flags: flags.has("document"), tracing("cm6.text.finding:trace_document"))
    trace.way(lambda flags: flags.has("text"), tracing("cm6.text.finding:trace_text"))

    score = commands.eval
    score.section("on documents or conversations, for a model of text")
    score.flag("--documents,--text FILE...", _DOCUMENTS)
    _add_fields(score)
    _add_pair(score)
    score.flag("--by-token", "also give each token's loss")
    answer = reporting("cm6.text.scoring:score_documents", "cm6.text.scoring:render_scores")
    score.way(lambda flags: flags.has("documents"), answer)

    blame = commands.blame
    blame.section("in text")
    blame.flag("--text TEXT", "the loss on this")
    blame.flag("--prompt TEXT", "that it follows, or after training on chat, answers")
    blame.flag("--documents FILE...", _DOCUMENTS)
    _add_fields(blame)
    _add_pair(blame)
    blame.way(lambda flags: flags.has("text", "prompt"), blaming("cm6.text.blaming:about_text"))
    blame.way(lambda flags: flags.has("documents"), blaming("cm6.text.blaming:about_documents"))

    commands.export.flag("--format", "hf is for transformers", "cm6", choices=("cm6", "hf"))
    commands.export.flag("--adapter", "with --format hf, only the LoRA adapter, for peft")
    commands.export.way(_is_for_hf, reporting("cm6.text.hf_export:export_hf", "cm6.store.export:render_export"))


def _is_for_hf(flags: Flags) -> bool:
    return flags["format"] == "hf"


def _add_preparing(commands: Commands) -> None:
    text = _add_tokenizing(commands, "text", "documents")
    _add_fields(text)
    text.flag("--stride N", "between windows (default: the block size)")
    text.flag("--separate", "keep the documents apart, in place of windows over them all")
    text.flag("--end-token TEXT", "that closes each document (default: the tokenizer's own)")

    chat = _add_tokenizing(commands, "chat", "conversations")
    _add_pair(chat)
    chat.flag("--date DAY", "such as 2025-01-31, for a chat template that writes the date (default: today)")
    chat.flag("--id-field NAME", "default: id, or without that, FILE:LINE")

    answer = preparing("cm6.text.tokens:prepare_tokens", _render_preparation)
    tokens = commands.prepare("tokens", "make a curriculum of tokens or of characters", answer)
    tokens.flag("source FOLDER_OR_TEXT", "shards for train and val, or UTF-8 text")
    _add_states(tokens)
    tokens.flag("--stride N", "between windows (default: the block size)")
    tokens.flag("--dtype", "of shards with no header (default: uint16)", choices=DTYPES)
    tokens.flag("--vocabulary N", "default: the number of characters, or the largest token plus one")


def _add_tokenizing(commands: Commands, name: str, what: str) -> Command:
    answer = preparing(f"cm6.text.tokenizing:prepare_{name}", _render_preparation)
    command = commands.prepare(name, f"make a curriculum of {what}, with a tokenizer", answer)
    command.flag("sources FILE...", _DOCUMENTS)
    command.flag("--tokenizer NAME", "on the Hugging Face hub, or a folder or a tokenizer.json", required=True)
    _add_states(command)
    command.flag("--validation-share SHARE", f"default: {DEFAULT_VALIDATION_SHARE}, or a folder's validation files")
    command.flag("--workers N", "default: one for each core")
    return command


def _add_pair(command: Command) -> None:
    command.flag("--prompt-field NAME", "that holds the user's turn, in a record with no `messages` or the like")
    command.flag("--completion-field NAME", "that holds the answer")


def _add_fields(command: Command) -> None:
    command.flag("--field NAME", "that holds the text", "text")
    command.flag("--id-field NAME", "default: id, or without that, FILE:LINE")


def _add_states(command: Command) -> None:
    command.out_flags()
    command.flag("--block-size N", "tokens in a state, at most", required=True)
    command.flag("--order", default="permuted", choices=windows.ORDERS)
    command.flag("--seed N", default=windows.DEFAULT_SEED)


def _add_sample(commands: Commands) -> None:
    answer = reporting("cm6.text.sample:sample", lambda report: printable(report["text"], keep=_LAYOUT))
    sample = commands.new("sample", "generate text from a model of tokens", answer)
    sample.model_flags()
    sample.flag("--prompt TEXT", "or token ids, if the tokens came with no text")
    sample.flag("--chat", "answer the prompt, by the chat template")
    sample.flag("--system TEXT", "with --chat, a system message")
    sample.flag("--tokens N", default=500)
    sample.flag("--temperature NUMBER", default=0.8)
    sample.flag("--top-k N", "draw from only the likeliest tokens")
    sample.flag("--seed N", default=0)
    sample.flag("--device", default="auto", choices=("auto", "cuda", "cpu"))
    sample.loops_flag()


def _render_preparation(report: Report, validation_share: float | None = 0) -> str:
    notes = [_listing(title, report.get(key, [])) for title, key in _LISTS.items()]
    edges = [f"{edge}s with {report[f'{edge}_token']}" for edge in ("start", "end") if f"{edge}_token" in report]
    notes += [printable(f"Each document {' and '.join(edges)}")] if edges else []
    if date := report.get("template_date"):
        notes.append(f"The chat template asks for the date, and was given {date}. See --date.")
    notes.append(_listing("Fields that weren't read", list(report.get("unread_fields", ()))))
    notes += [note["text"] for note in report.get("notes", ())]
    if report.get("too_long_conversations"):
        notes.append("The conversations that are too long were left out. A larger --block-size takes them.")
    if validation_share != 0 and not report["validation_states"]:
        notes.append("What was held out fills no state, so there is no validation set. See --validation-share.")
    if example := report.get("example"):
        notes.append(
            f"\nThe first conversation, with what is trained in ⟦ ⟧:\n\n{printable(example[:4000], keep=_LAYOUT)}"
        )
    return "\n".join([render_counts(report), "", *filter(None, notes)])


def _listing(title: str, names: list[str]) -> str:
    more = f", and {len(names) - _MOST_NAMED:,} more, which --json names" if len(names) > _MOST_NAMED else ""
    return printable(f"{title}: {', '.join(names[:_MOST_NAMED])}{more}.") if names else ""
