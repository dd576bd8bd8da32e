"""`cm6 prepare rows`: states that are already encoded, in any layout and perhaps in the user's own order."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cm6.audit.review import pass_audit
from cm6.chess import context
from cm6.chess.context import INPUT_SLOTS, KINDS, NO_PROMOTION, ORDINARY, ORIGIN, PHASES, SOURCES, TARGETS
from cm6.chess.prepare.recipe import Recipe, within_limit
from cm6.chess.schedule import DEFAULT_SEED, Labels, Order, paired_entries, summary
from cm6.data.arrays import open_arrays
from cm6.data.manifest import ENTRY, RowFormat
from cm6.data.passes import check_passes
from cm6.data.writer import note_overlap, seal, write_arrays
from cm6.errors import UserError
from cm6.files import atomic_folder
from cm6.types import Array, Rows

LAYOUT = "rows"


_REQUIRED = ("x", "y", "source", "phase", "kind", "offsets", "ties")
_VALIDATION = ("val_x", "val_y")
_NAMES = (*_REQUIRED, *_VALIDATION)
_MOST_TIES = 2**16 - 1
_CHUNK = 1 << 16

COMPOSITE = "composite"

_PACKED = np.dtype([("kind", "u1"), ("source", "u1"), ("row", "<u4"), ("exposure", "u1")])
_ENTRIES = 1 << 18


def prepare_rows(
    arrays: Mapping[str, ArrayLike] | str | Path,
    out: str | Path,
    *,
    passes: float = 1,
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
    check_passes(passes)
    packed = None if composite_schedule is None else open_composite(Path(composite_schedule))
    if packed is not None:
        if order != Order(seed):
            raise UserError(
                "--composite-schedule sets the whole training order. Leave out --theory-layout and --shuffle."
            )
        order = replace(order, theory_layout=COMPOSITE, shuffle=COMPOSITE)
    name = Path(arrays).resolve().name if isinstance(arrays, str | Path) else "(arrays)"
    given = _checked_shapes(open_arrays(Path(arrays), _NAMES) if isinstance(arrays, str | Path) else arrays)
    _check_ceiling(np.arange(len(given["x"])), "samples", max_slots, "--max-slots")
    _check_ceiling(theory := np.flatnonzero(given["kind"]), "theory samples", max_theory_slots, "--max-theory-slots")
    _check_values(given)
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
        seal(folder, rows, entries, report, passes, origin_files=[name], **summary(labels, order))
        pass_audit(folder, users_own=True)
        return report | note_overlap(folder)


def _check_ceiling(ids: Array, what: str, slots: int, flag: str) -> None:
    if len(ids) > (most := slots // context.SERIALIZED_SLOTS):
        raise UserError(f"Sample {ids[most]} is past the limit of {most:,} {what}. Give fewer, or raise {flag}.")


def _context_hashes(x: Array) -> Array:
    return np.concatenate([np.zeros(0, np.uint64), *(context.context_hashes(x[part]) for part in _parts(len(x)))])


def _chunks(given: Rows, contexts: Array) -> Iterator[Rows]:
    """Rows of this kind have no origin, and their validation states no labels: those files hold zeros."""
    types = {"source": "u1", "phase": "u1", "kind": "u1", "offsets": "<u8"}
    for name, array in given.items():
        yield from ({name: array[part].astype(types.get(name, "<u2"))} for part in _parts(max(len(array), 1)))
    for part in _parts(len(contexts)):
        yield {"position": contexts[part], "origin": np.zeros(len(contexts[part]), ORIGIN)}
    unlabelled = np.zeros(len(given["val_x"]), np.uint8)
    yield {"val_source": unlabelled, "val_phase": unlabelled, "val_unseen": unlabelled.astype(bool)}


def _parts(length: int) -> Iterator[slice]:
    return (slice(start, start + _CHUNK) for start in range(0, length, _CHUNK))


def _checked_shapes(given: Mapping[str, ArrayLike]) -> Rows:
    """All the arrays, with an empty validation set if there is none. This reads none of their values."""
    names = _NAMES if set(_VALIDATION) & set(given) else _REQUIRED
    if missing := [name for name in names if name not in given]:
        needed = ", ".join(_REQUIRED)
        raise UserError(f"The array {missing[0]} is missing. Give {needed}, and both or none of val_x, val_y.")
    arrays = {"val_x": np.zeros((0, INPUT_SLOTS), int), "val_y": np.zeros((0, TARGETS), int)}
    arrays |= {name: np.atleast_1d(np.asarray(given[name])) for name in names}
    states, held_out = len(arrays["x"]), len(arrays["val_x"])
    if states == 0:
        raise UserError("There are no samples: x has no rows.")
    shapes = {"x": (states, INPUT_SLOTS), "y": (states, TARGETS), "offsets": (states + 1,)}
    shapes |= {"ties": (len(arrays["ties"]), TARGETS), "val_x": (held_out, INPUT_SLOTS), "val_y": (held_out, TARGETS)}
    for name, array in arrays.items():
        if array.dtype.kind not in "iub":
            raise UserError(f"{name} holds {array.dtype}. Save it as integers.")
        if array.shape != (shape := shapes.get(name, (states,))):
            raise UserError(f"{name} has the shape {array.shape}. For {states:,} samples it must be {shape}.")
    return arrays


def _check_values(arrays: Rows) -> None:
    """Labels and offsets, and that every other value fits the 16 bits in which it will be stored."""
    for name, values in (("source", SOURCES), ("phase", len(PHASES)), ("kind", len(KINDS))):
        if (state := _first_outside(arrays[name], 0, values - 1)) is not None:
            raise UserError(f"Sample {state} has the unknown {name} {arrays[name][state]}. Use 0 to {values - 1}.")
    offsets = arrays["offsets"].astype(np.int64)
    if offsets[0] != 0:
        raise UserError(f"offsets starts at {offsets[0]}. It must start at 0, where the ties of sample 0 begin.")
    if (state := _first_outside(counts := np.diff(offsets), 1, _MOST_TIES)) is not None:
        raise UserError(
            f"Sample {state} has {counts[state]:,} ties (equally good moves) according to offsets. "
            f"It must have 1 to {_MOST_TIES:,}."
        )
    if offsets[-1] != len(arrays["ties"]):
        raise UserError(f"offsets ends at {offsets[-1]:,}. It must end at {len(arrays['ties']):,}, the length of ties.")
    for name in ("x", "y", "ties", *_VALIDATION):
        if (row := _first_outside(arrays[name], 0, 2**16 - 1)) is not None:
            state = int(np.searchsorted(offsets, row, side="right")) - 1 if name == "ties" else row
            raise UserError(f"Sample {state} has a value out of range in {name}. Tokens must be 0 to 65,535.")


def _first_outside(array: Array, low: int, high: int) -> int | None:
    for part in _parts(len(array)):
        if len(outside := np.argwhere((array[part] < low) | (array[part] > high))):
            return part.start + int(outside[0, 0])
    return None


def open_composite(path: Path) -> Array:
    size = path.stat().st_size
    if size == 0 or size % _PACKED.itemsize:
        raise UserError(
            f"{path} has {size:,} bytes, which is not one or more entries of 7 bytes. Leave out any header or padding."
        )
    return np.memmap(path, _PACKED, mode="r")


def composite_entries(packed: Array, labels: Labels) -> Iterator[Array]:
    groups = labels.ordinary_ids()
    groups += [np.flatnonzero((labels.kind != ORDINARY) & (labels.source == source)) for source in range(SOURCES)]
    sizes, all_ids = np.array(list(map(len, groups))), np.concatenate(groups)
    for start in range(0, len(packed), _ENTRIES):
        chunk = packed[start : start + _ENTRIES]
        known = (chunk["kind"] <= 1) & (chunk["source"] < SOURCES)
        group = np.where(known, SOURCES * chunk["kind"] + chunk["source"], 0)
        if (bad := ~known | (chunk["row"] >= sizes[group])).any():
            index = bad.argmax()
            kind, source, row, _ = chunk[index].tolist()
            limit = f"there are {sizes[group[index]]:,} such rows" if known[index] else "kind and source are 0 or 1"
            raise UserError(
                f"Entry {start + index} of the composite schedule names kind {kind}, source {source}, row {row}, "
                f"but {limit}. Write the schedule again for these arrays."
            )
        ids, entries = all_ids[(np.cumsum(sizes) - sizes)[group] + chunk["row"]], np.zeros(len(chunk), ENTRY)
        entries["record"], entries["ordinal"] = ids, chunk["exposure"]
        entries["tie"] = chunk["exposure"] % labels.tie_counts(ids)
        yield entries
