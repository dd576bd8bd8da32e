"""A mix as a kind of rows: its states are its parts', one part after another."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from cm6.data.curriculum import Charts, Curriculum, OutOfRange, showing_counts
from cm6.data.manifest import Manifest
from cm6.hashing import mix
from cm6.types import Array, Rows

CELL = "part/"  # what a part's name follows in that of its cell


@dataclass(frozen=True)
class Mixed(Curriculum):
    parts: dict[str, Curriculum]  # by name

    @staticmethod
    def stored(manifest: Manifest) -> tuple[str, ...]:
        return ()

    @cached_property
    def _starts(self) -> Array:
        """Each part's first id, and the one past the last."""
        return np.cumsum([0, *(part.states for part in self.parts.values())])

    def _part_of(self, ids: Array) -> Array:
        return self._starts[1:].searchsorted(ids, "right").astype(np.uint8)

    def _split(self, ids: Array) -> list[tuple[Curriculum, Array, Array]]:
        """Each part, with the places of its states among `ids`, and their ids in it."""
        which = self._part_of(ids)
        order = which.argsort(kind="stable")
        own = (ids - self._starts[which])[order]
        edges = [0, *np.bincount(which, minlength=len(self.parts)).cumsum().tolist()]
        return [(part, order[a:b], own[a:b]) for part, (a, b) in zip(self.parts.values(), pairwise(edges), strict=True)]

    def _joined(self, ids: Array, method: str) -> Array:
        answers = np.zeros(len(ids), np.int64)
        for part, places, own in self._split(ids):
            answers[places] = getattr(part, method)(own)
        return answers

    def rows(self, ids: Array, ties: Array) -> Rows:
        pieces = self._split(ids)
        asked = [piece for piece in pieces if len(piece[1])] or pieces[:1]
        found = []
        for part, places, own in asked:
            try:
                found.append(part.rows(own, ties.take(places)))
            except OutOfRange as error:
                raise OutOfRange(error.what, int(places[error.index])) from None
        back = np.empty(len(ids), np.int64)  # Taking rows is several times faster than assigning them to their places.
        back[np.concatenate([places for _, places, _ in asked])] = np.arange(len(ids))
        return {name: np.concatenate([rows[name] for rows in found]).take(back, axis=0) for name in found[0]}

    def _locate(self, state: int) -> tuple[str, Curriculum, int]:
        index = int(self._starts.searchsorted(state, "right")) - 1
        return *list(self.parts.items())[index], state - int(self._starts[index])

    def blank(self, state: int = 0) -> Rows:
        _, part, own = self._locate(state)
        return part.blank(own)

    def validation(self) -> Rows:
        sets = [part.validation() for part in self.parts.values()]
        return {name: np.concatenate([rows[name] for rows in sets]) for name in sets[0]} if sets[1:] else sets[0]

    def validation_parts(self) -> dict[str, Array]:
        """A part on its own keeps its own division."""
        first, *others = self.parts.values()
        which = np.arange(len(self.parts)).repeat([part.manifest.validation_states for part in self.parts.values()])
        by_part = {f"part_{name}": which == index for index, name in enumerate(self.parts)}
        return by_part | ({} if others else first.validation_parts())

    def describe(self, state: int, tie: int) -> dict[str, Any]:
        name, part, own = self._locate(state)
        return part.describe(own, tie) | {"part": name}

    def leaves(self) -> list[tuple[int, Curriculum]]:
        starts = zip(self._starts.tolist(), self.parts.values(), strict=False)
        return [(start + first, leaf) for start, part in starts for first, leaf in part.leaves()]

    def tie_counts(self, ids: Array) -> Array:
        return self._joined(ids, "tie_counts")

    def groups(self, ids: Array) -> Array:
        return mix(mix(self._joined(ids, "groups")), self._part_of(ids)).view(np.int64)

    def fingerprints(self, rows: Rows) -> Array:
        return next(iter(self.parts.values())).fingerprints(rows)

    @cached_property
    def _showings_in_a_pass(self) -> Array:
        return np.concatenate([showing_counts(part) for part in self.parts.values()])

    def passes_of(self, ids: Array, showings: Array) -> Array:
        return showings // self._showings_in_a_pass[ids]

    @property
    def most_showings(self) -> int:
        return self.manifest.most_showings or 1

    @property
    def cell_names(self) -> dict[str, str]:  # type: ignore[override]
        return {CELL + name: "" for name in self.parts}

    def cells(self) -> Array:
        return np.arange(len(self.parts), dtype=np.uint8).repeat(np.diff(self._starts))

    def slices(self, ids: Array, showings: Array) -> dict[str, Array]:
        which, passes = self._part_of(ids), self.passes_of(ids, showings)
        by_part = {f"part_{name}": which == index for index, name in enumerate(self.parts)}
        return by_part | {f"pass_{number}": passes == number for number in np.unique(passes).tolist()}

    def repeated(self) -> Iterator[tuple[str, Array]]:
        cells = self.cells()
        return ((name, cells == index) for index, name in enumerate(self.parts))

    def charts(self, measures: tuple[str, ...]) -> Charts:
        charts = {f"{one.capitalize()} by {label}": f"{one}/{label}_" for one in measures for label in ("part", "pass")}
        if self.manifest.validation_states:
            charts["Validation loss by part"] = "validation/loss_part_"
        return {"Parts": charts | {"Exposures by part": f"cell_decision_exposures/{CELL}"}}
