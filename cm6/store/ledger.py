"""The ledger of what the model saw, kept from what was fed to it and reconciled with the schedule."""

import hashlib
from typing import Any

import numpy as np

from cm6.chess.rows import SHOWINGS, Array
from cm6.data.breakdown import CELLS, Breakdown, breakdown, state_cells, tally
from cm6.data.folder import Curriculum
from cm6.errors import RunFailure, UserError

_FED = np.dtype([("id", "<u8"), ("tie", "<u2")])
_CHUNK = 1 << 20


class _Book:
    """Counts by state and a running hash of the order, for one account of what happened."""

    def __init__(self, states: int) -> None:
        self.counts = np.zeros(states, np.uint8)
        self.order = hashlib.sha256()
        self.entries = 0

    def add(self, ids: Array, ties: Array) -> None:
        fed = np.empty(len(ids), _FED)
        fed["id"], fed["tie"] = ids, ties
        self.order.update(fed.tobytes())
        np.add.at(self.counts, ids, np.uint8(1))
        self.entries += len(ids)


class Ledger:
    """Double-entry: one book follows the batches that reached the model, and the other follows the schedule."""

    def __init__(self, curriculum: Curriculum) -> None:
        self._schedule, self._cells = curriculum.schedule, state_cells(curriculum)
        self._targets = curriculum.manifest.rows.targets
        self._fed, self._scheduled = _Book(len(self._cells)), _Book(len(self._cells))
        self._unique_states, self._exposures = np.zeros((2, len(CELLS)), np.int64)
        self.states_by_times_seen = np.array([len(self._cells)] + [0] * SHOWINGS)

    @property
    def cursor(self) -> int:
        return self._fed.entries

    def record(self, ids: Array, ties: Array) -> None:
        """Enter one finished step, in schedule order."""
        states, showings = np.unique(ids, return_counts=True)
        before = self._fed.counts[states]
        if (over := before + showings > SHOWINGS).any():
            raise RunFailure(f"Ledger: state {states[over.argmax()]} was fed more than {SHOWINGS} times.")
        self._unique_states += tally(self._cells[states[before == 0]])
        self._exposures += tally(self._cells[ids])
        self.states_by_times_seen += np.bincount(before + showings, minlength=SHOWINGS + 1)
        self.states_by_times_seen -= np.bincount(before, minlength=SHOWINGS + 1)
        self._fed.add(ids, ties)

    def totals(self) -> dict[str, int]:
        exposures = int(self._exposures.sum())
        return {
            "cursor": self.cursor,
            "unique_states_seen": int(self._unique_states.sum()),
            "decision_exposures": exposures,
            "prediction_targets": exposures * self._targets,
        }

    def breakdown(self) -> Breakdown:
        return breakdown(self._unique_states, self._exposures, self._targets)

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

    def restore(self, saved: dict[str, Any], cursor: int) -> None:
        """Take over a checkpoint's `exposures`, if the schedule up to `cursor` gives the very same."""
        self._follow_schedule(cursor)
        # A SHA-256 in progress can't be stored, so the schedule's carries on once its digest matches the stored one.
        self._fed.counts, self._fed.order = self._scheduled.counts.copy(), self._scheduled.order.copy()
        self._fed.entries = cursor
        by_count = [tally(self._cells[self._fed.counts >= times]) for times in range(1, SHOWINGS + 1)]
        self._unique_states, self._exposures = by_count[0], np.sum(by_count, axis=0)
        self.states_by_times_seen = -np.diff([len(self._cells), *np.sum(by_count, axis=1), 0])
        for name, expected in self._summary().items():
            if not np.array_equal(saved.get(name, ()), expected):
                raise UserError(f"exposures.{name} disagrees with the schedule at the checkpoint's step")

    def _follow_schedule(self, cursor: int) -> None:
        for start in range(self._scheduled.entries, cursor, _CHUNK):
            entries = self._schedule[start : min(start + _CHUNK, cursor)]
            self._scheduled.add(entries["record"].astype(np.int64), entries["tie"])

    def _summary(self) -> dict[str, Any]:
        return self.totals() | {
            "counts": self._fed.counts.copy(),
            "counts_sha256": hashlib.sha256(self._fed.counts.data).hexdigest(),
            "order_hash": self._fed.order.hexdigest(),
        }
