"""The `cm6` command. Each subcommand imports what it needs when it runs, so that few of them load torch."""

import argparse
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from cm6 import __version__
from cm6.errors import RunFailure, UserError, explain
from cm6.files import json_text
from cm6.prepare.recipe import Recipe

Answer = tuple[dict[str, Any], str]  # the report, and the same as text


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        report, text = arguments.answer(arguments)
    except (UserError, RunFailure, OSError) as error:
        print(f"cm6: error: {explain(error)}", file=sys.stderr)
        return 1 if isinstance(error, RunFailure) else 2
    except KeyboardInterrupt:
        return 130
    print(json_text(report) if arguments.json else text + "\n", end="")
    return 1 if report.get("status") == "FAIL" else 0


def _prepare_chess(arguments: argparse.Namespace) -> Answer:
    from cm6.prepare.chess import prepare_chess
    from cm6.report.preparation import render_preparation

    recipe = Recipe(**{field.name: getattr(arguments, field.name) for field in fields(Recipe)})
    report = prepare_chess(recipe, arguments.out, arguments.workers)
    outcome = f"{arguments.out} has passed the audit and is ready." if arguments.out else "Nothing was written."
    return report, f"{render_preparation(report)}\n\n{outcome}"


def _generate(arguments: argparse.Namespace) -> Answer:
    from cm6.prepare.generated import generate

    generate(arguments.out, arguments.games, arguments.seed)
    text = f"Generated {arguments.games:,} games between two built-in players, and a book, in {arguments.out}."
    return {"games": arguments.games}, f"{text}\nNo person or engine played them."


def _audit(arguments: argparse.Namespace) -> Answer:
    from cm6.audit.review import audit
    from cm6.report.preparation import audit_report, render_audit

    report = audit_report(audit(arguments.folder, arguments.full))
    return report, render_audit(report)


def _inspect(arguments: argparse.Namespace) -> Answer:
    from cm6.report.inspect import inspect, render_inspection

    report = inspect(arguments.folder)
    return report, render_inspection(report)


def _compare(arguments: argparse.Namespace) -> Answer:
    from cm6.report.compare import compare, render_comparison

    report = compare(arguments.first, arguments.second)
    return report, render_comparison(report)


def _replay(arguments: argparse.Namespace) -> Answer:
    from cm6.report.replay import render_replay, replay

    report = replay(arguments.run, arguments.first, arguments.last, arguments.data)
    return report, render_replay(report)


def whole_number(text: str) -> int:
    """Not negative. 500000, 500_000 and 5e5 are all fine."""
    number = int(text) if text.isdigit() else float(text)
    if not 0 <= number < 2**63 or number != int(number):
        raise ValueError(text)
    return int(number)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cm6", description="The tools around training. To train: torchrun --nproc_per_node=2 -m cm6.train --help"
    )
    parser.add_argument("--version", action="version", version=f"cm6 {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    kinds = commands.add_parser("prepare", help="make a curriculum").add_subparsers(required=True, metavar="KIND")

    def command(group: Any, name: str, answer: Callable[[argparse.Namespace], Answer], about: str) -> Any:
        subparser = group.add_parser(name, help=about, description=about, allow_abbrev=False)
        subparser.add_argument("--json", action="store_true", help="print one JSON object")
        subparser.set_defaults(answer=answer)
        return subparser

    _add_chess_flags(command(kinds, "chess", _prepare_chess, "make a curriculum from games, books and tablebases"))

    generate = command(commands, "generate", _generate, "generate games and a book to try cm6 with")
    generate.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    generate.add_argument("--games", type=whole_number, default=1500, metavar="N", help="default: %(default)s")
    generate.add_argument("--seed", type=whole_number, default=0, metavar="N", help="default: %(default)s")

    audit = command(commands, "audit", _audit, "check a curriculum, and mark it ready if it passes")
    audit.add_argument("folder", type=Path, metavar="DIR")
    audit.add_argument("--full", action="store_true", help="check the legality of every target, not of a sample")

    inspect = command(commands, "inspect", _inspect, "show what a curriculum holds or what a run has seen")
    inspect.add_argument("folder", type=Path, metavar="RUN_OR_DIR")

    compare = command(commands, "compare", _compare, "say whether two runs ended byte-identical, or where they part")
    compare.add_argument("first", type=Path, metavar="RUN_A")
    compare.add_argument("second", type=Path, metavar="RUN_B")

    replay = command(commands, "replay", _replay, "recompute the steps between two checkpoints and compare the bytes")
    replay.add_argument("run", type=Path, metavar="RUN")
    replay.add_argument("--from", dest="first", type=whole_number, metavar="STEP", help="default: the one before --to")
    replay.add_argument("--to", dest="last", type=whole_number, metavar="STEP", help="default: the newest checkpoint")
    replay.add_argument("--data", type=Path, metavar="DIR", help="the curriculum, if it has moved")
    return parser


def _add_chess_flags(parser: argparse.ArgumentParser) -> None:
    for flag, about in (
        ("--source0", "PGN files (.pgn, .zst, .gz, .bz2), or folders of them"),
        ("--source1", "the second source's; without it, the first one's games are dealt to both"),
        ("--book", "opening books: Polyglot .bin, Lichess openings .tsv, .pgn repertoires, or folders of them"),
    ):
        files: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "FILE"}
        parser.add_argument(flag, type=Path, required=flag == "--source0", help=about, **files)
    parser.add_argument("--syzygy", type=Path, metavar="DIR", help="a folder of Syzygy tables (.rtbw and .rtbz)")
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("--out", type=Path, metavar="DIR", help="the new curriculum")
    target.add_argument("--dry-run", action="store_true", help="only report what it would hold")
    parser.add_argument("--max-states", type=whole_number, metavar="N", help="at most this many training states")
    for name, about in (
        ("seed", "of every choice and of the schedule"),
        ("theory_share", "theory's largest share of the states"),
        ("random_endgames", "at most this many random tablebase positions"),
        ("validation_share", "the share of games held out"),
        ("validation_states", "at most this many validation states"),
        ("max_slots", "the ceiling on serialized slots, 123 to a state"),
        ("max_theory_slots", "the ceiling on theory's slots"),
    ):
        default = getattr(Recipe, name)
        number, metavar = (float, "FRACTION") if isinstance(default, float) else (whole_number, "N")
        flag = f"--{name.replace('_', '-')}"
        parser.add_argument(flag, type=number, default=default, metavar=metavar, help=f"{about} (default: {default})")
    parser.add_argument("--workers", type=whole_number, metavar="N", help="processes (default: one for each core)")
