"""exposure_losses.bin: the loss of every exposure, at the index of its entry in the schedule."""

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cm6.store.folder import RunFolder
from cm6.types import Array

_LOSS = np.dtype("<f4")


@dataclass(frozen=True)
class Exposures:
    """Consecutive entries that have been trained on, and how the model did on each before it learned from it."""

    start: int
    ids: Array
    values: dict[str, Array]  # the loss and the task's metrics


def mean_of(values: Array) -> float:
    """A step's, without its withheld entries, which are NaN. If it has no others, 0."""
    known = values[~np.isnan(values)]
    return float(known.astype(np.float64).mean()) if len(known) else 0.0


def fit_losses(folder: RunFolder, cursor: int) -> bool:
    """Drop what a killed launch wrote after its last checkpoint, and mark what is missing as unknown. Was none?"""
    folder.guard()
    with folder.losses.open("ab") as file:
        folder.guard()
        known = min(cursor, file.tell() // _LOSS.itemsize)
        file.truncate(known * _LOSS.itemsize)
        if lost := cursor - known:
            print(f"cm6: note: {folder.losses} lacks the losses of {lost:,} earlier exposures.", file=sys.stderr)
            file.write(np.full(lost, np.nan, _LOSS).data)
    return not lost


def write_losses(folder: RunFolder, exposures: Exposures) -> None:
    folder.guard()
    with folder.losses.open("r+b") as file:
        folder.guard()
        file.seek(exposures.start * _LOSS.itemsize)
        file.write(exposures.values["loss"].astype(_LOSS).data)


def mapped_losses(path: Path) -> Array:
    known = path.stat().st_size // _LOSS.itemsize if path.exists() else 0
    return np.asarray(np.memmap(path, _LOSS, mode="r", shape=known)) if known else np.empty(0, _LOSS)


def read_losses(path: Path, entries: Array) -> Array:
    """NaN where no loss is recorded."""
    losses, known = np.full(len(entries), np.nan, _LOSS), mapped_losses(path)
    losses[entries < len(known)] = known[entries[entries < len(known)]]
    return losses
