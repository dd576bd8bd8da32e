"""`cm6.prepare_arrays` and `cm6 prepare arrays`: named arrays as a curriculum."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from cm6.audit.finishing import pass_audit
from cm6.data.arrays import LAYOUT, TRAINING, VALIDATION
from cm6.data.manifest import MANIFEST, ArrayFormat, RowFormat, read_manifest
from cm6.data.overlap import note_overlap
from cm6.data.passes import content_of, entry_count, repeated_entries, shuffled
from cm6.data.schedule import ENTRY
from cm6.data.sources import as_rows, checked_chunks, open_arrays
from cm6.data.writer import seal, write_arrays
from cm6.errors import UserError, as_mistakes
from cm6.files import atomic_folder, sha256_file
from cm6.types import Rows

Source = Mapping[str, ArrayLike] | str | os.PathLike[str]


@as_mistakes()
def prepare_arrays(
    source: Source, out: str | os.PathLike[str], *, validation: Source | None = None, passes: float = 1, seed: int = 0
) -> dict[str, int]:
    """Make the audited curriculum `out` and return its counts, or raise UserError and leave nothing behind.

    A source is arrays by name, an .npz, or a folder of .npy files. A state's id is the index of its row. If `out` holds
    this very curriculum already, it stays, so a script can run again and on every rank.
    """
    if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**63:
        raise UserError("--seed must be a whole number, at least 0 and less than 2**63.")
    training, where = _read(source, "the training data")
    states = len(next(iter(training.values())))
    if states == 0:
        raise UserError(f"The arrays of {where} have no rows.")
    empty = {name: array[:0] for name, array in training.items()}
    held_out, held_where = (empty, where) if validation is None else _read(validation, "the validation data")
    rows = RowFormat(layout=LAYOUT, arrays=_formats(training))
    _check_alike(_formats(training), _formats(held_out), held_where)
    count = entry_count(states, passes)
    report = {"states": states, "validation_states": len(next(iter(held_out.values()))), "schedule_entries": count}

    with atomic_folder(Path(out).expanduser(), same=_same_curriculum) as folder:
        write_arrays(folder, _chunks(TRAINING, training, where))
        write_arrays(folder, _chunks(VALIDATION, held_out, held_where))
        own = np.zeros(states, ENTRY)
        own["record"] = shuffled(np.arange(states), states, f"{seed}")
        content = content_of({path.name: sha256_file(path) for path in folder.glob(f"{TRAINING}*")})
        summary = {"unique_states": states, "seed": int(seed), "shuffle": "full", "passes": passes}
        name = "(arrays)" if not isinstance(source, str | os.PathLike) else Path(source).resolve().name
        seal(folder, rows, repeated_entries(own, count, seed, content), [name], report, summary)
        pass_audit(folder)
        return report | note_overlap(folder)


def _read(source: Source, what: str) -> tuple[Rows, str]:
    """The rows, and what a message calls them."""
    if isinstance(source, str | os.PathLike):
        return as_rows(open_arrays(Path(source).expanduser()), str(source)), str(source)
    if not hasattr(source, "keys"):
        raise UserError(f'Give {what} as arrays by name, such as {{"x": x, "y": y}}, not as {type(source).__name__}.')
    return as_rows(source, what), what


def _formats(rows: Rows) -> dict[str, ArrayFormat]:
    return {name: ArrayFormat(dtype=array.dtype.name, shape=array.shape[1:]) for name, array in rows.items()}


def _check_alike(training: dict[str, ArrayFormat], held_out: dict[str, ArrayFormat], where: str) -> None:
    def text(form: ArrayFormat | None) -> str:
        return f"{form.dtype} with rows of the shape {form.shape}" if form else "missing"

    for name in training | held_out:
        if (ours := training.get(name)) != (theirs := held_out.get(name)):
            raise UserError(f"{name} is {text(theirs)} in {where}, and {text(ours)} in training. Make them alike.")


def _chunks(part: str, rows: Rows, where: str) -> Iterator[Rows]:
    return ({part + name: chunk} for name, array in rows.items() for chunk in checked_chunks(name, array, where))


def _same_curriculum(new: Path, old: Path) -> bool:
    return (old / MANIFEST).is_file() and read_manifest(new).hashes() == read_manifest(old).hashes()
