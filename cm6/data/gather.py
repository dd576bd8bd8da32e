"""Gathers the rows of schedule entries, with their ties applied."""

from dataclasses import dataclass

import numpy as np

from cm6.chess.rows import Array, set_targets
from cm6.data.folder import Curriculum
from cm6.data.plan import EMPTY
from cm6.errors import RunFailure


@dataclass(frozen=True)
class Gathered:
    """Each array is shaped like the entries asked for, `x` and `y` with one more axis."""

    ids: Array
    ties: Array
    x: Array
    y: Array


def gather(curriculum: Curriculum, indexes: Array) -> Gathered:
    """An EMPTY index gives an EMPTY id and a blank row, so that every step has the same shape."""
    real = indexes != EMPTY
    entries = _take(curriculum.schedule, indexes[real])
    _refuse(entries["record"] >= len(curriculum.x), "state id", indexes[real])
    ids = entries["record"].astype(np.int64)
    places = curriculum.offsets[ids] + entries["tie"]
    _refuse(places >= np.minimum(curriculum.offsets[ids + 1], len(curriculum.ties)), "tie", indexes[real])
    y = _take(curriculum.ties, places.astype(np.int64))
    lowest, past = curriculum.manifest.rows.target_range
    _refuse((y < lowest) | (y >= past), "target", indexes[real])
    x = _take(curriculum.x, ids)
    set_targets(x, y)

    def spread(values: Array, blank: int | tuple[int, ...]) -> Array:
        if len(values) == real.size:
            return values.reshape(real.shape + values.shape[1:])
        full = np.full(real.shape + values.shape[1:], blank, values.dtype)
        full[real] = values
        return full

    return Gathered(spread(ids, EMPTY), spread(entries["tie"], 0), spread(x, 0), spread(y, lowest))


def _take(array: Array, indexes: Array) -> Array:
    """`take` is several times faster than indexing, but would first copy all of a view such as token windows."""
    return array.take(indexes, axis=0) if array.flags.c_contiguous and array.flags.aligned else array[indexes]


def _refuse(bad: Array, what: str, indexes: Array) -> None:
    if bad.any():
        raise RunFailure(f"Schedule entry {indexes[bad.nonzero()[0][0]]} has a {what} out of range. Run `cm6 audit`.")
