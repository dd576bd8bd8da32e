"""`cm6 trace`: which states a step saw, and which steps saw some states."""

from typing import Any

import numpy as np

from cm6.data.curriculum import entries_of
from cm6.data.plan import EMPTY
from cm6.errors import UserError
from cm6.report.showings import describe_entries, showings_table
from cm6.store.record import Record
from cm6.types import Array


def step_entries(record: Record, step: int) -> Array:
    """By lane."""
    if not 1 <= step <= record.plan.steps:
        raise UserError(f"--step must be from 1 to {record.plan.steps}, the run's last.")
    entries = record.plan.entries(step).ravel()
    return entries[entries != EMPTY]


def state_entries(record: Record, ids: Array) -> Array:
    wanted = np.zeros(record.curriculum.states, bool)
    if ((ids < 0) | (ids >= len(wanted))).any():
        raise UserError(f"--state must be from 0 to {len(wanted) - 1}, the curriculum's last.")
    wanted[ids] = True
    return np.concatenate(list(entries_of(record.curriculum, wanted)))


def trace(record: Record, entries: Array) -> dict[str, Any]:
    return {"committed_step": record.step, "cursor": record.cursor, "showings": describe_entries(record, entries)}


def render_trace(report: dict[str, Any], otherwise: str = "Nothing is shown.") -> str:
    if not (showings := report["showings"]):
        return otherwise
    committed, states = sum(showing["committed"] for showing in showings), {showing["state"] for showing in showings}
    return (
        f"{showings_table(showings)}\n\n{len(showings):,} showing(s) of {len(states):,} state(s); "
        f"{committed:,} committed as of step {report['committed_step']:,}."
    )
