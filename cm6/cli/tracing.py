"""`cm6 trace`, which joins the queries of every kind of rows."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cm6.cli.commands import FILES, Answer, add_command, add_data_flag, whole_number
from cm6.errors import UserError
from cm6.types import Array

if TYPE_CHECKING:
    from cm6.store.record import Record

_MOST_SHOWINGS = 100_000


def add_commands(commands: Any) -> None:
    trace = add_command(
        commands, "trace", _trace, "find the states of a step, or the steps of a state, a text or a position"
    )
    trace.add_argument("run", type=Path, metavar="RUN")
    query = trace.add_mutually_exclusive_group()
    query.add_argument("--step", type=whole_number, metavar="N", help="list its states by lane; steps count from 1")
    query.add_argument("--state", type=whole_number, metavar="ID", help="list its showings")
    query.add_argument("--document", metavar="ID", help="list the showings of every window with some of it")
    query.add_argument("--text", metavar="STRING", help="the same, wherever the documents have this string")
    query.add_argument("--fen", help="list the showings of every state with this position")
    query.add_argument("--games", help="say how much of these games has been trained on", **FILES)
    trace.add_argument("--encoding", default="utf-8", metavar="NAME", help="of the games (default: %(default)s)")
    about = "print step, lane, state, showing and loss as CSV; with no query, of every committed exposure"
    trace.add_argument("--csv", action="store_true", help=about)
    add_data_flag(trace)


def _trace(arguments: argparse.Namespace) -> Answer:
    from cm6.report.earlier import with_earlier_training
    from cm6.report.exposures import csv_chunks
    from cm6.store.record import open_record

    if arguments.csv and arguments.json:
        raise UserError("--csv can't go with --json. Leave one out.")
    record = open_record(arguments.run, arguments.data)
    if arguments.csv:
        if earlier := with_earlier_training(record, ({}, ""), None)[1]:
            print(f"cm6: note: the list is of this run. {' '.join(earlier.split())}", file=sys.stderr)
        entries, places = _traced_entries(record, arguments)
        if places and not len(entries):
            print("cm6: note: no training window has it, so the list is empty.", file=sys.stderr)
        return {}, csv_chunks(record, entries)

    def ask_ancestor(ancestor: "Record") -> tuple[dict[str, Any], str]:
        if arguments.state is not None and ancestor.curriculum.manifest != record.curriculum.manifest:
            raise UserError("It was on another curriculum, where the id means another state.")
        return _answer(ancestor, arguments, ancestor.cursor)

    return with_earlier_training(record, _answer(record, arguments), ask_ancestor if arguments.step is None else None)


def _answer(record: "Record", arguments: argparse.Namespace, end: int | None = None) -> tuple[dict[str, Any], str]:
    """Entries from `end` on are left out."""
    from cm6.report.trace import render_trace, trace

    if arguments.games:
        from cm6.chess.overlap import render_overlap, trace_games

        report = trace_games(record, arguments.games, arguments.encoding)
        return report, render_overlap(report)
    entries, places = _traced_entries(record, arguments, must_exist=end is None)
    if places and len(entries) > _MOST_SHOWINGS:
        raise UserError(f"That has {len(entries):,} showings, and over {_MOST_SHOWINGS:,} only --csv lists them.")
    report = trace(record, entries if end is None else entries[entries < end])
    if places:
        from cm6.text.trace import render_places

        showings = render_trace(report, "No step shows it." if end is None else "Those steps didn't show it.")
        return report | places, f"{render_places(places)}\n\n{showings}"
    nothing = "The curriculum has no state with this position." if arguments.fen else "The schedule doesn't show it."
    return report, render_trace(report, nothing if end is None else "Those steps didn't show it.")


def _traced_entries(
    record: "Record", arguments: argparse.Namespace, must_exist: bool = True
) -> tuple[Array, dict[str, Any]]:
    """For a document or a string, with a report of where it stands."""
    if arguments.document is None and arguments.text is None:
        return _entries_by_id(record, arguments), {}
    from cm6.report.trace import state_entries
    from cm6.text.trace import states_of_document, states_of_text

    if arguments.text is not None:
        states, places = states_of_text(record.curriculum, arguments.text)
    else:
        states, places = states_of_document(record.curriculum, arguments.document)
        if must_exist and not places["places"] and not record.folder.lineage.exists():  # A parent may have had it.
            like = record.curriculum.describe(0, 0)["origin"]["document"]
            raise UserError(f"No document has the id {arguments.document!r:.80}. The first one's is {like!r:.80}.")
    return state_entries(record, states), places


def _entries_by_id(record: "Record", arguments: argparse.Namespace) -> Array:
    from cm6.report.trace import state_entries, step_entries

    if arguments.step is not None:
        return step_entries(record, arguments.step)
    if arguments.state is not None:
        return state_entries(record, np.array([arguments.state]))
    if arguments.fen is not None:
        from cm6.chess.trace import states_with

        return state_entries(record, states_with(record.curriculum, arguments.fen))
    if arguments.games:
        from cm6.chess.overlap import states_of_games

        return state_entries(record, states_of_games(record.curriculum, arguments.games, arguments.encoding))
    if not arguments.csv:
        raise UserError(
            "Say what to trace with --step, --state, --document, --text, --fen or --games, or list all with --csv."
        )
    return record.exposed(np.arange(record.cursor))
