"""Exposure counts in the cells that a curriculum's labels make."""

from collections.abc import Collection

import numpy as np

from cm6.data.curriculum import Curriculum, showing_counts
from cm6.types import Array

Breakdown = dict[str, dict[str, int]]

_CHUNK = 1 << 20


def tally(cells: Array, counts: Array, size: int) -> Array:
    """For each of `size` cells, its states that have been seen, and their exposures."""
    totals = np.zeros((2, size), np.int64)
    for start in range(0, len(cells), _CHUNK):
        part = slice(start, start + _CHUNK)
        totals += np.array([np.bincount(cells[part], by, size) for by in (counts[part] > 0, counts[part])], np.int64)
    return totals


def breakdown(names: Collection[str], totals: Array, targets: int) -> Breakdown:
    return {
        cell: {"unique_states": unique, "decision_exposures": shown, "prediction_targets": shown * targets}
        for cell, unique, shown in zip(names, *totals.tolist(), strict=True)
    }


def scheduled_breakdown(curriculum: Curriculum) -> Breakdown:
    """What a run over the whole schedule will have seen."""
    counts, names = showing_counts(curriculum), curriculum.cell_names
    return breakdown(names, tally(curriculum.cells(), counts, len(names)), curriculum.manifest.rows.targets)
