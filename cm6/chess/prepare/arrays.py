"""Checks what a schedule needs of a user's ready-made rows. The audit checks the rest."""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import ArrayLike

from cm6.chess.rows import INPUT_SLOTS, KINDS, PHASES, SOURCES, TARGETS
from cm6.errors import UserError
from cm6.types import Array

Arrays = dict[str, Array]

_REQUIRED = ("x", "y", "source", "phase", "kind", "offsets", "ties")
_VALIDATION = ("val_x", "val_y")
NAMES = (*_REQUIRED, *_VALIDATION)
_MOST_TIES = 2**16 - 1
_CHUNK = 1 << 16


def chunks(length: int) -> Iterator[slice]:
    return (slice(start, start + _CHUNK) for start in range(0, length, _CHUNK))


def checked_shapes(given: Mapping[str, ArrayLike]) -> Arrays:
    """All the arrays, with an empty validation set if there is none. This reads none of their values."""
    names = NAMES if set(_VALIDATION) & set(given) else _REQUIRED
    if missing := [name for name in names if name not in given]:
        raise UserError(
            f"The array {missing[0]} is missing. Give {', '.join(_REQUIRED)}, and both or none of val_x, val_y."
        )
    arrays = {"val_x": np.zeros((0, INPUT_SLOTS), int), "val_y": np.zeros((0, TARGETS), int)}
    arrays |= {name: np.atleast_1d(np.asarray(given[name])) for name in names}
    states, held_out = len(arrays["x"]), len(arrays["val_x"])
    if states == 0:
        raise UserError("There are no states: x has no rows.")
    shapes = {"x": (states, INPUT_SLOTS), "y": (states, TARGETS), "offsets": (states + 1,)}
    shapes |= {"ties": (len(arrays["ties"]), TARGETS), "val_x": (held_out, INPUT_SLOTS), "val_y": (held_out, TARGETS)}
    for name, array in arrays.items():
        if array.dtype.kind not in "iub":
            raise UserError(f"{name} holds {array.dtype}. Save it as integers.")
        if array.shape != (shape := shapes.get(name, (states,))):
            raise UserError(f"{name} has the shape {array.shape}. For {states:,} states it must be {shape}.")
    return arrays


def check_values(arrays: Arrays) -> None:
    """Labels and offsets, and that every other value fits the 16 bits in which it will be stored."""
    for name, values in (("source", SOURCES), ("phase", len(PHASES)), ("kind", len(KINDS))):
        if (state := _first_outside(arrays[name], 0, values - 1)) is not None:
            raise UserError(
                f"State {state} has the unknown {name} {arrays[name][state]}. It must be 0 to {values - 1}."
            )
    offsets = arrays["offsets"].astype(np.int64)
    if offsets[0] != 0:
        raise UserError(f"offsets starts at {offsets[0]}. It must start at 0, where the ties of state 0 begin.")
    if (state := _first_outside(counts := np.diff(offsets), 1, _MOST_TIES)) is not None:
        raise UserError(
            f"State {state} has {counts[state]:,} ties, going by offsets. It must have 1 to {_MOST_TIES:,}."
        )
    if offsets[-1] != len(arrays["ties"]):
        raise UserError(f"offsets ends at {offsets[-1]:,}. It must end at {len(arrays['ties']):,}, the length of ties.")
    for name in ("x", "y", "ties", *_VALIDATION):
        if (row := _first_outside(arrays[name], 0, 2**16 - 1)) is not None:
            state = int(np.searchsorted(offsets, row, side="right")) - 1 if name == "ties" else row
            raise UserError(f"State {state} has a value out of range in {name}. Tokens must be 0 to 65,535.")


def _first_outside(array: Array, low: int, high: int) -> int | None:
    for part in chunks(len(array)):
        if len(outside := np.argwhere((array[part] < low) | (array[part] > high))):
            return part.start + int(outside[0, 0])
    return None
