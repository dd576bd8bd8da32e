"""The ledger of what the model saw, kept from what was fed to it and reconciled with the schedule."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from cm6.data.breakdown import Breakdown, breakdown, tally
from cm6.data.curriculum import Curriculum
from cm6.data.plan import WITHHELD
from cm6.errors import RunFailure, UserError
from cm6.types import Array

_FED = np.dtype([("id", "<u8"), ("tie", "<u2")])
_CHUNK = 1 << 20


class _Book:
    """Counts by state and a running hash of the order, for one account of what happened."""

    def __init__(self, states: int) -> None:
        self.counts = np.zeros(states, np.uint8)
        self.order = hashlib.sha256()
        self.entries = 0

    def add(self, ids: Array, ties: Array) -> None:
        """A WITHHELD entry is only counted as that."""
        self.entries += len(ids)
        ids, ties = ids[ids != WITHHELD], ties[ids != WITHHELD]
        fed = np.empty(len(ids), _FED)
        fed["id"], fed["tie"] = ids, ties
        self.order.update(fed.tobytes())
        np.add.at(self.counts, ids, np.uint8(1))


class Ledger:
    """Double-entry: one book follows the batches that reached the model, and the other follows the schedule."""

    def __init__(self, curriculum: Curriculum) -> None:
        self._schedule, self._cells = curriculum.schedule, curriculum.cells()
        self._is_withheld = curriculum.is_withheld
        self._targets, self._most = curriculum.manifest.rows.targets, curriculum.most_showings
        self._fed, self._scheduled = _Book(len(self._cells)), _Book(len(self._cells))
        self._names = tuple(curriculum.cell_names)
        self._totals = np.zeros((2, len(self._names)), np.int64)  # each cell's unique states and exposures
        self.states_by_times_seen = np.array([len(self._cells)] + [0] * self._most)

    @property
    def cursor(self) -> int:
        return self._fed.entries

    def record(self, ids: Array, ties: Array) -> None:
        """Enter one finished step, in schedule order."""
        fed = ids[ids != WITHHELD]
        states, showings = np.unique(fed, return_counts=True)
        before = self._fed.counts[states]
        after, cells = before + showings, len(self._names)
        if (over := after > self._most).any():
            raise RunFailure(f"Ledger: state {states[over.argmax()]} was fed more than {self._most} times.")
        self._totals[0] += np.bincount(self._cells[states[before == 0]], minlength=cells)
        self._totals[1] += np.bincount(self._cells[fed], minlength=cells)
        self.states_by_times_seen += np.bincount(after, minlength=self._most + 1)
        self.states_by_times_seen -= np.bincount(before, minlength=self._most + 1)
        self._fed.add(ids, ties)

    def totals(self) -> dict[str, int]:
        unique_states, exposures = self._totals.sum(1).tolist()
        withheld = self.cursor - exposures
        return ({"withheld_entries": withheld} if withheld else {}) | {
            "cursor": self.cursor,
            "unique_states_seen": unique_states,
            "decision_exposures": exposures,
            "prediction_targets": exposures * self._targets,
        }

    def breakdown(self) -> Breakdown:
        return breakdown(self._names, self._totals, self._targets)

    def reconciled(self, cursor: int) -> dict[str, Any]:
        """A checkpoint's `exposures`, once the model is shown to have seen the schedule up to `cursor` exactly."""
        self._follow_schedule(cursor)
        if (wrong := self._fed.counts != self._scheduled.counts).any():
            state = wrong.argmax()
            raise RunFailure(
                f"Ledger: counts disagree with the schedule at cursor {cursor:,}: state {state} was fed "
                f"{self._fed.counts[state]} times instead of {self._scheduled.counts[state]}."
            )
        if self._fed.order.digest() != self._scheduled.order.digest():
            raise RunFailure(
                f"Ledger: order_hash disagrees with the schedule at cursor {cursor:,}: wrong order or tie."
            )
        return self._summary()

    def restore(self, saved: dict[str, Any], cells: Iterable[str], cursor: int) -> None:
        """Take over a checkpoint's `exposures`, if the schedule up to `cursor` gives the very same.

        The run keeps the cells that it began with, as cm6 0.1 counted token windows in the first of eighteen.
        """
        self._names = tuple(cells)
        self.assume(cursor)
        for name, expected in self._summary().items():
            if not np.array_equal(saved.get(name, ()), expected):
                raise UserError(f"exposures.{name} disagrees with the schedule at the checkpoint's step")

    def assume(self, cursor: int) -> None:
        """Take the schedule up to `cursor` for fed."""
        if cursor < self._scheduled.entries:
            self._scheduled = _Book(len(self._cells))
        self._follow_schedule(cursor)
        # A SHA-256 in progress can't be stored, so the schedule's carries on once its digest matches the stored one.
        self._fed.counts, self._fed.order = self._scheduled.counts.copy(), self._scheduled.order.copy()
        self._fed.entries = cursor
        self._totals = tally(self._cells, self._fed.counts, len(self._names))
        parts = np.array_split(self._fed.counts, 1 + len(self._cells) // _CHUNK)
        self.states_by_times_seen = np.sum([np.bincount(part, minlength=self._most + 1) for part in parts], axis=0)

    def _follow_schedule(self, cursor: int) -> None:
        for start in range(self._scheduled.entries, cursor, _CHUNK):
            entries = self._schedule[start : min(start + _CHUNK, cursor)]
            ids = entries["record"].astype(np.int64)
            self._scheduled.add(np.where(self._is_withheld(ids), WITHHELD, ids), entries["tie"])

    def _summary(self) -> dict[str, Any]:
        return self.totals() | {
            "counts": self._fed.counts.copy(),
            "counts_sha256": hashlib.sha256(self._fed.counts.data).hexdigest(),
            "order_hash": self._fed.order.hexdigest(),
        }
