"""The subcommands that use a trained model."""

import argparse
import sys
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from cm6.cli.commands import FILES, Answer, add_command, add_data_flag, whole_number
from cm6.context import DEFAULT_RATING

_MODEL: dict[str, Any] = {"type": Path, "metavar": "RUN", "help": "a run, one checkpoint, or the folder of an export"}


def add_commands(commands: Any) -> None:
    about = "score a model on games, puzzles or theory; with none named, on its validation set and theory"
    score = add_command(commands, "eval", _eval, about)
    score.add_argument("model", **_MODEL)
    score.add_argument("--games", help="PGN files, or folders of them", **FILES)
    score.add_argument("--all-moves", action="store_true", help="keep the first 10 plies and moves under 30 seconds")
    score.add_argument("--held-out", action="store_true", help="only the games that the curriculum's split holds out")
    score.add_argument("--puzzles", type=Path, metavar="CSV", help="Lichess puzzles")
    rating = "that both players are given in puzzles (default: %(default)s)"
    score.add_argument("--rating", type=whole_number, default=DEFAULT_RATING, metavar="N", help=rating)
    score.add_argument("--theory", action="store_true", help="a sample of the curriculum's theory")
    score.add_argument("--source", type=int, choices=(0, 1), default=0, help="of the games and puzzles (default: 0)")
    score.add_argument("--device", choices=("auto", "cuda", "cpu"), default="auto")
    add_data_flag(score)

    add_command(commands, "uci", _uci, "play chess as a UCI engine", reports=False).add_argument("model", **_MODEL)

    export = add_command(commands, "export", _export, "write the weights as safetensors with their config")
    export.add_argument("model", **_MODEL)
    export.add_argument("--out", type=Path, metavar="DIR", help="a new folder (default: RUN/export)")
    export.add_argument("--onnx", action="store_true", help="also write model.onnx; needs the onnx extra")


def _eval(arguments: argparse.Namespace) -> Answer:
    from cm6.evaluate.request import Request, evaluate
    from cm6.report.evaluation import render_evaluation

    report = evaluate(Request(**{field.name: getattr(arguments, field.name) for field in fields(Request)}))
    return report, render_evaluation(report)


def _uci(arguments: argparse.Namespace) -> Answer:
    from cm6.play.uci import serve

    # A GUI may send a player's name in any encoding.
    serve(arguments.model, (line.decode(errors="replace") for line in sys.stdin.buffer), partial(print, flush=True))
    return {}, ""


def _export(arguments: argparse.Namespace) -> Answer:
    from cm6.play.export import export

    model = arguments.model
    out = arguments.out or (model.with_suffix(".export") if model.is_file() else model / "export")
    report = export(model, out, arguments.onnx)
    return report, f"Wrote {', '.join(report['files'])} in {out}, with the weights after step {report['step']:,}."
