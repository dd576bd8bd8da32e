"""`cm6.prepare_arrays` and `cm6 prepare arrays`: named arrays as a curriculum."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from cm6.audit.review import pass_audit
from cm6.data.arrays import LAYOUT, TRAINING, VALIDATION, Source, check_alike, chunks_of, formats_of, read_rows
from cm6.data.manifest import MANIFEST, RowFormat, read_manifest
from cm6.data.passes import check_passes
from cm6.data.writer import note_overlap, seal, shuffled_pass, write_arrays
from cm6.errors import UserError, as_mistakes, whole
from cm6.files import atomic_folder
from cm6.types import Rows


@as_mistakes()
def prepare_arrays(
    source: Source, out: str | os.PathLike[str], *, validation: Source | None = None, passes: float = 1, seed: int = 0
) -> dict[str, int]:
    """Make the audited curriculum `out` and return its counts, or raise UserError and leave nothing behind.

    A source is arrays by name, an .npz, or a folder of .npy files. A state's id is the index of its row. If `out` holds
    this very curriculum already, it stays, so a script can run again and on every rank.
    """
    seed = whole("--seed", seed)
    check_passes(passes)
    training, where = read_rows(source, "the training data")
    for name in training:
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w. -]{0,59}", name):
            raise UserError(f"{name!r} in {where} can't name a file. Use up to 60 letters, digits and underscores.")
    states = len(next(iter(training.values())))
    if states == 0:
        raise UserError(f"The arrays of {where} have no samples.")
    empty = {name: array[:0] for name, array in training.items()}
    held_out, held_where = (empty, where) if validation is None else read_rows(validation, "the validation data")
    rows = RowFormat(layout=LAYOUT, arrays=formats_of(training))
    check_alike(formats_of(training), formats_of(held_out), held_where)
    report = {"states": states, "validation_states": len(next(iter(held_out.values())))}

    with atomic_folder(Path(out).expanduser(), same=_same_curriculum) as folder:
        write_arrays(folder, _chunks(TRAINING, training))
        write_arrays(folder, _chunks(VALIDATION, held_out))
        name = "(arrays)" if not isinstance(source, str | os.PathLike) else Path(source).resolve().name
        seal(folder, rows, shuffled_pass(states, seed), report, passes, origin_files=[name], seed=seed, shuffle="full")
        pass_audit(folder)
        return report | note_overlap(folder)


def _chunks(part: str, rows: Rows) -> Iterator[Rows]:
    return ({part + name: chunk} for name, array in rows.items() for chunk in chunks_of(array))


def _same_curriculum(new: Path, old: Path) -> bool:
    """A stored one keeps its order, which an earlier cm6 may have made otherwise."""
    if not (old / MANIFEST).is_file():
        return False
    given = {"rows", "dependencies", "seed", "shuffle", "schedule_entries"}
    return read_manifest(new).model_dump(include=given) == read_manifest(old).model_dump(include=given)
