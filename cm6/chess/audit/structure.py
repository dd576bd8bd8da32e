"""The checks that hold for any curriculum of decisions: arrays, labels, rows, ties, balance and totals."""

from pathlib import Path

import numpy as np

from cm6.audit.files import Fault, chunks, forbid, load_array, load_schedule, require_summary
from cm6.data.manifest import Manifest
from cm6.types import Array, Rows

PACKED = "cm6-chess-v2"


def load_arrays(folder: Path, manifest: Manifest) -> Rows:
    states, held_out = manifest.unique_states, manifest.validation_states
    if states < 1:
        raise Fault("there are no states")
    arrays: Rows = {"schedule": load_schedule(folder, manifest)}

    def load(name: str, dtype: np.typing.DTypeLike, *shape: int) -> None:
        arrays[name] = load_array(folder, manifest, name, dtype, *shape)

    packed = manifest.rows.layout == PACKED
    target = "u1" if packed else "<u2"
    for prefix, rows in (("", states), ("val_", held_out)):
        if packed:
            load(f"{prefix}context", "u1", rows, 57)
            load(f"{prefix}outcome", [("result", "u1"), ("eval", "<i2")], rows)
        else:
            load(f"{prefix}x", "<u2", rows, 122)
        if prefix or not packed:
            load(f"{prefix}y", target, rows, 3)
        load(f"{prefix}source", "u1", rows)
        load(f"{prefix}phase", "u1", rows)
    load("kind", "u1", states)
    load("offsets", "<u8", states + 1)
    load("ties", target, int(arrays["offsets"][-1]), 3)
    load("origin", [("file", "<u4"), ("game", "<u4"), ("ply", "<u4")], states)
    load("position", "<u4" if packed else "<u8", states)
    load("val_unseen", "?", held_out)
    return arrays


def check_labels(arrays: Rows, manifest: Manifest) -> str:
    for name, values in (("source", 2), ("phase", 3), ("kind", 3), ("val_source", 2), ("val_phase", 3)):
        forbid(arrays[name] >= values, f"state {{}} has an unknown {name}")
    forbid(arrays["origin"]["file"] >= len(manifest.origin_files), "state {} comes from an unlisted file")
    return f"{len(arrays['kind']):,} states"


def check_rows(arrays: Rows, manifest: Manifest) -> str:
    for prefix, noun in (("", "state"), ("val_", "validation state")):
        for part in chunks(len(arrays[f"{prefix}y"])):
            x, y = arrays[f"{prefix}x"][part], arrays[f"{prefix}y"][part]
            forbid(
                x.max(axis=1) >= (manifest.rows.vocabulary or 0), f"{noun} {{}} has a token out of range", part.start
            )
            forbid(bad_targets(y), f"{noun} {{}} has a target out of range", part.start)
            forbid((x[:, 120:] != y[:, :2]).any(axis=1), f"{noun} {{}}: x[120:122] is not y[0:2]", part.start)
    return "tokens and targets in range"


def check_ties(arrays: Rows, manifest: Manifest) -> str:
    offsets, ties = arrays["offsets"], arrays["ties"]
    if offsets[0] != 0:
        raise Fault("offsets does not start at 0")
    counts: Array = np.diff(offsets.astype(np.int64))
    forbid((counts < 1) | (counts > 65535), "state {} does not have 1 to 65,535 ties")
    forbid((arrays["kind"] == 0) & (counts > 1), "ordinary state {} has several targets")
    for part in chunks(len(counts)):
        these = ties[offsets[part.start] : offsets[part.stop]]
        owners = np.repeat(np.arange(part.start, part.stop), counts[part])
        if (bad := bad_targets(these)).any():
            raise Fault(f"state {owners[bad.argmax()]} has a tie out of range")
        if "y" in arrays:
            listed = np.zeros(part.stop - part.start, bool)
            listed[owners[(these == arrays["y"][owners]).all(axis=1)] - part.start] = True
            forbid(~listed, "the y of state {} is not among its ties", part.start)
    return f"{len(ties):,} ties, at most {counts.max()} for a state"


def bad_targets(y: Array) -> Array:
    return (y[:, 0] > 63) | (y[:, 1] > 63) | (y[:, 2] < 64) | (y[:, 2] > 68)


def check_balance(arrays: Rows, manifest: Manifest) -> str:
    first, second = np.bincount(arrays["source"][arrays["kind"] == 0], minlength=2)
    if manifest.rows.layout == PACKED and not (first and second):
        return f"{first + second:,} ordinary states from one source"
    if first != second:
        raise Fault(f"the sources have {first:,} and {second:,} ordinary states")
    return f"{first:,} ordinary states from each source"


def has_two_sources(arrays: Rows) -> bool:
    sources = arrays["source"][arrays["kind"] == 0]
    return bool(sources.any() and not sources.all())


def check_summary(arrays: Rows, manifest: Manifest) -> str:
    entries, states, theory = len(arrays["schedule"]), len(arrays["kind"]), int(np.count_nonzero(arrays["kind"]))
    per_source = (states - theory) // (2 if has_two_sources(arrays) else 1)
    require_summary(manifest, entries, states, theory, per_source, inputs=122, targets=3)
    return f"{entries:,} entries"
