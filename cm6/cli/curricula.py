"""The subcommands that make and check curricula."""

import argparse
from dataclasses import asdict
from pathlib import Path
from typing import Any

from cm6.cli import chess_data, text_data
from cm6.cli.commands import Answer, add_command, add_passes_flag, ready, whole_number
from cm6.errors import UserError
from cm6.report.curricula import render_audit, render_counts


def add_commands(commands: Any) -> None:
    kinds = commands.add_parser("prepare", help="make a curriculum").add_subparsers(required=True, metavar="KIND")
    _add_arrays_flags(add_command(kinds, "arrays", _prepare_arrays, "make a curriculum of any named arrays"))
    text_data.add_commands(kinds)
    chess_data.add_commands(commands, kinds)

    mix = add_command(commands, "mix", _mix, "make one curriculum of several, by passes or shares, in stages")
    mix.add_argument("recipe", type=Path, metavar="RECIPE.yaml")
    mix.add_argument("--out", type=Path, metavar="DIR", help="the new curriculum")
    mix.add_argument("--dry-run", action="store_true", help="only report what it would hold")

    audit = add_command(commands, "audit", _audit, "check a curriculum, and mark it ready if it passes")
    audit.add_argument("folder", type=Path, metavar="DIR")
    audit.add_argument("--full", action="store_true", help="check the legality of every target, not of a sample")


def _add_arrays_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="SOURCE", help="an .npz, or a folder of .npy files")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the new curriculum")
    parser.add_argument("--validation", type=Path, metavar="SOURCE", help="held-out rows of the same arrays")
    add_passes_flag(parser)
    parser.add_argument("--seed", type=whole_number, default=0, metavar="N", help="of the order (default: 0)")


def _prepare_arrays(arguments: argparse.Namespace) -> Answer:
    from cm6.api.arrays import prepare_arrays

    options = {name: getattr(arguments, name) for name in ("validation", "passes", "seed")}
    report = prepare_arrays(arguments.source, arguments.out, **options)
    return report, ready(render_counts(report), arguments.out)


def _mix(arguments: argparse.Namespace) -> Answer:
    from cm6.mix.build import mix, render_mix
    from cm6.mix.recipe import read_recipe

    if not (arguments.out or arguments.dry_run):
        raise UserError("Name the new curriculum with --out DIR, or add --dry-run.")
    out = None if arguments.dry_run else arguments.out
    report = mix(read_recipe(arguments.recipe), out)
    return report, ready(render_mix(report), out)


def _audit(arguments: argparse.Namespace) -> Answer:
    from cm6.audit.review import audit

    verdict = audit(arguments.folder, arguments.full)
    report = {"status": "FAIL" if verdict.problems() else "PASS"} | asdict(verdict)
    return report, render_audit(report)
