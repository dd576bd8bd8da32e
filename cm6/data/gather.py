"""Gathers the rows of schedule entries, and keeps running hashes of the bytes that each lane feeds."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import xxhash

from cm6.data.curriculum import Curriculum, OutOfRange, take
from cm6.data.plan import EMPTY, WITHHELD, Plan
from cm6.errors import RunFailure
from cm6.types import Array, Rows

_CHUNK = 1 << 16


@dataclass(frozen=True)
class Gathered:
    """Each array is shaped like the entries asked for, and those of `rows` then like a row."""

    ids: Array
    ties: Array
    rows: Rows


def fed_entries(curriculum: Curriculum, indexes: Array) -> Array:
    """The ids, which may be EMPTY or WITHHELD, and the ties, as one array."""
    entries = take(curriculum.schedule, np.maximum(indexes, 0))
    ids = entries["record"].astype(np.int64)
    ids = np.where(indexes == EMPTY, EMPTY, np.where(curriculum.is_withheld(ids, indexes), WITHHELD, ids))
    return np.stack([ids, np.where(ids < 0, 0, entries["tie"])])


def is_fed(curriculum: Curriculum, indexes: Array) -> Array:
    return indexes != EMPTY if curriculum.withheld is None else fed_entries(curriculum, indexes)[0] >= 0


def first_fed(curriculum: Curriculum, count: int) -> Array:
    """The indexes of the schedule's first so many entries that aren't withheld, or of all that it has."""
    found, entries = np.empty(0, np.int64), len(curriculum.schedule)
    for start in range(0, entries, _CHUNK):
        if len(found) >= count:
            break
        indexes = np.arange(start, min(start + _CHUNK, entries))
        found = np.append(found, indexes[is_fed(curriculum, indexes)])
    return found[:count]


def in_parts(plan: Plan, steps: range, most: int) -> Iterator[range]:
    """Each of at most so many steps, whose lanes have one size."""
    return (span[start : start + most] for span in plan.spans(steps) for start in range(0, len(span), most))


def short_steps(curriculum: Curriculum, plan: Plan) -> Iterator[tuple[int, Array]]:
    """Each step that has an empty or a withheld place, with the number of rows in each of its lanes."""
    only_the_last = curriculum.withheld is None and not curriculum.manifest.rows.steps
    together, every = -(-_CHUNK // plan.step_size), range(plan.steps if only_the_last else 1, plan.steps + 1)
    for steps in map(np.array, in_parts(plan, every, together)):
        fed = is_fed(curriculum, plan.entries(steps))
        short = ~fed.all((1, 2))
        yield from zip(steps[short].tolist(), fed[short].sum(2), strict=True)


def gather(curriculum: Curriculum, indexes: Array) -> Gathered:
    """An EMPTY index or a withheld state gives a blank row, so that every step has the same shape, and a hash."""
    real, marks = indexes != EMPTY, EMPTY
    if curriculum.withheld is not None:
        marks = fed_entries(curriculum, indexes)[0]
        real &= marks != WITHHELD
    entries = take(curriculum.schedule, indexes[real])
    ids = entries["record"].astype(np.int64)
    try:
        OutOfRange.check("sample id", entries["record"] >= curriculum.states)
        rows = curriculum.rows_as_shown(ids, entries)
    except OutOfRange as error:
        entry = indexes[real][error.index]
        raise RunFailure(f"Place {entry} in the schedule has a {error.what} out of range. Run `cm6 audit`.") from None

    def spread(values: Array, blank: Array | int) -> Array:
        if len(values) == real.size:
            return values.reshape(real.shape + values.shape[1:])
        full = np.full(real.shape + values.shape[1:], blank, values.dtype)
        full[real] = values
        return full

    blank = curriculum.blank_row
    rows = {name: spread(values, blank[name]) for name, values in rows.items()}
    return Gathered(spread(ids, marks), spread(entries["tie"], 0), rows)


@dataclass(frozen=True)
class Chains:
    """Each step's digest is hashed onto the hash before it, so that a checkpoint can hold one in progress."""

    after_step: int  # where they began
    hashes: tuple[str, ...]

    @classmethod
    def begun(cls, after_step: int, count: int) -> Self:
        return cls(after_step, ("",) * count)

    def extended(self, digests: Sequence[str]) -> Self:
        pairs = zip(self.hashes, digests, strict=True)
        return type(self)(self.after_step, tuple(xxhash.xxh3_128_hexdigest(f"{a}{b}".encode()) for a, b in pairs))


def digest(arrays: Iterable[Array]) -> str:
    state = xxhash.xxh3_128()
    for array in arrays:
        state.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return state.hexdigest()


def lane_digests(fed: Rows) -> list[str]:
    """Of one step's arrays, whose first axis is the lane."""
    return [digest(lane) for lane in zip(*(fed[name] for name in sorted(fed)), strict=True)]


def read_again(curriculum: Curriculum, plan: Plan, chains: Chains, after_step: int, last_step: int) -> Chains:
    """What the lanes' hashes become over these steps, by the curriculum as it is now."""
    dtypes = curriculum.manifest.rows.dtypes
    for step in range(after_step + 1, last_step + 1):
        rows = gather(curriculum, plan.entries(step)).rows
        chains = chains.extended(lane_digests({name: rows[name].astype(dtypes[name], copy=False) for name in dtypes}))
    return chains
