"""The subcommands that ask what a run saw, and whether it is exact."""

import argparse
from pathlib import Path
from typing import Any

from cm6.cli import tracing
from cm6.cli.commands import Answer, add_code_flags, add_command, add_data_flag, add_page_flag, whole_number, with_page


def add_commands(commands: Any) -> None:
    inspect = add_command(commands, "inspect", _inspect, "show what a curriculum holds or what a run has seen")
    inspect.add_argument("folders", type=Path, nargs="+", metavar="RUN_OR_DIR", help="several runs go side by side")
    add_page_flag(inspect, "report.html")
    add_data_flag(inspect)

    tracing.add_commands(commands)

    compare = add_command(
        commands, "compare", _compare, "say whether two runs ended byte-identical, or where they part"
    )
    compare.add_argument("first", type=Path, metavar="RUN_A")
    compare.add_argument("second", type=Path, metavar="RUN_B")

    replay = add_command(
        commands, "replay", _replay, "recompute the steps between two checkpoints and compare the bytes"
    )
    replay.add_argument("run", type=Path, metavar="RUN")
    replay.add_argument("--from", dest="first", type=whole_number, metavar="STEP", help="default: the one before --to")
    replay.add_argument("--to", dest="last", type=whole_number, metavar="STEP", help="default: the newest checkpoint")
    replay.add_argument("--trust-code", action="store_true", help="import the task that the run names")
    add_data_flag(replay)

    verify = add_command(commands, "verify", _verify, "check the chain from a run's seed and data to its weights")
    verify.add_argument("run", type=Path, metavar="RUN")
    verify.add_argument("--export", type=Path, metavar="DIR", help="an export of the run, to check too")
    verify.add_argument("--full", action="store_true", help="recompute every step, and not just the last interval")
    add_code_flags(verify)
    add_data_flag(verify)


def _inspect(arguments: argparse.Namespace) -> Answer:
    from cm6.report.inspect import inspect
    from cm6.report.inspection import render_inspection
    from cm6.report.page import render_page
    from cm6.report.sweep import inspect_runs, render_runs, render_runs_page

    folder, *others = arguments.folders
    if others:
        runs = inspect_runs(arguments.folders)
        return runs, with_page(render_runs(runs), arguments.html, lambda: render_runs_page(runs))
    report, name = inspect(folder, arguments.data), folder.resolve().name
    return report, with_page(
        render_inspection(report), arguments.html, lambda: render_page(report, name, _board_picture)
    )


def _board_picture(fen: str, target: str) -> tuple[str, str]:
    from cm6.chess.notation import board_picture

    return board_picture(fen, target)


def _compare(arguments: argparse.Namespace) -> Answer:
    from cm6.report.compare import compare, render_comparison

    report = compare(arguments.first, arguments.second)
    return report, render_comparison(report)


def _replay(arguments: argparse.Namespace) -> Answer:
    from cm6.train.replay import render_replay, replay

    report = replay(arguments.run, arguments.first, arguments.last, arguments.data, arguments.trust_code)
    return report, render_replay(report)


def _verify(arguments: argparse.Namespace) -> Answer:
    from cm6.verify.chain import render_verification, verify

    options = {name: getattr(arguments, name) for name in ("data", "export", "full", "task", "trust_code")}
    report = verify(arguments.run, **options)
    return report, render_verification(report)
