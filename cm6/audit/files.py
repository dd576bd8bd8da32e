"""What every kind's checks share: how they fail, and reading a curriculum's files."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from cm6.data.manifest import Manifest
from cm6.types import Array

NamedCheck = tuple[str, Callable[[], str]]  # It returns what it found, or raises one of the two below.

_ENTRY = np.dtype({"names": ["id", "showing", "tie"], "formats": ["<u8", "u1", "<u2"], "offsets": [0, 8, 9]})
_CHUNK = 1 << 18


class Fault(Exception):
    """What a check found."""


class Caution(Exception):
    """What a check found that is allowed, but probably unwanted."""


def chunks(length: int) -> Iterator[slice]:
    return (slice(start, min(start + _CHUNK, length)) for start in range(0, length, _CHUNK))


def read_chunks(array: Array) -> Iterator[tuple[int, Array]]:
    """Of a flat array, each with its start. A map is read from its file, or its pages would all count as memory."""
    for part in chunks(len(array)):
        if isinstance(array, np.memmap) and array.filename:
            offset = array.offset + part.start * array.itemsize
            yield part.start, np.fromfile(array.filename, array.dtype, part.stop - part.start, offset=offset)
        else:
            yield part.start, array[part]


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


def require_totals(manifest: Manifest, **totals: int) -> None:
    for name, counted in (totals | {"schedule_bytes": 11 * totals["decision_exposures"]}).items():
        if getattr(manifest, name) != counted:
            raise Fault(f"the manifest's {name} is {getattr(manifest, name)}, but the files have {counted:,}")


def require_summary(
    manifest: Manifest, entries: int, states: int, theory: int, per_source: int, inputs: int, targets: int
) -> None:
    """The totals of rows that are tokens in slots."""
    require_totals(
        manifest,
        unique_states=states,
        theory_states=theory,
        ordinary_positions_per_source=per_source,
        decision_exposures=entries,
        prediction_targets=targets * entries,
        input_slots=inputs * entries,
        unique_serialized_slots=(inputs + 1) * states,
    )
