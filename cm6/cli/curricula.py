"""The subcommands that make and check curricula."""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import Any

from cm6.cli.commands import FILES, Answer, add_command, whole_number
from cm6.prepare.recipe import Recipe


def add_commands(commands: Any) -> None:
    kinds = commands.add_parser("prepare", help="make a curriculum").add_subparsers(required=True, metavar="KIND")
    _add_chess_flags(add_command(kinds, "chess", _prepare_chess, "make a curriculum from games, books and tablebases"))

    generate = add_command(commands, "generate", _generate, "generate games and a book to try cm6 with")
    generate.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    generate.add_argument("--games", type=whole_number, default=1500, metavar="N", help="default: %(default)s")
    generate.add_argument("--seed", type=whole_number, default=0, metavar="N", help="default: %(default)s")

    audit = add_command(commands, "audit", _audit, "check a curriculum, and mark it ready if it passes")
    audit.add_argument("folder", type=Path, metavar="DIR")
    audit.add_argument("--full", action="store_true", help="check the legality of every target, not of a sample")


def _add_chess_flags(parser: argparse.ArgumentParser) -> None:
    for flag, about in (
        ("--source0", "PGN files (.pgn, .zst, .gz, .bz2), or folders of them"),
        ("--source1", "the second source's; without it, the first one's games are dealt to both"),
        ("--book", "opening books: Polyglot .bin, Lichess openings .tsv, .pgn repertoires, or folders of them"),
    ):
        parser.add_argument(flag, required=flag == "--source0", help=about, **FILES)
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
