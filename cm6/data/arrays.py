"""The kind of rows that anyone can bring: named arrays, which reach the task as they were stored."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from cm6.data.curriculum import Curriculum, OutOfRange, take
from cm6.data.manifest import Manifest
from cm6.types import Array, Rows

LAYOUT = "arrays"
TRAINING, VALIDATION = "train.", "val."  # what an array's name follows in that of its file


@dataclass(frozen=True)
class Arrays(Curriculum):
    training: Rows
    validation_rows: Rows

    @staticmethod
    def stored(manifest: Manifest) -> tuple[str, ...]:
        return tuple(part + name for part in (TRAINING, VALIDATION) for name in manifest.rows.shapes)

    @classmethod
    def of(cls, folder: Path, manifest: Manifest, schedule: Array, stored: Rows) -> Self:
        parts = ({name: stored[part + name] for name in manifest.rows.shapes} for part in (TRAINING, VALIDATION))
        return cls(folder, manifest, schedule, *parts)

    def rows(self, ids: Array, ties: Array) -> Rows:
        OutOfRange.check("tie", ties > 0)
        return {name: take(array, ids) for name, array in self.training.items()}

    def blank(self, state: int = 0) -> Rows:
        return {name: array[state] for name, array in self.training.items()}

    def validation(self) -> Rows:
        return self.validation_rows

    def describe(self, state: int, tie: int) -> dict[str, Any]:
        """With the arrays that hold one number for each row, such as a label."""
        numbers = (f"{name}={array[state]}" for name, array in self.training.items() if array.ndim == 1)
        return {"values": " ".join(numbers), "origin": {"file": self.manifest.origin_files[0], "row": state}}
