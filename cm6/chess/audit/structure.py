"""The checks that hold for any curriculum of decisions: arrays, labels, rows, ties, balance and totals."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cm6.chess.rows import Array
from cm6.data.manifest import Manifest

Arrays = dict[str, Array]

_ENTRY = np.dtype({"names": ["id", "showing", "tie"], "formats": ["<u8", "u1", "<u2"], "offsets": [0, 8, 9]})
_CHUNK = 1 << 18


class Fault(Exception):
    """What a check found."""


class Caution(Exception):
    """What a check found that is allowed, but probably unwanted."""


def chunks(length: int) -> Iterator[slice]:
    return (slice(start, min(start + _CHUNK, length)) for start in range(0, length, _CHUNK))


def forbid(bad: Array, what: str, start: int = 0) -> None:
    """Fail at the first true element. `what` has a {} for its index."""
    if bad.any():
        raise Fault(what.format(start + int(bad.argmax())))


def load_schedule(folder: Path, manifest: Manifest) -> Array:
    if (folder / "schedule.bin").stat().st_size != 11 * manifest.schedule_entries or manifest.schedule_entries < 1:
        raise Fault("the length of schedule.bin is not 11 bytes times schedule_entries")
    return np.memmap(folder / "schedule.bin", _ENTRY, mode="r")


def load_array(folder: Path, manifest: Manifest, name: str, dtype: np.typing.DTypeLike, *shape: int) -> Array:
    """With no shape given, it is flat and of any length."""
    if f"{name}.npy" not in manifest.hashes():
        raise Fault(f"{name}.npy is not among the manifest's dependencies")
    try:
        array = np.load(folder / f"{name}.npy", mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise Fault(f"{name}.npy can't be read: {error}") from error
    if array.dtype != dtype or array.shape != (shape := shape or (array.size,)):
        raise Fault(f"{name}.npy is {array.dtype} {array.shape}, not {np.dtype(dtype)} {shape}")
    return array


def load_arrays(folder: Path, manifest: Manifest) -> Arrays:
    states, held_out = manifest.unique_states, manifest.validation_states
    if states < 1:
        raise Fault("there are no states")
    arrays: Arrays = {"schedule": load_schedule(folder, manifest)}

    def load(name: str, dtype: np.typing.DTypeLike, *shape: int) -> None:
        arrays[name] = load_array(folder, manifest, name, dtype, *shape)

    for prefix, rows in (("", states), ("val_", held_out)):
        load(f"{prefix}x", "<u2", rows, 122)
        load(f"{prefix}y", "<u2", rows, 3)
        load(f"{prefix}source", "u1", rows)
        load(f"{prefix}phase", "u1", rows)
    load("kind", "u1", states)
    load("offsets", "<u8", states + 1)
    load("ties", "<u2", int(arrays["offsets"][-1]), 3)
    load("origin", [("file", "<u4"), ("game", "<u4"), ("ply", "<u4")], states)
    load("position", "<u8", states)
    load("val_unseen", "?", held_out)
    return arrays


def check_labels(arrays: Arrays, manifest: Manifest) -> str:
    for name, values in (("source", 2), ("phase", 3), ("kind", 3), ("val_source", 2), ("val_phase", 3)):
        forbid(arrays[name] >= values, f"state {{}} has an unknown {name}")
    forbid(arrays["origin"]["file"] >= len(manifest.origin_files), "state {} comes from an unlisted file")
    return f"{len(arrays['kind']):,} states"


def check_rows(arrays: Arrays, manifest: Manifest) -> str:
    for prefix, noun in (("", "state"), ("val_", "validation state")):
        for part in chunks(len(arrays[f"{prefix}y"])):
            x, y = arrays[f"{prefix}x"][part], arrays[f"{prefix}y"][part]
            forbid(x.max(axis=1) >= manifest.rows.vocabulary, f"{noun} {{}} has a token out of range", part.start)
            forbid(_bad_targets(y), f"{noun} {{}} has a target out of range", part.start)
            forbid((x[:, 120:] != y[:, :2]).any(axis=1), f"{noun} {{}}: x[120:122] is not y[0:2]", part.start)
    return "tokens and targets in range"


def check_ties(arrays: Arrays, manifest: Manifest) -> str:
    offsets, ties = arrays["offsets"], arrays["ties"]
    if offsets[0] != 0:
        raise Fault("offsets does not start at 0")
    counts: Array = np.diff(offsets.astype(np.int64))
    forbid((counts < 1) | (counts > 65535), "state {} does not have 1 to 65,535 ties")
    forbid((arrays["kind"] == 0) & (counts > 1), "ordinary state {} has several targets")
    for part in chunks(len(counts)):
        these = ties[offsets[part.start] : offsets[part.stop]]
        owners = np.repeat(np.arange(part.start, part.stop), counts[part])
        if (bad := _bad_targets(these)).any():
            raise Fault(f"state {owners[bad.argmax()]} has a tie out of range")
        listed = np.zeros(part.stop - part.start, bool)
        listed[owners[(these == arrays["y"][owners]).all(axis=1)] - part.start] = True
        forbid(~listed, "the y of state {} is not among its ties", part.start)
    return f"{len(ties):,} ties, at most {counts.max()} for a state"


def _bad_targets(y: Array) -> Array:
    return (y[:, 0] > 63) | (y[:, 1] > 63) | (y[:, 2] < 64) | (y[:, 2] > 68)


def check_balance(arrays: Arrays, manifest: Manifest) -> str:
    first, second = np.bincount(arrays["source"][arrays["kind"] == 0], minlength=2)
    if first != second:
        raise Fault(f"the sources have {first:,} and {second:,} ordinary states")
    return f"{first:,} ordinary states from each source"


def check_summary(arrays: Arrays, manifest: Manifest) -> str:
    entries, states, theory = len(arrays["schedule"]), len(arrays["kind"]), int(np.count_nonzero(arrays["kind"]))
    require_summary(manifest, entries, states, theory, (states - theory) // 2, inputs=122, targets=3)
    return f"{entries:,} entries"


def require_summary(
    manifest: Manifest, entries: int, states: int, theory: int, per_source: int, inputs: int, targets: int
) -> None:
    for name, counted in (
        ("unique_states", states),
        ("theory_states", theory),
        ("ordinary_positions_per_source", per_source),
        ("decision_exposures", entries),
        ("prediction_targets", targets * entries),
        ("input_slots", inputs * entries),
        ("unique_serialized_slots", (inputs + 1) * states),
        ("schedule_bytes", 11 * entries),
    ):
        if getattr(manifest, name) != counted:
            raise Fault(f"the manifest's {name} is {getattr(manifest, name):,}, but the files have {counted:,}")
