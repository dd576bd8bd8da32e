"""exposure_losses.bin: the loss of every exposure, at the index of its entry in the schedule."""

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cm6.types import Array

_LOSS = np.dtype("<f4")


@dataclass(frozen=True)
class Exposures:
    """Consecutive entries that have been trained on, and how the model did on each before it learned from it."""

    start: int
    ids: Array
    values: dict[str, Array]  # the loss and the task's metrics


def fit_losses(path: Path, cursor: int) -> None:
    """Drop what a killed launch wrote after its last checkpoint, and mark what is missing as unknown."""
    with path.open("ab") as file:
        known = min(cursor, file.tell() // _LOSS.itemsize)
        file.truncate(known * _LOSS.itemsize)
        if known < cursor:
            print(f"cm6: note: {path} lacks the losses of {cursor - known:,} earlier exposures.", file=sys.stderr)
            file.write(np.full(cursor - known, np.nan, _LOSS).data)


def write_losses(path: Path, exposures: Exposures) -> None:
    with path.open("r+b") as file:
        file.seek(exposures.start * _LOSS.itemsize)
        file.write(exposures.values["loss"].astype(_LOSS).data)


def read_losses(path: Path, entries: Array) -> Array:
    """NaN where no loss is recorded."""
    losses = np.full(len(entries), np.nan, _LOSS)
    if known := path.stat().st_size // _LOSS.itemsize if path.exists() else 0:
        losses[entries < known] = np.memmap(path, _LOSS, mode="r", shape=known)[entries[entries < known]]
    return losses
