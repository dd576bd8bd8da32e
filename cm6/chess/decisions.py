"""The kind of rows that chess makes: a context with ties for its target, labelled by source, phase and kind."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import product
from typing import Any, ClassVar

import numpy as np

from cm6.chess import context
from cm6.chess.context import (
    BOOK,
    EXACT,
    KINDS,
    NO_EVAL,
    NO_PROMOTION,
    NO_RESULT,
    ORDINARY,
    OUTCOME,
    PHASES,
    SHOWINGS,
    SOURCES,
    set_targets,
)
from cm6.chess.packed import unpack
from cm6.data.curriculum import Curriculum, Grouping, OutOfRange, Probe, take
from cm6.data.manifest import Manifest
from cm6.errors import UserError
from cm6.hashing import among, mix
from cm6.types import Array, Rows

_LOWEST_TARGET, _PAST_TARGET = np.array([(0, 0, NO_PROMOTION), (64, 64, context.TARGET_CLASSES)], np.uint16)
_MOST_TIES = 64


@dataclass(frozen=True)
class Decisions(Curriculum):
    """docs/formats.md describes each array. A subclass says how the contexts are stored."""

    source: Array
    phase: Array
    kind: Array
    offsets: Array
    ties: Array
    origin: Array
    position: Array
    val_y: Array
    val_source: Array
    val_phase: Array
    val_unseen: Array

    focus: ClassVar[str] = "theory"
    showings_in_a_pass: ClassVar[int] = SHOWINGS
    cell_axes: ClassVar[str] = "source/phase/kind"
    cell_names: ClassVar[dict[str, str]] = {
        f"{source}/{phase}/{kind}": f"{PHASES[phase]}, {KINDS[kind]}"
        for source, phase, kind in product(range(SOURCES), range(len(PHASES)), range(len(KINDS)))
    }

    @classmethod
    def stored(cls, manifest: Manifest) -> tuple[str, ...]:
        return tuple(field.name for field in fields(cls)[len(fields(Curriculum)) :])

    @abstractmethod
    def inputs(self, ids: Array) -> Array:
        """A copy of these states' `x`. Only its context is sure to be set."""

    @property
    def is_chess(self) -> bool:
        """Only cm6's own chess rows have a position and a game."""
        return self.manifest.rows.layout in context.LAYOUTS

    def may_have(self, positions: Array) -> Array:
        """Flags for every state whose position has one of these hashes, and perhaps a few more."""
        return among(self.position, positions.astype(self.position.dtype))

    def ties_of(self, state: int) -> Array:
        return self.ties[self.offsets[state] : self.offsets[state + 1]]

    def rows(self, ids: Array, ties: Array) -> Rows:
        places = self.offsets.take(ids) + ties
        OutOfRange.check("tie", places >= np.minimum(self.offsets.take(ids + 1), len(self.ties)))
        x, y = self.inputs(ids), take(self.ties, places.astype(np.int64)).astype(np.uint16, copy=False)
        OutOfRange.check("target", (y < _LOWEST_TARGET) | (y >= _PAST_TARGET))
        set_targets(x, y)
        return {"x": x, "y": y}

    def blank(self, state: int = 0) -> Rows:
        return {"x": np.zeros(context.INPUT_SLOTS, np.uint16), "y": _LOWEST_TARGET.astype(np.int64)}

    def describe(self, state: int, tie: int) -> dict[str, Any]:
        from cm6.chess.notation import fen_text, move_text  # Training needs no python-chess.

        file, game, ply = self.origin[state].tolist()
        own, ties = self.is_chess, list(map(move_text, self.ties_of(state).tolist()))
        return {
            "fen": fen_text(self.inputs(np.array([state]))[0], ply) if own else None,
            "ties": ties,
            "target": ties[tie],
            "source": int(self.source[state]),
            "phase": PHASES[self.phase[state]],
            "kind": KINDS[self.kind[state]],
            "origin": {"file": self.manifest.origin_files[file]} | ({"game": game, "ply": ply} if own else {}),
        }

    @staticmethod
    def columns(showing: dict[str, Any]) -> dict[str, str]:
        tie = {"kind": showing["kind"], "tie": str(showing["tie"]), "ties": str(len(showing["ties"]))}
        return tie | {"target": showing["target"]} | ({"FEN": showing["fen"]} if showing["fen"] else {})

    @staticmethod
    def picture(showing: dict[str, Any]) -> tuple[str, str] | None:
        from cm6.chess.notation import board_picture

        return board_picture(showing["fen"], showing["target"]) if showing["fen"] else None

    def sketch(self, state: int, tie: int) -> Any:
        from cm6.chess.sketch import board_sketch  # Preparing needs no Pillow.

        move = self.ties_of(state)[tie].tolist()
        return board_sketch(self.inputs(np.array([state]))[0], move) if self.is_chess else None

    def tie_counts(self, ids: Array) -> Array:
        return (self.offsets[ids + 1] - self.offsets[ids]).astype(np.int64)

    def groups(self, ids: Array) -> Array:
        """A state with no game, as from a Polyglot book or ready-made rows, is on its own."""
        file, game = (self.origin[name][ids].astype(np.int64) for name in ("file", "game"))
        return np.where(game > 0, -(file << 32 | game), ids)

    @property
    def split_by_user(self) -> bool:
        return not self.is_chess

    def fingerprints(self, rows: Rows) -> Array:
        """Of the context, whatever its move. The same game may be another source's elsewhere."""
        x = rows["x"][:, : context.CONTEXT_SLOTS]
        return super().fingerprints({"x": np.delete(x, context.SOURCE.slot, 1) if self.is_chess else x})

    def divisions(self) -> list[tuple[Iterable[str], Array]]:
        return [(self.cell_names, (self.source * len(PHASES) + self.phase) * len(KINDS) + self.kind)]

    def validation_parts(self) -> dict[str, Array]:
        """Ready-made rows have no sources here."""
        sources = range(SOURCES if self.val_source.any() else 0)
        return {"unseen_boards": self.val_unseen} | {f"source{source}": self.val_source == source for source in sources}

    @cached_property
    def groupings(self) -> dict[str, Grouping]:
        names = {"source": tuple(map(str, range(SOURCES))), "phase": PHASES, "kind": KINDS}
        return {axis: Grouping(own, getattr(self, axis).take) for axis, own in names.items()}

    def slices(self, ids: Array, showings: Array) -> dict[str, Array]:
        """Showings are those of theory, within its pass."""
        showing = np.where(self.kind[ids] == ORDINARY, SHOWINGS, showings % SHOWINGS)
        return super().slices(ids, showings) | {f"showing_{value}": showing == value for value in range(SHOWINGS)}

    def repeated(self) -> Iterator[tuple[str, Array]]:
        return ((KINDS[kind], self.kind == kind) for kind in (BOOK, EXACT))

    def in_focus(self) -> Array:
        return self.kind != ORDINARY

    def theory_sample(self, kind: int, size: int) -> Array:
        """The same states for every run on this curriculum. Scoring costs a row for each tie, hence their limit."""
        ids = np.flatnonzero(self.kind == kind)
        ids = ids[self.tie_counts(ids) <= _MOST_TIES]
        return np.sort(ids[np.argsort(mix(ids, self.manifest.seed))[:size]])

    def probes(self, most: int) -> dict[str, Probe]:
        probes = {}
        for kind in (BOOK, EXACT):
            if len(ids := self.theory_sample(kind, most)):
                counts = self.tie_counts(ids)
                ties = np.concatenate([np.arange(count, dtype=np.uint16) for count in counts])
                probes[KINDS[kind]] = Probe(self.rows(ids.repeat(counts), ties), counts)
        return probes


@dataclass(frozen=True)
class Wide(Decisions):
    """Each slot in two bytes: cm6-chess-v1, and ready-made rows."""

    x: Array
    y: Array
    val_x: Array

    def inputs(self, ids: Array) -> Array:
        return take(self.x, ids)

    def validation(self) -> Rows:
        return {"x": self.val_x, "y": self.val_y}


@dataclass(frozen=True)
class Packed(Decisions):
    """Each context in 57 bytes, with its outcome: cm6-chess-v2."""

    context: Array
    outcome: Array
    val_context: Array
    val_outcome: Array

    def inputs(self, ids: Array) -> Array:
        return unpack(take(self.context, ids))

    def rows(self, ids: Array, ties: Array) -> Rows:
        return super().rows(ids, ties) | _by_name(self.outcome.take(ids))

    def blank(self, state: int = 0) -> Rows:
        return super().blank() | _by_name(np.array((NO_RESULT, NO_EVAL), OUTCOME))

    def validation(self) -> Rows:
        x = unpack(self.val_context)
        set_targets(x, self.val_y)
        return {"x": x, "y": self.val_y.astype(np.uint16)} | _by_name(self.val_outcome)


def _by_name(outcomes: Array) -> Rows:
    return {name: outcomes[name] for name in ("result", "eval")}


def chess_leaves(curriculum: Curriculum, flag: str) -> list[tuple[int, Decisions]]:
    """The curriculum itself, or a mix's parts, each with the id of its first state."""
    if leaves := [(first, one) for first, one in curriculum.leaves() if isinstance(one, Decisions) and one.is_chess]:
        return leaves
    raise UserError(
        f"{flag} needs a curriculum from `cm6 prepare chess`. See --help for the flags that suit this run's curriculum."
    )
