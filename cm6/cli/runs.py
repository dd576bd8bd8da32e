"""The subcommands that ask what a run saw, and whether it is exact."""

import argparse
from pathlib import Path
from typing import Any

from cm6.cli.commands import FILES, Answer, add_command, add_data_flag, whole_number
from cm6.errors import UserError
from cm6.files import atomic_write


def add_commands(commands: Any) -> None:
    inspect = add_command(commands, "inspect", _inspect, "show what a curriculum holds or what a run has seen")
    inspect.add_argument("folder", type=Path, metavar="RUN_OR_DIR")
    page: dict[str, Any] = {
        "nargs": "?",
        "const": "report.html",
        "help": "also write a page with plots (default: report.html)",
    }
    inspect.add_argument("--html", type=Path, metavar="FILE", **page)
    add_data_flag(inspect)

    trace = add_command(commands, "trace", _trace, "find the states of a step, or the steps of a state or position")
    trace.add_argument("run", type=Path, metavar="RUN")
    query = trace.add_mutually_exclusive_group(required=True)
    query.add_argument("--step", type=whole_number, metavar="N", help="list its states by lane; steps count from 1")
    query.add_argument("--state", type=whole_number, metavar="ID", help="list its showings")
    query.add_argument("--fen", help="list the showings of every state with this position")
    query.add_argument("--games", help="say how much of these games has been trained on", **FILES)
    add_data_flag(trace)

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
    add_data_flag(replay)


def _inspect(arguments: argparse.Namespace) -> Answer:
    from cm6.report.inspect import inspect
    from cm6.report.inspection import render_inspection
    from cm6.report.page import render_page

    if arguments.html and arguments.html.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--html would write {arguments.html}. Give a name that ends in .html.")
    report = inspect(arguments.folder, arguments.data)
    if not arguments.html:
        return report, render_inspection(report)
    arguments.html.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(arguments.html) as file:
        file.write(render_page(report, arguments.folder.resolve().name).encode(errors="replace"))
    return report, f"{render_inspection(report)}\n\nWrote {arguments.html}."


def _trace(arguments: argparse.Namespace) -> Answer:
    from cm6.chess.overlap import render_overlap, trace_games
    from cm6.report.trace import render_trace, trace_fen, trace_state, trace_step
    from cm6.store.record import open_record

    record = open_record(arguments.run, arguments.data)
    if arguments.games:
        report = trace_games(record, arguments.games)
        return report, render_overlap(report)
    if arguments.step is not None:
        report = trace_step(record, arguments.step)
    else:
        report = trace_fen(record, arguments.fen) if arguments.state is None else trace_state(record, arguments.state)
    return report, render_trace(report)


def _compare(arguments: argparse.Namespace) -> Answer:
    from cm6.report.compare import compare, render_comparison

    report = compare(arguments.first, arguments.second)
    return report, render_comparison(report)


def _replay(arguments: argparse.Namespace) -> Answer:
    from cm6.train.replay import render_replay, replay

    report = replay(arguments.run, arguments.first, arguments.last, arguments.data)
    return report, render_replay(report)
