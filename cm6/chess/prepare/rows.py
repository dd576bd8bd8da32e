"""`cm6 prepare rows`: states that are already encoded, in any layout of the context, as a curriculum."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cm6.audit.finishing import pass_audit
from cm6.chess.context import context_hashes
from cm6.chess.prepare.arrays import NAMES, Arrays, check_values, checked_shapes, chunks
from cm6.chess.prepare.composite import COMPOSITE, composite_entries, open_composite
from cm6.chess.prepare.limits import within_limit
from cm6.chess.prepare.recipe import Recipe
from cm6.chess.rows import NO_PROMOTION, ORIGIN, SERIALIZED_SLOTS
from cm6.chess.schedule import DEFAULT_SEED, Labels, Order, paired_entries, summary
from cm6.data.manifest import RowFormat
from cm6.data.overlap import note_overlap
from cm6.data.sources import open_arrays
from cm6.data.writer import seal, write_arrays
from cm6.errors import UserError
from cm6.files import atomic_folder
from cm6.types import Array

LAYOUT = "rows"


def prepare_rows(
    arrays: Mapping[str, ArrayLike] | str | Path,
    out: str | Path,
    *,
    seed: int = DEFAULT_SEED,
    theory_layout: str = "windows",
    shuffle: str = "affine",
    composite_schedule: str | Path | None = None,
    max_slots: int = Recipe.max_slots,
    max_theory_slots: int = Recipe.max_theory_slots,
) -> dict[str, Any]:
    """Make the audited curriculum `out` and return a report, or raise UserError and leave nothing behind.

    `arrays` is an .npz, a folder of .npy files, or the arrays by name. State ids are the indexes of their rows.
    """
    seed, max_slots = within_limit("seed", seed), within_limit("max_slots", max_slots)
    max_theory_slots = within_limit("max_theory_slots", max_theory_slots)
    order = Order(seed, theory_layout, shuffle)
    order.check()
    packed = None if composite_schedule is None else open_composite(Path(composite_schedule))
    if packed is not None:
        if order != Order(seed):
            raise UserError("A composite schedule is the whole order. Leave out --theory-layout and --shuffle.")
        order = replace(order, theory_layout=COMPOSITE, shuffle=COMPOSITE)
    name = Path(arrays).resolve().name if isinstance(arrays, str | Path) else "(arrays)"
    given = checked_shapes(open_arrays(Path(arrays), NAMES) if isinstance(arrays, str | Path) else arrays)
    _check_ceiling(np.arange(len(given["x"])), "states", max_slots, "--max-slots")
    _check_ceiling(theory := np.flatnonzero(given["kind"]), "theory states", max_theory_slots, "--max-theory-slots")
    check_values(given)
    labels = Labels(given["source"], given["kind"], given["offsets"].astype(np.uint64))
    labels.ordinary_ids()

    # A tie can put any square into x.
    vocabulary = max(NO_PROMOTION, *(1 + int(given[key].max(initial=0)) for key in ("x", "val_x")))
    contexts = _context_hashes(given["x"])
    report = {
        "states": len(contexts),
        "theory_states": len(theory),
        "validation_states": len(given["val_x"]),
        "vocabulary": vocabulary,
        "repeated_contexts": int(np.count_nonzero(np.diff(np.sort(contexts)) == 0)),
    }
    with atomic_folder(Path(out)) as folder:
        write_arrays(folder, _chunks(given, contexts))
        entries = paired_entries(labels, order) if packed is None else composite_entries(packed, labels)
        rows = RowFormat(layout=LAYOUT, vocabulary=vocabulary)
        manifest = seal(folder, rows, entries, [name], report, summary(labels, order))
        pass_audit(folder, users_own=True)
        report |= note_overlap(folder)
    return report | {"schedule_entries": manifest.schedule_entries}


def _check_ceiling(ids: Array, what: str, slots: int, flag: str) -> None:
    if len(ids) > (most := slots // SERIALIZED_SLOTS):
        raise UserError(
            f"State {ids[most]} passes the ceiling of {most:,} {what} ({slots:,} slots). Give fewer, or raise {flag}."
        )


def _context_hashes(x: Array) -> Array:
    return np.concatenate([np.zeros(0, np.uint64), *(context_hashes(x[part]) for part in chunks(len(x)))])


def _chunks(given: Arrays, contexts: Array) -> Iterator[Arrays]:
    """Rows of this kind have no origin, and their validation states no labels: those files hold zeros."""
    types = {"source": "u1", "phase": "u1", "kind": "u1", "offsets": "<u8"}
    for name, array in given.items():
        yield from ({name: array[part].astype(types.get(name, "<u2"))} for part in chunks(max(len(array), 1)))
    for part in chunks(len(contexts)):
        yield {"position": contexts[part], "origin": np.zeros(len(contexts[part]), ORIGIN)}
    unlabelled = np.zeros(len(given["val_x"]), np.uint8)
    yield {"val_source": unlabelled, "val_phase": unlabelled, "val_unseen": unlabelled.astype(bool)}
