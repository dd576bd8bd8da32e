"""The kind of rows that anyone can bring: named arrays, which reach the task as they were stored, and their sources."""

import os
import zipfile
import zlib
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from cm6.data.curriculum import Curriculum, OutOfRange, take
from cm6.data.manifest import ArrayFormat, Manifest
from cm6.errors import UserError
from cm6.reading import content_suffix
from cm6.types import Array, Rows

LAYOUT = "arrays"
TRAINING, VALIDATION = "train.", "val."  # what an array's name follows in that of its file

Source = Mapping[str, ArrayLike] | str | os.PathLike[str]

_CHUNK_BYTES = 1 << 24
_TABLES = {".csv": "read_csv", ".tsv": "read_table", ".parquet": "read_parquet", ".xlsx": "read_excel"}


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

    @staticmethod
    def columns(showing: dict[str, Any]) -> dict[str, str]:
        return {"values": showing["values"][:60]} if showing["values"] else {}


def open_arrays(path: Path, only: Container[str] | None = None) -> Rows:
    """A folder of .npy files is mapped. The members of an .npz have to be read into memory."""
    arrays: Rows = {}
    if path.is_dir():
        for file in sorted(path.glob("[!.]*.npy")):  # macOS leaves a hidden twin beside each file.
            if only is None or file.stem in only:
                with _reading(str(file)):
                    arrays[file.stem] = np.lib.format.open_memmap(file, mode="r")
        return arrays
    with path.open("rb") as archive_file:
        if not zipfile.is_zipfile(archive_file) or content_suffix(path) in _TABLES:
            raise UserError(_why_no_npz(path))
    with _reading(str(path)), np.load(path, allow_pickle=False) as archive:
        for name in archive:
            if only is None or name in only:
                with _reading(f"{name} in {path}"):
                    arrays[name] = archive[name]
    return arrays


def _why_no_npz(path: Path) -> str:
    if (suffix := content_suffix(path)) not in _TABLES:
        return f"{path} is cut off, or is not an .npz. Give a file from numpy.savez, or a folder of .npy files."
    return (
        f"{path} is a {suffix[1:].upper()} table, but arrays are needed. To prepare its numeric columns, run this in "
        f'Python:\n    cm6.prepare_arrays(pandas.{_TABLES[suffix]}({str(path)!r}).select_dtypes("number"), '
        '"data/table")'
    )


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "object" in str(error).lower():
            raise UserError(f"{what} is pickled objects, and cm6 loads no pickles. Save it as numbers.") from error
        raise UserError(f"{what} can't be read: {error}. Save it again with numpy.") from error


def as_rows(given: Mapping[str, ArrayLike], where: str) -> Rows:
    """Numeric arrays of one length, sorted by name. This reads none of a mapped file's values."""
    rows = {name: _as_array(name, given[name], where) for name in sorted(given, key=str)}
    if not rows:
        raise UserError(f"{where} has no arrays. Give a dict of them, an .npz, or a folder of .npy files.")
    first = next(iter(rows))
    for name, array in rows.items():
        if len(array) != len(rows[first]):
            raise UserError(
                f"In {where}, {first} has {len(rows[first]):,} rows and {name} has {len(array):,}. All arrays need "
                "one length, so give a validation set separately."
            )
    return rows


def _as_array(name: str, value: ArrayLike, where: str) -> Array:
    if np.ma.is_masked(value):
        raise UserError(f"{name} in {where} has masked values. Fill them, and give the mask as an array of its own.")
    try:
        array = np.asarray(value)
        if array.dtype == object:  # A DataFrame's column may hold a vector in each cell.
            array = np.array(array.tolist())
    except (ValueError, TypeError, RuntimeError) as error:  # ragged lists, or tensors that NumPy can't take
        raise UserError(f"{name} in {where} is not an array: {error}") from error
    if array.dtype.kind not in "biufc" or array.dtype.char in "gG":
        held = "Python objects" if array.dtype == object else array.dtype
        raise UserError(f"{name} in {where} holds {held}. Save it as numbers of a type that torch has.")
    if array.ndim == 0 or 0 in array.shape[1:]:
        raise UserError(
            f"{name} in {where} has the shape {array.shape}. It needs one row for each sample, with at least one "
            "value in each row."
        )
    return array


def chunks_of(array: Array) -> Iterator[Array]:
    """The array piece by piece, in this machine's byte order."""
    size = max(1, _CHUNK_BYTES // (array.itemsize * int(np.prod(array.shape[1:]))))
    for start in range(0, max(len(array), 1), size):
        yield array[start : start + size].astype(array.dtype.name, copy=False)


def read_rows(source: Source, what: str) -> tuple[Rows, str]:
    """The rows, and what a message calls them."""
    if isinstance(source, str | os.PathLike):
        return as_rows(open_arrays(Path(source).expanduser()), str(source)), str(source)
    if not hasattr(source, "keys"):
        raise UserError(f'Give {what} as arrays by name, such as {{"x": x, "y": y}}, not as {type(source).__name__}.')
    return as_rows(source, what), what


def formats_of(rows: Rows) -> dict[str, ArrayFormat]:
    return {name: ArrayFormat(dtype=array.dtype.name, shape=array.shape[1:]) for name, array in rows.items()}


def check_alike(training: dict[str, ArrayFormat], held_out: dict[str, ArrayFormat], where: str) -> None:
    def text(form: ArrayFormat | None) -> str:
        return f"{form.dtype} with rows of the shape {form.shape}" if form else "missing"

    for name in training | held_out:
        if (ours := training.get(name)) != (theirs := held_out.get(name)):
            raise UserError(f"{name} is {text(theirs)} in {where}, and {text(ours)} in training. Make them alike.")
