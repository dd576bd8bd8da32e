"""An open curriculum: the questions that the engine asks of any kind of rows."""

import base64
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from cm6.data.manifest import Manifest
from cm6.hashing import hash_rows
from cm6.types import Array, Rows

MOST_GROUPS = 12  # of a grouping, since a chart has a line for each

_CHUNK = 1 << 18


class OutOfRange(Exception):
    """Of the states asked for, the one at `index` has a `what` that it can't have."""

    def __init__(self, what: str, index: int) -> None:
        self.what, self.index = what, index

    @classmethod
    def check(cls, what: str, bad: Array) -> None:
        if np.count_nonzero(bad):  # `any` takes longer to start.
            raise cls(what, int(bad.nonzero()[0][0]))


@dataclass(frozen=True)
class Probe:
    """States to score now and then. Each has so many consecutive rows, any of which is right."""

    rows: Rows
    ties: Array


@dataclass(frozen=True)
class Grouping:
    """One way to divide the states, such as by their class."""

    names: tuple[str, ...]
    of: Callable[[Array], Array]  # for some ids, the index of each one's name


def group_flags(groupings: Mapping[str, Grouping], ids: Array) -> dict[str, Array]:
    """For each group, by a name such as `class_cat`."""
    found = {axis: grouping.of(ids) for axis, grouping in groupings.items()}
    return {f"{axis}_{name}": found[axis] == at for axis in found for at, name in enumerate(groupings[axis].names)}


@dataclass(frozen=True)
class Curriculum(ABC):
    """A kind of rows is a subclass. The methods that aren't abstract are for one whose states have labels."""

    folder: Path
    manifest: Manifest
    schedule: Array
    withheld: Array | None = field(default=None, kw_only=True)  # a run's train.without, as sorted ids
    withheld_from: int = field(default=0, kw_only=True)  # the first entry for which that holds

    cell_axes: ClassVar[str] = ""  # what a cell's name is made of
    cell_names: ClassVar[dict[str, str]] = {"all": ""}  # each with its meaning
    focus: ClassVar[str] = ""  # what it calls the states that its probes follow
    showings_in_a_pass: ClassVar[int] = 1  # of one state, at most

    @staticmethod
    @abstractmethod
    def stored(manifest: Manifest) -> tuple[str, ...]:
        """The names of its .npy files."""

    @classmethod
    def of(cls, folder: Path, manifest: Manifest, schedule: Array, stored: Rows) -> Self:
        return cls(folder, manifest, schedule, **stored)  # type: ignore[arg-type]

    @abstractmethod
    def rows(self, ids: Array, ties: Array) -> Rows:
        """What a task is given for these states. It may raise OutOfRange."""

    def rows_as_shown(self, ids: Array, entries: Array) -> Rows:
        """For these entries of the schedule."""
        return self.rows(ids, entries["tie"])

    @abstractmethod
    def blank(self, state: int = 0) -> Rows:
        """The row that an empty or a withheld place is hashed as. It may be `state`, or else pads a built-in task."""

    @abstractmethod
    def validation(self) -> Rows:
        """The validation rows as they are stored, which may be none. `held_out` gives those that are scored."""

    @abstractmethod
    def describe(self, state: int, tie: int) -> dict[str, Any]:
        """Plain values for `cm6 trace`. They include `origin`, a dict that starts with `file`."""

    @staticmethod
    def columns(showing: dict[str, Any]) -> dict[str, str]:
        """What a table shows of those values."""
        return {}

    @staticmethod
    def picture(showing: dict[str, Any]) -> tuple[str, str] | None:
        """An SVG of them, and its caption."""
        return None

    def sketch(self, state: int, tie: int) -> Any:
        """What the dashboard shows of it, as `Task.show` would give that. None leaves it to the task."""
        return None

    def token_texts(self, tokens: list[int]) -> list[str]:
        """For rows of text: a piece of it for each of these tokens."""
        return list(map(str, tokens))

    @property
    def states(self) -> int:
        return self.manifest.unique_states

    @property
    def most_showings(self) -> int:
        return self.manifest.most_showings or self.showings_in_a_pass

    @property
    def pass_count(self) -> int:
        return math.ceil(self.manifest.passes or 1)

    @property
    def split_by_user(self) -> bool:
        """Did the user give the validation rows? Otherwise cm6 chose them."""
        return True

    def in_training(self) -> tuple[Array, Array]:
        """Flags for the validation rows that are states too, and for those of them that are left out."""
        count, bits = self.manifest.validation_states, base64.b64decode(self.manifest.validation_in_training or "AA==")
        seen = np.unpackbits(np.frombuffer(bits, np.uint8), count=count).astype(bool)  # It pads with zeros.
        users = [np.full(leaf.manifest.validation_states, leaf.split_by_user) for _, leaf in self.leaves()]
        return seen, seen & ~np.concatenate(users)

    def held_out(self) -> tuple[Rows, dict[str, Array]]:
        """The validation rows that are scored, and flags for the parts of them that are also scored apart."""
        rows, parts, (seen, left_out) = self.validation(), self.validation_parts(), self.in_training()
        if (seen & ~left_out).any():
            parts = parts | {"unseen": ~seen}
        if left_out.any():
            rows, parts = ({name: array[~left_out] for name, array in some.items()} for some in (rows, parts))
        return rows, parts

    def is_withheld(self, ids: Array, entries: Array) -> Array:
        if self.withheld is None or not len(self.withheld):
            return np.zeros(ids.shape, bool)
        listed = self.withheld.take(self.withheld.searchsorted(ids), mode="clip") == ids
        return listed & (entries >= self.withheld_from)

    @cached_property
    def blank_row(self) -> Rows:
        """It shows nothing of a withheld state."""
        listed = np.empty(0) if self.withheld is None else self.withheld
        return self.blank(int(np.count_nonzero(listed == np.arange(len(listed)))))

    def leaves(self) -> list[tuple[int, "Curriculum"]]:
        """The curricula that hold its rows, each with the id of its first state."""
        return [(0, self)]

    def listed_steps(self) -> Array | None:
        """If the schedule says where its steps end: for each step, its pass and then the size of each batch."""
        return None

    def meaning_of_ids(self) -> str | None:
        """A hash of its states, if its files don't hold them."""
        return None

    def tie_counts(self, ids: Array) -> Array:
        return np.ones(len(ids), np.int64)

    def target_counts(self, ids: Array) -> Array | int:
        """That a task is asked to predict of each. One number holds for all states."""
        return self.manifest.rows.targets

    def groups(self, ids: Array) -> Array:
        """One number for the states that are not independent, such as those of a game."""
        return ids

    def sums_by_source(self, values: Array) -> tuple[Array, Callable[[int], dict[str, Any]]] | None:
        """Of a value for each state, by document or game, and a function for each one's origin. None if it has none."""
        if not {"document", "game"} & set(self.describe(0, 0)["origin"]):
            return None
        _, firsts, which = np.unique(self.groups(np.arange(self.states)), return_index=True, return_inverse=True)
        return np.bincount(which, values), lambda index: self.describe(int(firsts[index]), 0)["origin"]

    def fingerprints(self, rows: Rows) -> Array:
        """A hash of each row, by which it is known in another curriculum."""
        return hash_rows(rows)

    def passes_of(self, ids: Array, showings: Array) -> Array | None:
        """None where they would be just the showings, or all 0."""
        if not (self.manifest.parts or (self.pass_count > 1 and self.showings_in_a_pass > 1)):
            return None
        return showings // self._in_a_pass[ids]

    @cached_property
    def _in_a_pass(self) -> Array:
        return showing_counts(self, self.manifest.pass_entries)

    def divisions(self) -> list[tuple[Iterable[str], Array]]:
        """Each way to count the states: the cells' names, and each state's cell. A checkpoint holds the first."""
        return [(self.cell_names, np.broadcast_to(np.uint8(0), self.states))]

    def validation_parts(self) -> dict[str, Array]:
        """Flags for the parts of the validation set that are also scored apart."""
        return {}

    @cached_property
    def groupings(self) -> dict[str, Grouping]:
        """By which the dashboard follows the exposures and the loss."""
        return {}

    def slices(self, ids: Array, showings: Array) -> dict[str, Array]:
        """Flags for the parts of some entries whose means are charted apart."""
        return group_flags(self.groupings, ids)

    def repeated(self) -> Iterator[tuple[str, Array]]:
        """Flags for each group of states whose loss is followed from one showing to the next."""
        if self.most_showings > 1:
            yield "all", np.ones(self.states, bool)

    def in_focus(self) -> Array | None:
        """Flags for the states of its `focus`. They may come in windows, at whose edges the probes are scored."""
        return None

    def probes(self, most: int) -> dict[str, Probe]:
        """Each of at most so many states."""
        return {}


def take(array: Array, indexes: Array) -> Array:
    """`take` is several times faster than indexing, but would first copy all of a view such as token windows."""
    return array.take(indexes, axis=0) if array.flags.c_contiguous and array.flags.aligned else array[indexes]


def showing_counts(curriculum: Curriculum, entries: int | None = None) -> Array:
    """How often the schedule shows each state, or its first so many entries do."""
    ids = curriculum.schedule["record"][:entries]
    counts = np.zeros(curriculum.states, curriculum.schedule.dtype["ordinal"])
    for start in range(0, len(ids), _CHUNK):
        np.add.at(counts, ids[start : start + _CHUNK].astype(np.int64), counts.dtype.type(1))
    return counts


def entries_of(curriculum: Curriculum, wanted: Array) -> Iterator[Array]:
    """The indexes of the entries whose state is flagged in `wanted`, ascending and in chunks."""
    ids = curriculum.schedule["record"]
    for start in range(0, len(ids), _CHUNK):
        yield start + np.flatnonzero(wanted[ids[start : start + _CHUNK].astype(np.int64)])


def focus_windows(curriculum: Curriculum) -> dict[int, range]:
    """For each showing in the first pass, the entries from its first state in focus to its last."""
    focused, most = curriculum.in_focus(), curriculum.leaves()[0][1].showings_in_a_pass
    edges: dict[int, list[int]] = {}
    for entries in entries_of(curriculum, focused) if focused is not None else ():
        showings = curriculum.schedule["ordinal"][entries]
        for showing in np.unique(showings[showings < most]).tolist():
            edges.setdefault(showing, []).extend(entries[showings == showing][[0, -1]].tolist())
    return {showing: range(found[0], found[-1] + 1) for showing, found in sorted(edges.items())}
