"""A mix as a kind of rows. Its states are its parts', one part after another, and it passes on what they know."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np

from cm6.data.curriculum import Curriculum, Grouping, OutOfRange, Probe, showing_counts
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

    @cached_property
    def _first_leaf(self) -> Curriculum:
        """All are of its kind."""
        return self.leaves()[0][1]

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
        return {name: array.take(back, axis=0) for name, array in _joined_rows(found).items()}

    def _locate(self, state: int) -> tuple[str, Curriculum, int]:
        index = int(self._starts.searchsorted(state, "right")) - 1
        return *list(self.parts.items())[index], state - int(self._starts[index])

    def blank(self, state: int = 0) -> Rows:
        _, part, own = self._locate(state)
        return part.blank(own)

    def validation(self) -> Rows:
        return _joined_rows([part.validation() for part in self.parts.values()])

    def validation_parts(self) -> dict[str, Array]:
        """A part on its own keeps its own division."""
        first, *others = self.parts.values()
        which = np.arange(len(self.parts)).repeat([part.manifest.validation_states for part in self.parts.values()])
        by_part = {f"part_{name}": which == index for index, name in enumerate(self.parts)}
        return by_part | ({} if others else first.validation_parts())

    def describe(self, state: int, tie: int) -> dict[str, Any]:
        name, part, own = self._locate(state)
        return part.describe(own, tie) | {"part": name}

    def sketch(self, state: int, tie: int) -> Any:
        _, part, own = self._locate(state)
        return part.sketch(own, tie)

    def leaves(self) -> list[tuple[int, Curriculum]]:
        starts = zip(self._starts.tolist(), self.parts.values(), strict=False)
        return [(start + first, leaf) for start, part in starts for first, leaf in part.leaves()]

    def tie_counts(self, ids: Array) -> Array:
        return self._joined(ids, "tie_counts")

    def target_counts(self, ids: Array) -> Array | int:
        count = self._first_leaf.target_counts(ids[:0])
        return count if isinstance(count, int) else self._joined(ids, "target_counts")

    def groups(self, ids: Array) -> Array:
        return mix(mix(self._joined(ids, "groups")), self._part_of(ids)).view(np.int64)

    def fingerprints(self, rows: Rows) -> Array:
        return self._first_leaf.fingerprints(rows)

    def divisions(self) -> list[tuple[Iterable[str], Array]]:
        by_part = (
            [CELL + name for name in self.parts],
            np.arange(len(self.parts), dtype=np.uint8).repeat(np.diff(self._starts)),
        )
        cells = [leaf.divisions()[0][1] for _, leaf in self.leaves() if leaf.cell_axes]
        return [by_part, (self._first_leaf.cell_names, np.concatenate(cells))] if cells else [by_part]

    @cached_property
    def _in_a_pass(self) -> Array:
        return np.concatenate([showing_counts(part) for part in self.parts.values()])

    @property
    def pass_count(self) -> int:
        totals = np.sum(self.manifest.stages or (), axis=0).tolist()
        return max(-(-total // len(part.schedule)) for total, part in zip(totals, self.parts.values(), strict=True))

    @cached_property
    def groupings(self) -> dict[str, Grouping]:
        """By part, and in any way that all parts share."""
        first, *others = (part.groupings for part in self.parts.values())
        shared = [axis for axis in first if all(axis in one and one[axis].names == first[axis].names for one in others)]
        of_parts = {axis: Grouping(first[axis].names, partial(self._groups_by, axis)) for axis in shared}
        return of_parts | {"part": Grouping(tuple(self.parts), self._part_of)}

    def _groups_by(self, axis: str, ids: Array) -> Array:
        groups = np.zeros(len(ids), np.int64)
        for part, places, own in self._split(ids):
            groups[places] = part.groupings[axis].of(own)
        return groups

    def slices(self, ids: Array, showings: Array) -> dict[str, Array]:
        slices: dict[str, Array] = defaultdict(lambda: np.zeros(len(ids), bool))
        for name, (part, places, own) in zip(self.parts, self._split(ids), strict=True):
            slices[f"part_{name}"][places] = True
            for label, flags in part.slices(own, showings[places]).items() if len(own) else ():
                slices[label][places] = flags
        return slices

    def repeated(self) -> Iterator[tuple[str, Array]]:
        cells = self.divisions()[0][1]
        return ((name, cells == index) for index, name in enumerate(self.parts))

    def in_focus(self) -> Array | None:
        flags = [own for part in self.parts.values() if (own := part.in_focus()) is not None]
        return np.concatenate(flags) if flags else None

    def probes(self, most: int) -> dict[str, Probe]:
        """The parts have equal shares of each."""
        by_name = defaultdict(list)
        for part in self.parts.values():
            for name, probe in part.probes(max(1, most // len(self.parts))).items():
                by_name[name].append(probe)
        return {
            name: Probe(_joined_rows([one.rows for one in probes]), np.concatenate([one.ties for one in probes]))
            for name, probes in by_name.items()
        }


def _joined_rows(sets: list[Rows]) -> Rows:
    return {name: np.concatenate([rows[name] for rows in sets]) for name in sets[0]} if sets[1:] else sets[0]
