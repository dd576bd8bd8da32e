"""A user's Dataset as a kind of rows. Only its schedule is stored, and a row is a ticket for one of its items."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import numpy as np

from cm6.data.arrays import as_rows
from cm6.data.curriculum import Curriculum, OutOfRange
from cm6.data.manifest import TICKET, Manifest
from cm6.errors import UserError
from cm6.types import Array, Rows

SAME_DATA = "Give cm6.Run the same data=, validation= and collate= that cm6.fit had."

LAYOUT = "dataset"
TRAINING, VALIDATION = range(2)  # the sides

Collate = Callable[[list[Any]], Any]


def tickets(side: int, items: Array, showings: Array | int = 0) -> Rows:
    return {TICKET: np.column_stack(np.broadcast_arrays(side, items.astype(np.int64), showings))}


def item_names(manifest: Manifest) -> tuple[str, ...]:
    """For each side, a name for what its items hold. It is empty if the schedule was written without them."""
    return tuple(getattr(manifest, "item_names", ()))


def is_of_every_item(name: str) -> bool:
    """A name has a second part only if there was time to read them all."""
    return "-" in name


def names_agree(one: str, other: str) -> bool:
    """As far as both of them reach.

    >>> names_agree("a1-b2", "a1"), names_agree("a1-b2", "a1-c3")
    (True, False)
    """
    return one.startswith(other) or other.startswith(one)


@dataclass(frozen=True)
class Items(Curriculum):
    steps: Array | None = None

    @staticmethod
    def stored(manifest: Manifest) -> tuple[str, ...]:
        return ("steps",) if manifest.rows.steps == "listed" else ()

    def listed_steps(self) -> Array | None:
        return self.steps

    def rows(self, ids: Array, ties: Array) -> Rows:
        OutOfRange.check("tie", ties > 0)
        return tickets(TRAINING, ids)

    def rows_as_shown(self, ids: Array, entries: Array) -> Rows:
        """Each showing draws its own random transforms."""
        return tickets(TRAINING, ids, entries["ordinal"])

    def blank(self, state: int = 0) -> Rows:
        return {TICKET: np.zeros(3, np.int64)}

    def validation(self) -> Rows:
        return tickets(VALIDATION, np.arange(self.manifest.validation_states))

    def meaning_of_ids(self) -> str:
        names = item_names(self.manifest)
        return names[TRAINING] if names else f"{self.manifest.rows.sample:.12}"

    def describe(self, state: int, tie: int) -> dict[str, Any]:
        return {"origin": {"file": self.manifest.origin_files[0], "item": state}}


@dataclass(frozen=True)
class Columns:
    """A dict of arrays, as a dataset of dicts."""

    columns: Mapping[str, Any]
    are_arrays: bool = False

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {name: column[index] for name, column in self.columns.items()}


@dataclass(frozen=True)
class Datasets:
    """What a script gives in place of a curriculum. No folder can name it."""

    training: Any
    validation: Any
    collate: Collate | None  # by default torch's
    passes: float = 1
    loader: Any = None  # the DataLoader that the training set came in
    validation_loader: Any = None

    def lacks_a_part(self, manifest: Manifest) -> bool:
        """That the run with this schedule had."""
        lacks_validation = manifest.validation_states and not len(self.validation)
        return bool(lacks_validation or (manifest.rows.collated and not self.collate))

    @classmethod
    def of(cls, data: Any, validation: Any, collate: Collate | None, passes: float = 1) -> Self | None:
        """None if `data` is a curriculum's path."""
        if data is None or isinstance(data, str | os.PathLike):
            if validation is not None or collate or passes != 1:
                raise UserError(
                    "validation, collate and passes apply only to a Dataset. A curriculum (a folder of prepared "
                    "samples) has its own, so leave them out."
                )
            return None
        if not len(training := as_dataset(data, "data", collate)):
            raise UserError("data has no items.")
        return cls(
            training, () if validation is None else as_dataset(validation, "validation", collate), collate, passes
        )

    def side(self, number: int) -> Any:
        return self.validation if number == VALIDATION else self.training

    def collate_of(self, side: int) -> Collate | None:
        has_its_own = side == VALIDATION and self.validation_loader is not None
        return self.validation_loader.collate_fn if has_its_own else self.collate

    def arrays(self, side: int) -> Rows | None:
        """If that side is plain arrays, which can be read many rows at once."""
        dataset = self.side(side)
        return dict(dataset.columns) if isinstance(dataset, Columns) and dataset.are_arrays else None


def as_dataset(given: Any, name: str, collate: Collate | None) -> Any:
    kinds = {kind.__name__ for kind in type(given).__mro__}
    if "DatasetDict" in kinds:
        raise UserError(f'{name} is a {type(given).__name__}. Give a split, such as ["train"].')
    if "Series" in kinds:
        return given.to_numpy()
    if hasattr(given, "keys"):
        columns = {key: given[key].to_numpy() if "DataFrame" in kinds else given[key] for key in given}
        if not (collate or any(map(_is_no_array, columns.values()))):
            return Columns(as_rows(columns, name), are_arrays=True)
        if len({len(column) for column in columns.values()}) != 1:
            raise UserError(f"The columns of {name} need one length.")
        return Columns(columns)
    if isinstance(given, Real) or (isinstance(given, tuple) and given and all(hasattr(one, "shape") for one in given)):
        raise UserError(f"{name} is a {type(given).__name__}. Give a TensorDataset, or a part from random_split.")
    if isinstance(given, str | os.PathLike):
        raise UserError(f"{name} is a path, but the training data is a Dataset. Give a Dataset for both.")
    has_items = hasattr(given, "__getitem__") or hasattr(given, "__getitems__")
    if "IterableDataset" in kinds or not (hasattr(given, "__len__") and has_items):
        raise UserError(
            f"{name} is a {type(given).__name__}, which can't be asked for its length and for an item by its index. "
            "cm6 needs both to fix the order and to resume in the middle. Make a list of it, or turn off streaming."
        )
    return given


def _is_no_array(column: Any) -> bool:
    """Text or bf16, which torch's collate takes all the same."""
    first = next(iter(column), None) if np.iterable(column) else None
    return isinstance(first, str) or "bfloat16" in str(getattr(first, "dtype", ""))


class Length:
    """All that a task is told of a dataset."""

    def __init__(self, length: int) -> None:
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"With a Dataset, a task's `data` offers only len(data). Pass {name} through model.options."
        )
