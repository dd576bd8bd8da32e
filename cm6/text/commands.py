"""The subcommands of text, and its flags for the engine's."""

from collections.abc import Callable

from cm6.cli.declaring import Answering, Command, Commands, Flags, preparing, render_counts, reporting
from cm6.cli.engine import tracing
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
    trace.flag("--document ID", "list each time that a sample with part of this document was trained on")
    trace.flag("--text TEXT", "list each time that a sample with this string was trained on")
    trace.way(lambda flags: flags.has("document"), tracing("cm6.text.finding:trace_document"))
    trace.way(lambda flags: flags.has("text"), tracing("cm6.text.finding:trace_text"))

    score = commands.eval
    score.section("on documents or conversations, for a model of text")
    score.flag("--documents,--text FILE...", f"the documents to score: {_DOCUMENTS}")
    _add_fields(score)
    _add_pair(score)
    score.flag("--by-token", "also give each token's loss")
    answer = reporting("cm6.text.scoring:score_documents", "cm6.text.scoring:render_scores")
    score.way(lambda flags: flags.has("documents"), answer)

    for command, answering in commands.with_targets.items():
        _add_targets(command, answering)
    commands.blame.flag("--by-token", "name the tokens of each listed sample that matter most")

    commands.export.flag(
        "--format",
        "the format to write; hf is a folder that Hugging Face transformers loads",
        "cm6",
        choices=("cm6", "hf"),
    )
    commands.export.flag("--adapter", "with --format hf, write only the LoRA adapter, which peft loads")
    commands.export.way(_is_for_hf, reporting("cm6.text.hf_export:export_hf", "cm6.store.export:render_export"))


def _is_for_hf(flags: Flags) -> bool:
    return flags["format"] == "hf"


def _add_preparing(commands: Commands) -> None:
    text = _add_tokenizing(commands, "text", "documents")
    _add_fields(text)
    text.flag("--stride N", "how many tokens apart the samples start (default: the block size)")
    text.flag(
        "--separate",
        "give each document its own samples; "
        "by default, the documents are joined and then cut into windows of --block-size tokens",
    )
    text.flag("--end-token TEXT", "the token that ends each document (default: the tokenizer's own)")

    chat = _add_tokenizing(commands, "chat", "conversations")
    _add_pair(chat)
    chat.flag("--date DAY", "the date to give a chat template that asks for one, such as 2025-01-31 (default: today)")
    chat.flag(
        "--id-field NAME",
        "the field that holds each record's id (default: id; a record without one is named FILE:LINE)",
    )

    answer = preparing("cm6.text.tokens:prepare_tokens", _render_preparation)
    tokens = commands.prepare(
        "tokens", "make a curriculum from files of token ids, or from a text's characters", answer
    )
    tokens.flag("source FOLDER_OR_TEXT", "a folder with train and val token files (.bin or .npy), or a UTF-8 text file")
    _add_states(tokens)
    tokens.flag("--stride N", "how many tokens apart the samples start (default: the block size)")
    tokens.flag("--dtype", "the integer type of token files that have no header (default: uint16)", choices=DTYPES)
    tokens.flag(
        "--vocabulary N",
        "the vocabulary's size (default: the number of different characters, or the largest token id plus one)",
    )


def _add_tokenizing(commands: Commands, name: str, what: str) -> Command:
    answer = preparing(f"cm6.text.tokenizing:prepare_{name}", _render_preparation)
    command = commands.prepare(name, f"make a curriculum of {what}, with a tokenizer", answer)
    command.flag("sources FILE...", f"the {what}: {_DOCUMENTS}")
    command.flag(
        "--tokenizer NAME",
        "a model's name on the Hugging Face hub, a tokenizer's folder, or a tokenizer.json",
        required=True,
    )
    _add_states(command)
    command.flag(
        "--validation-share SHARE",
        f"the share of the {what} to hold out for validation (default: "
        f"{DEFAULT_VALIDATION_SHARE}, or a folder's own validation files)",
    )
    command.flag("--workers N", "the number of worker processes (default: one for each core)")
    return command


def _add_pair(command: Command) -> None:
    command.flag(
        "--prompt-field NAME",
        "the field that holds the user's message, if the records have no list of turns such as `messages`",
    )
    command.flag("--completion-field NAME", "the field that holds the answer to --prompt-field")


def _add_fields(command: Command) -> None:
    command.flag("--field NAME", "the field or column that holds the text", "text")
    command.flag(
        "--id-field NAME",
        "the field that holds each record's id (default: id; a record without one is named FILE:LINE)",
    )


def _add_states(command: Command) -> None:
    command.out_flags()
    command.flag("--block-size N", "the most tokens in one sample (the context length)", required=True)
    command.flag(
        "--order",
        "train on the samples shuffled (permuted) or in the input's order (sequential)",
        default="permuted",
        choices=windows.ORDERS,
    )
    command.flag("--seed N", "the random seed, which sets the training order", default=windows.DEFAULT_SEED)


def _add_sample(commands: Commands) -> None:
    answer = reporting("cm6.text.sample:sample", lambda report: printable(report["text"], keep=_LAYOUT))
    sample = commands.new("sample", "generate text from a language model", answer)
    sample.model_flags()
    sample.flag(
        "--prompt TEXT", "the text to continue; token ids, if the model was trained on tokens with no tokenizer"
    )
    sample.flag("--chat", "treat --prompt as a user's message, and answer it using the chat template")
    sample.flag("--system TEXT", "with --chat, a system message")
    sample.flag("--tokens N", "the most tokens to generate", default=500)
    sample.flag("--temperature NUMBER", "higher is more random, and 0 always takes the likeliest token", default=0.8)
    sample.flag("--top-k N", "draw from only the N likeliest tokens")
    sample.flag("--seed N", "the random seed", default=0)
    sample.flag("--device", "where to run the model", default="auto", choices=("auto", "cuda", "cpu"))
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
        notes.append("The conversations that are too long were left out. Raise --block-size to include them.")
    if validation_share != 0 and not report["validation_states"]:
        notes.append(
            "Too little was held out to fill one sample, so there is no validation set. Raise --validation-share."
        )
    if example := report.get("example"):
        notes.append(
            f"\nThe first conversation, with what is trained in ⟦ ⟧:\n\n{printable(example[:4000], keep=_LAYOUT)}"
        )
    return "\n".join([render_counts(report), "", *filter(None, notes)])


def _listing(title: str, names: list[str]) -> str:
    more = f", and {len(names) - _MOST_NAMED:,} more, which --json names" if len(names) > _MOST_NAMED else ""
    return printable(f"{title}: {', '.join(names[:_MOST_NAMED])}{more}.") if names else ""


def _add_targets(command: Command, answering: Callable[[str], Answering]) -> None:
    command.section("in text")
    command.flag("--text TEXT", "use the model's loss on this text")
    command.flag(
        "--prompt TEXT",
        "the text that comes before --text; for a model trained on chat, the user's message that --text answers",
    )
    command.flag("--instead TEXT", "ask why the model says --text and not this: use the difference of their losses")
    command.flag("--documents FILE...", f"use the loss on these documents: {_DOCUMENTS}")
    _add_fields(command)
    _add_pair(command)
    command.way(lambda flags: flags.has("text", "prompt", "instead"), answering("cm6.text.blaming:about_text"))
    command.way(lambda flags: flags.has("documents"), answering("cm6.text.blaming:about_documents"))
