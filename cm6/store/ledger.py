"""The ledger of what the model saw, kept from what was fed to it and reconciled with the schedule."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from cm6.data.curriculum import Curriculum
from cm6.data.gather import fed_entries
from cm6.data.plan import WITHHELD
from cm6.errors import RunFailure, UserError
from cm6.types import Array

Breakdown = dict[str, dict[str, int]]

_FED = np.dtype([("id", "<u8"), ("tie", "<u2")])
_CHUNK = 1 << 20


class _Book:
    """Counts by state and a running hash of the order, for one account of what happened."""

    def __init__(self, curriculum: Curriculum) -> None:
        self.counts = np.zeros(curriculum.states, curriculum.schedule.dtype["ordinal"])
        self.order = hashlib.sha256()
        self.entries = 0

    def add(self, ids: Array, ties: Array) -> None:
        """A WITHHELD entry is only counted as that."""
        self.entries += len(ids)
        ids, ties = ids[ids != WITHHELD], ties[ids != WITHHELD]
        fed = np.empty(len(ids), _FED)
        fed["id"], fed["tie"] = ids, ties
        self.order.update(fed.tobytes())
        np.add.at(self.counts, ids, self.counts.dtype.type(1))


class _Division:
    """Each cell's unique states, exposures and targets."""

    def __init__(self, names: tuple[str, ...], cells: Array) -> None:
        self.names, self.cells, self.totals = names, cells, np.zeros((3, len(names)), np.int64)

    def add(self, states: Array, are_new: Array, showings: Array, targets: Array | int) -> None:
        cells, columns = self.cells[states], (are_new, showings, showings.astype(float) * targets)
        sums = [np.bincount(cells, counts, len(self.names)) for counts in columns]
        self.totals += np.array(sums, np.int64)


class Ledger:
    """Double-entry: one book follows the batches that reached the model, and the other follows the schedule."""

    def __init__(self, curriculum: Curriculum) -> None:
        self._curriculum, self._most = curriculum, curriculum.most_showings
        self._fed, self._scheduled = _Book(curriculum), _Book(curriculum)
        self._divisions = [_Division(tuple(names), cells) for names, cells in curriculum.divisions()]
        self.states_by_times_seen = np.array([curriculum.states] + [0] * self._most)

    @property
    def cursor(self) -> int:
        return self._fed.entries

    @property
    def counts(self) -> Array:
        """How often each state has been fed."""
        return self._fed.counts

    def record(self, ids: Array, ties: Array) -> None:
        """Enter one finished step, in schedule order."""
        states, showings = np.unique(ids[ids != WITHHELD], return_counts=True)
        before = self._fed.counts[states]
        after = before + showings
        if (over := after > self._most).any():
            raise RunFailure(
                f"The record of trained samples is wrong: sample {states[over.argmax()]} was trained on more than "
                f"{self._most} times."
            )
        for division in self._divisions:
            division.add(states, before == 0, showings, self._curriculum.target_counts(states))
        self.states_by_times_seen += np.bincount(after, minlength=self._most + 1)
        self.states_by_times_seen -= np.bincount(before, minlength=self._most + 1)
        self._fed.add(ids, ties)

    def totals(self) -> dict[str, int]:
        unique_states, exposures, targets = self._divisions[0].totals.sum(1).tolist()
        withheld = self.cursor - exposures
        return ({"withheld_entries": withheld} if withheld else {}) | {
            "cursor": self.cursor,
            "unique_states_seen": unique_states,
            "decision_exposures": exposures,
            "prediction_targets": targets,
        }

    def breakdown(self) -> Breakdown:
        return self.breakdowns()[0]

    def breakdowns(self) -> list[Breakdown]:
        """A mix's is by part, and may be followed by its kind's."""
        return [
            {
                cell: {"unique_states": unique, "decision_exposures": shown, "prediction_targets": targets}
                for cell, unique, shown, targets in zip(division.names, *division.totals.tolist(), strict=True)
            }
            for division in self._divisions
        ]

    def reconciled(self, cursor: int) -> dict[str, Any]:
        """A checkpoint's `exposures`, once the model is shown to have seen the schedule up to `cursor` exactly."""
        self._follow_schedule(cursor)
        if (wrong := self._fed.counts != self._scheduled.counts).any():
            state = wrong.argmax()
            raise RunFailure(
                f"The record of trained samples disagrees with the schedule after {cursor:,} samples: sample {state} "
                f"was trained on {self._fed.counts[state]} times instead of {self._scheduled.counts[state]}."
            )
        if self._fed.order.digest() != self._scheduled.order.digest():
            raise RunFailure(
                f"The record of trained samples disagrees with the schedule after {cursor:,} samples: order_hash "
                "differs, so the order or a tied target was wrong."
            )
        return self._summary()

    def restore(self, saved: dict[str, Any], cells: Iterable[str], cursor: int) -> None:
        """Take over a checkpoint's `exposures` and cells, if the schedule up to `cursor` gives the very same."""
        self._divisions[0].names = tuple(cells)
        self.assume(cursor)
        for name, expected in self._summary().items():
            if not np.array_equal(saved.get(name, ()), expected):
                raise UserError(f"exposures.{name} disagrees with the schedule at the checkpoint's step")

    def assume(self, cursor: int) -> None:
        """Take the schedule up to `cursor` for fed."""
        if cursor < self._scheduled.entries:
            self._scheduled = _Book(self._curriculum)
        self._follow_schedule(cursor)
        # A SHA-256 in progress can't be stored, so the schedule's carries on once its digest matches the stored one.
        self._fed.counts, self._fed.order = self._scheduled.counts.copy(), self._scheduled.order.copy()
        self._fed.entries = cursor
        self._divisions = [_Division(division.names, division.cells) for division in self._divisions]
        self.states_by_times_seen[:] = 0
        for start in range(0, self._curriculum.states, _CHUNK):
            counts = self._fed.counts[states := np.arange(start, min(start + _CHUNK, self._curriculum.states))]
            self.states_by_times_seen += np.bincount(counts, minlength=self._most + 1)
            for division in self._divisions:
                division.add(states, counts > 0, counts, self._curriculum.target_counts(states))

    def _follow_schedule(self, cursor: int) -> None:
        for start in range(self._scheduled.entries, cursor, _CHUNK):
            self._scheduled.add(*fed_entries(self._curriculum, np.arange(start, min(start + _CHUNK, cursor))))

    def _summary(self) -> dict[str, Any]:
        return self.totals() | {
            "counts": self._fed.counts.copy(),
            "counts_sha256": hashlib.sha256(self._fed.counts.data).hexdigest(),
            "order_hash": self._fed.order.hexdigest(),
        }
