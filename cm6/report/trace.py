"""`cm6 trace`: which states a step saw, and which steps saw a state or a position."""

from typing import Any

import numpy as np

from cm6.chess.context import POSITION_SLOTS
from cm6.chess.readers.encoder import encode_next
from cm6.chess.readers.games import Unusable, read_fen
from cm6.chess.readers.lines import Line
from cm6.chess.rows import Array
from cm6.data.places import entries_of
from cm6.data.plan import EMPTY
from cm6.errors import UserError
from cm6.hashing import position_hashes
from cm6.report.showings import describe_entries, require_chess, showings_table
from cm6.store.record import Record


def trace_step(record: Record, step: int) -> dict[str, Any]:
    if not 1 <= step <= record.plan.steps:
        raise UserError(f"--step must be from 1 to {record.plan.steps}, the run's last.")
    entries = record.plan.entries(step).ravel()
    return _report(record, entries[entries != EMPTY])


def trace_state(record: Record, state: int) -> dict[str, Any]:
    if not 0 <= state < len(record.curriculum.x):
        raise UserError(f"--state must be from 0 to {len(record.curriculum.x) - 1}, the curriculum's last.")
    return _showings_of(record, np.array([state]))


def trace_fen(record: Record, fen: str) -> dict[str, Any]:
    """Every state with this board, turn, castling and en passant, whatever its history, players and counters."""
    require_chess(record.curriculum, "--fen")
    if len(fen.split()) < 3:
        raise UserError("--fen needs the side to move and the castling rights too. Put the whole FEN in quotes.")
    try:
        x = encode_next([Line(read_fen(" ".join(fen.split()[:4])))]).x
    except Unusable as error:
        raise UserError(f"--fen: {error}. Give a position of standard chess.") from error
    curriculum = record.curriculum
    ids = np.flatnonzero(curriculum.position == position_hashes(x)[0])
    return _showings_of(record, ids[(curriculum.x[ids, POSITION_SLOTS] == x[:, POSITION_SLOTS]).all(axis=1)])


def _showings_of(record: Record, ids: Array) -> dict[str, Any]:
    wanted = np.zeros(len(record.curriculum.x), bool)
    wanted[ids] = True
    return _report(record, np.concatenate(list(entries_of(record.curriculum, wanted))))


def _report(record: Record, entries: Array) -> dict[str, Any]:
    return {"committed_step": record.step, "cursor": record.cursor, "showings": describe_entries(record, entries)}


def render_trace(report: dict[str, Any]) -> str:
    if not (showings := report["showings"]):
        return "The curriculum has no state with this position."
    committed, states = sum(showing["committed"] for showing in showings), {showing["state"] for showing in showings}
    return (
        f"{showings_table(showings)}\n\n{len(showings):,} showing(s) of {len(states):,} state(s); "
        f"{committed:,} committed as of step {report['committed_step']:,}."
    )
