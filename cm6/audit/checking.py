"""What every kind's checks share, and the checks of named arrays, whose order is that of other kinds too."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from cm6.data.manifest import Manifest
from cm6.types import Array

NamedCheck = tuple[str, Callable[[], str]]  # It returns what it found, or raises one of the two below.

_CHUNK = 1 << 18

_DRAWS = 512  # consecutive entries in which mixing is judged
_STRETCHES = 16
_LEAST_VARIETY = 0.7  # of what a shuffle gives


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
    size, entries = (folder / "schedule.bin").stat().st_size, manifest.schedule_entries
    if entries < 1 or size not in (11 * entries, 14 * entries) or size != manifest.schedule_bytes:
        raise Fault("the length of schedule.bin is not schedule_bytes, or not 11 or 14 bytes times schedule_entries")
    entry = np.dtype({"names": ["id", "showing", "tie"], "formats": ["<u8", f"<u{size // entries - 10}", "<u2"]})
    return np.memmap(folder / "schedule.bin", entry, mode="r")


def first_pass(folder: Path, manifest: Manifest) -> Array:
    """It is cut short if the manifest's `passes` are fewer than 1."""
    return load_schedule(folder, manifest)[: manifest.pass_entries]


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
    for name, counted in totals.items():
        if (stated := getattr(manifest, name, None)) != counted:
            raise Fault(f"the manifest's {name} is {stated}, but the files have {counted:,}")


def array_checks(folder: Path, manifest: Manifest, full: bool, workers: int | None) -> Iterator[NamedCheck]:
    def check_arrays() -> str:
        if not manifest.rows.arrays or manifest.unique_states < 1:
            raise Fault("the manifest lists no arrays or no samples")
        for part, length in (("train", manifest.unique_states), ("val", manifest.validation_states)):
            for name, form in manifest.rows.arrays.items():
                load_array(folder, manifest, f"{part}.{name}", form.dtype, length, *form.shape)
        return "types and shapes agree with the manifest"

    yield "arrays", check_arrays
    yield from order_checks(folder, manifest, full, workers)


def order_checks(folder: Path, manifest: Manifest, full: bool, workers: int | None) -> Iterator[NamedCheck]:
    yield "states", lambda: check_once(first_pass(folder, manifest), manifest)
    yield "mixing", lambda: check_mixing(first_pass(folder, manifest), manifest)


def dataset_checks(folder: Path, manifest: Manifest, full: bool, workers: int | None) -> Iterator[NamedCheck]:
    """A sampler may draw any samples in any order, so of its schedule only the counts can be checked."""
    if manifest.rows.steps == "listed":
        yield "states", lambda: _check_showings(load_schedule(folder, manifest), manifest)
        yield "steps", lambda: _check_steps(np.load(folder / "steps.npy"), manifest)
    else:
        yield from order_checks(folder, manifest, full, workers)


def _check_showings(schedule: Array, manifest: Manifest) -> str:
    seen = np.zeros(manifest.unique_states, np.int64)
    for part in chunks(len(schedule)):
        entries = np.asarray(schedule[part])
        forbid(entries["id"] >= len(seen), "place {} in the schedule names a sample that doesn't exist", part.start)
        by_id = entries[entries["id"].argsort(kind="stable")]
        ids, firsts, counts = np.unique(by_id["id"], return_index=True, return_counts=True)
        if (by_id["showing"] != np.repeat(seen[ids] - firsts, counts) + np.arange(len(by_id))).any():
            raise Fault("a `showing` is not the number of times that its sample came earlier")
        seen[ids] += counts
    require_totals(manifest, most_showings=int(seen.max()))
    return f"{np.count_nonzero(seen):,} of {len(seen):,}, with counted showings"


def _check_steps(steps: Array, manifest: Manifest) -> str:
    sizes = steps[:, 1:]
    forbid((sizes < 0).any(1) | (sizes.sum(1) == 0), "step {} has no samples", 1)
    forbid(~np.isin(np.diff(steps[:, 0], prepend=0), (0, 1)), "step {} is in the wrong epoch", 1)
    require_totals(manifest, schedule_entries=int(sizes.sum()))
    return f"{len(steps):,}, which together take the whole schedule"


def check_once(schedule: Array, manifest: Manifest) -> str:
    """Of the first pass."""
    states = manifest.unique_states
    unshown = np.ones(states, bool)
    for part in chunks(len(schedule)):
        entries = schedule[part]
        forbid(entries["id"] >= states, "place {} in the schedule names a sample that doesn't exist", part.start)
        forbid((entries["showing"] > 0) | (entries["tie"] > 0), "entry {} has an ordinal or a tie", part.start)
        unshown[entries["id"]] = False
    if (manifest.pass_entries or len(schedule)) != states or unshown.sum() != states - len(schedule):
        raise Fault(
            f"some sample is not in the schedule exactly once: its {len(schedule):,} places hold {np.sum(~unshown):,}"
        )
    return f"each of {states:,} once in a pass"


def check_mixing(
    schedule: Array,
    manifest: Manifest,
    groups: tuple[str, Callable[[Array], Array]] | None = None,
    pools: Sequence[Callable[[Array], Array]] = (lambda ids: ids,),
) -> str:
    """`groups` is what states come from, and a function that gives theirs. Each of `pools` picks ids to judge apart.

    Rows with no origin may well lie group by group, so for them, neighbours in storage stand in for a group.
    """
    rng = np.random.default_rng(0)
    by_place = "thousandths of the stored states", lambda ids: ids.astype(np.int64) * 1000 // manifest.unique_states
    what, group_of = groups or by_place

    def variety(ids: Array) -> int:
        return len(np.unique(group_of(ids)))

    for pool in pools:
        shuffled = pool(schedule["id"][rng.choice(len(schedule), min(len(schedule), 8 * _DRAWS), replace=False)])
        found = expected = 0
        for start in np.linspace(0, max(0, len(schedule) - 2 * _DRAWS), _STRETCHES).astype(int):
            ids = pool(schedule["id"][start : start + 2 * _DRAWS])[: min(_DRAWS, len(shuffled))]
            found, expected = found + variety(ids), expected + variety(rng.permutation(shuffled)[: len(ids)])
        if found < _LEAST_VARIETY * expected:
            remedies = {"affine": ". Use --shuffle full", "sequential": ". Use --order permuted"}
            share, remedy = f"{found / expected:.0%}", remedies.get(manifest.shuffle, "")
            raise Caution(f"consecutive entries cluster: they come from {share} as many {what} as a shuffle's{remedy}")
    return f"consecutive entries come from about as many {what} as a shuffle's"
