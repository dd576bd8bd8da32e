"""The subcommands that use a trained model."""

import argparse
import sys
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from cm6.chess.context import DEFAULT_RATING
from cm6.chess.prepare.filters import Filters
from cm6.cli.chess_data import add_filter_flags, filters_of
from cm6.cli.commands import FILES, Answer, add_command, add_data_flag, add_page_flag, whole_number, with_page
from cm6.cli.text_data import add_field_flags
from cm6.data.manifest import TOKENIZER
from cm6.errors import UserError
from cm6.tables import printable

_MODEL: dict[str, Any] = {"type": Path, "metavar": "RUN", "help": "a run, one checkpoint, or the folder of an export"}
_LOOPS: dict[str, Any] = {"type": whole_number, "metavar": "M", "help": "a smaller budget for a looped model"}
_FOR_CHESS = "other", "games", "all_moves", "held_out", "test", "puzzles", "theory", *vars(Filters())
_FOR_TEXT = "id_field", "every_checkpoint", "by_token", "html"


def add_commands(commands: Any) -> None:
    about = "score a model on documents, games, puzzles or theory; with none named, on its chess validation set"
    score = add_command(commands, "eval", _eval, about)
    score.add_argument("model", **_MODEL)
    score.add_argument("other", type=Path, nargs="?", metavar="OTHER", help="a second, for its paired difference")
    score.add_argument("--games", help="PGN files, or folders of them", **FILES)
    score.add_argument("--encoding", default="utf-8", metavar="NAME", help="of the games (default: %(default)s)")
    score.add_argument("--all-moves", action="store_true", help="keep the first 10 plies and moves under 30 seconds")
    score.add_argument("--held-out", action="store_true", help="only the games that the curriculum's split holds out")
    score.add_argument("--test", action="store_true", help="only the games that its --test-share left untouched")
    score.add_argument("--puzzles", type=Path, metavar="CSV", help="Lichess puzzles")
    rating = "that both players are given in puzzles (default: %(default)s)"
    score.add_argument("--rating", type=whole_number, default=DEFAULT_RATING, metavar="N", help=rating)
    score.add_argument("--theory", action="store_true", help="a sample of the curriculum's theory")
    score.add_argument("--source", type=int, choices=(0, 1), default=0, help="of the games and puzzles (default: 0)")
    score.add_argument("--device", choices=("auto", "cuda", "cpu"), default="auto")
    score.add_argument("--loops", **_LOOPS)
    add_data_flag(score)
    add_filter_flags(score.add_argument_group("filters on the games"))
    text = score.add_argument_group("for a model of text")
    text.add_argument("--documents", "--text", help="JSONL, Parquet or text files, or folders of them", **FILES)
    add_field_flags(text)
    text.add_argument("--every-checkpoint", action="store_true", help="score each one that the run keeps")
    text.add_argument("--by-token", action="store_true", help="also give each token's loss")
    add_page_flag(text, "eval.html")

    uci = add_command(commands, "uci", _uci, "play chess as a UCI engine", reports=False)
    uci.add_argument("model", **_MODEL)
    uci.add_argument("--loops", **_LOOPS)

    sample = add_command(commands, "sample", _sample, "generate text from a model of token windows")
    sample.add_argument("model", **_MODEL)
    sample.add_argument("--prompt", metavar="TEXT", help="or token ids, if the tokens came with no text")
    sample.add_argument("--tokens", type=whole_number, default=500, metavar="N", help="default: %(default)s")
    sample.add_argument("--temperature", type=float, default=0.8, metavar="T", help="default: %(default)s")
    sample.add_argument("--top-k", type=whole_number, metavar="K", help="draw from only the likeliest tokens")
    sample.add_argument("--seed", type=whole_number, default=0, metavar="N", help="default: %(default)s")
    sample.add_argument("--loops", **_LOOPS)
    add_data_flag(sample)

    export = add_command(commands, "export", _export, "write the weights as safetensors with their config")
    export.add_argument("model", **_MODEL)
    export.add_argument("--out", type=Path, metavar="DIR", help="a new folder (default: RUN/export, or RUN/hf)")
    export.add_argument("--onnx", action="store_true", help="also write model.onnx; needs the onnx extra")
    export.add_argument("--format", choices=("cm6", "hf"), default="cm6", help="hf is for transformers (default: cm6)")
    add_data_flag(export)


def _eval(arguments: argparse.Namespace) -> Answer:
    if misplaced := [name for name in (_FOR_CHESS if arguments.documents else _FOR_TEXT) if getattr(arguments, name)]:
        flag = "OTHER" if misplaced[0] == "other" else f"--{misplaced[0].replace('_', '-')}"
        raise UserError(f"{flag} {'does not go' if arguments.documents else 'goes only'} with --documents.")
    return _eval_text(arguments) if arguments.documents else _eval_chess(arguments)


def _eval_text(arguments: argparse.Namespace) -> Answer:
    from cm6.text.evaluate import evaluate_text
    from cm6.text.scores import render_scores_page

    names = "model", "documents", "field", "id_field", "every_checkpoint", "by_token", "device", "loops", "data"
    report, text = evaluate_text(**{name: getattr(arguments, name) for name in names})
    return report, with_page(text, arguments.html, lambda: render_scores_page(report, arguments.model.resolve().name))


def _eval_chess(arguments: argparse.Namespace) -> Answer:
    from cm6.chess.evaluate.report import render_evaluation
    from cm6.chess.evaluate.request import Request, evaluate

    arguments.filters = filters_of(arguments)
    report = evaluate(Request(**{field.name: getattr(arguments, field.name) for field in fields(Request)}))
    return report, render_evaluation(report)


def _uci(arguments: argparse.Namespace) -> Answer:
    from cm6.chess.play.uci import serve

    # A GUI may send a player's name in any encoding.
    commands = (line.decode(errors="replace") for line in sys.stdin.buffer)
    serve(arguments.model, commands, partial(print, flush=True), arguments.loops)
    return {}, ""


def _sample(arguments: argparse.Namespace) -> Answer:
    from cm6.store.weights import load_weights
    from cm6.text.sample import sample

    options = {name: getattr(arguments, name) for name in ("prompt", "tokens", "temperature", "top_k", "seed", "loops")}
    report = sample(load_weights(arguments.model), **options, data=arguments.data)
    return report, printable(report["text"], keep="\n\t")


def _export(arguments: argparse.Namespace) -> Answer:
    from cm6.store.export import write_export
    from cm6.store.weights import load_weights
    from cm6.text.codec import sound_tokenizer, tokenizer_home
    from cm6.text.hf_export import export_hf

    model, name = arguments.model, "export" if arguments.format == "cm6" else "hf"
    out = arguments.out or (model.with_suffix(f".{name}") if model.is_file() else model / name)
    weights, files = load_weights(model), {}
    if arguments.onnx:
        from cm6.chess.play.onnx import onnx_files

        files = onnx_files(weights)
    if arguments.format == "hf":
        report = export_hf(weights, out, arguments.data)
    else:
        if weights.rows.tokenizer:
            files[TOKENIZER] = sound_tokenizer(
                tokenizer_home(weights, arguments.data), weights.rows.tokenizer
            ).read_bytes()
        report = write_export(weights, out, files)
    return report, f"Wrote {', '.join(report['files'])} in {out}, with the weights after step {report['step']:,}."
