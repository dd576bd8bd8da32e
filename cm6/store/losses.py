"""What a run notes of each row, and its files: a float32 for every exposure, at the index of its entry."""

import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Self

import numpy as np

from cm6.data.curriculum import Curriculum
from cm6.data.gather import digest
from cm6.store.folder import RunFolder
from cm6.types import Array

_VALUE = np.dtype("<f4")


@dataclass(frozen=True)
class RowValues:
    values: dict[str, Array]  # the loss and the task's metrics. NaN if the row was withheld, has no weight or lacks one
    weights: Array | None  # each row's Σ weight, if the task has weights

    @classmethod
    def of(cls, measures: Sequence[str], columns: Array) -> Self:
        """From a column for each measure, and perhaps one more of weights."""
        if len(columns) == len(measures):
            return cls(dict(zip(measures, columns, strict=True)), None)
        return cls(dict(zip(measures, np.where(columns[-1] == 0, np.nan, columns[:-1]), strict=True)), columns[-1])

    def __len__(self) -> int:
        return len(self.values["loss"])

    def __getitem__(self, rows: Array | slice) -> "RowValues":
        values = {name: column[rows] for name, column in self.values.items()}
        return RowValues(values, None if self.weights is None else self.weights[rows])

    @property
    def counted(self) -> Array:
        return np.ones(len(self), bool) if self.weights is None else self.weights != 0

    def means(self) -> dict[str, float]:
        """Σ weight·value ÷ Σ weight. The loss is NaN if nothing has any weight.

        A metric's mean is over the rows that have it, and is left out if none has.
        """
        means = {"loss": self._mean("loss", self.counted)}
        for name in self.values:
            if name != "loss" and (rows := self.having(name)).any():
                means[name] = self._mean(name, rows)
        return means

    def having(self, metric: str) -> Array:
        return self.counted & ~np.isnan(self.values[metric])

    def _mean(self, name: str, rows: Array) -> float:
        values = self.values[name][rows].astype(float)
        if self.weights is None:
            return _ratio(values.sum(), len(values))
        weights = self.weights[rows].astype(float)
        return _ratio((values * weights).sum(), weights.sum())

    def recorded(self) -> list[Array]:
        """What the files hold."""
        return [self.values["loss"]] if self.weights is None else [self.values["loss"], self.weights]

    def digest(self) -> str:
        return digest(self.recorded())

    def unknown(self) -> "RowValues":
        """As many rows, with NaN for all."""
        blank = np.full(len(self), np.nan, _VALUE)
        return RowValues(dict.fromkeys(self.values, blank), None if self.weights is None else blank)

    def known(self) -> "RowValues":
        """Without the rows that have no loss, as a withheld one."""
        unknown = np.isnan(self.values["loss"])
        return self[~unknown] if unknown.any() else self


def _ratio(total: float, count: float) -> float:
    return float(total / count) if count else math.nan


def mean_over_steps(means: Iterable[float]) -> float:
    """A step in which no row had a loss has NaN, and doesn't count."""
    known = [mean for mean in means if not math.isnan(mean)]
    return fmean(known) if known else math.nan


@dataclass(frozen=True)
class Exposures:
    """Consecutive entries that have been trained on, and how the model did on each before it learned from it."""

    start: int
    ids: Array
    rows: RowValues


def files_of(folder: RunFolder, weighted: bool | None) -> list[Path]:
    return [folder.losses, folder.weights] if weighted else [folder.losses]


def fit_losses(folder: RunFolder, cursor: int, weighted: bool) -> bool:
    """Drop what a killed launch wrote after its last checkpoint, and mark what is missing as unknown. Was none?"""
    whole = True
    for path, what in zip(files_of(folder, weighted), ("losses", "weights"), strict=False):
        folder.guard()
        with path.open("ab") as file:
            folder.guard()
            known = min(cursor, file.tell() // _VALUE.itemsize)
            file.truncate(known * _VALUE.itemsize)
            if lost := cursor - known:
                print(
                    f"cm6: note: {path} lacks the {what} of {lost:,} samples that were trained on earlier.",
                    file=sys.stderr,
                )
                file.write(np.full(lost, np.nan, _VALUE).data)
                whole = False
    return whole


def write_losses(folder: RunFolder, exposures: Exposures) -> None:
    for path, column in zip(files_of(folder, weighted=True), exposures.rows.recorded(), strict=False):
        folder.guard()
        with path.open("r+b") as file:
            folder.guard()
            file.seek(exposures.start * _VALUE.itemsize)
            file.write(column.astype(_VALUE).data)


def mapped_values(path: Path) -> Array:
    known = path.stat().st_size // _VALUE.itemsize if path.exists() else 0
    return np.asarray(np.memmap(path, _VALUE, mode="r", shape=known)) if known else np.empty(0, _VALUE)


def read_losses(folder: RunFolder, entries: Array) -> RowValues:
    """NaN where nothing is recorded."""
    weights = _read(folder.weights, entries) if folder.weights.exists() else None
    return RowValues({"loss": _read(folder.losses, entries)}, weights)


def _read(path: Path, entries: Array) -> Array:
    values, known = np.full(len(entries), np.nan, _VALUE), mapped_values(path)
    values[entries < len(known)] = known[entries[entries < len(known)]]
    return values


def hardest_entries(folder: RunFolder, curriculum: Curriculum, among: range, count: int) -> Array:
    """Those with the highest losses, the highest first. Each state counts once, by its latest showing."""
    entries = np.arange(among.start, among.stop)[::-1]
    losses = _read(folder.losses, entries)
    entries, losses = entries[~np.isnan(losses)], losses[~np.isnan(losses)]
    latest = np.unique(curriculum.schedule["record"][entries], return_index=True)[1]
    return entries[latest[np.argsort(-losses[latest], kind="stable")[:count]]]
