"""Exposure counts in the 18 cells of source, phase and kind."""

from itertools import product

import numpy as np

from cm6.chess.rows import KINDS, PHASES, SOURCES, Array
from cm6.data.folder import Curriculum

CELLS = tuple("/".join(map(str, cell)) for cell in product(range(SOURCES), range(len(PHASES)), range(len(KINDS))))

Breakdown = dict[str, dict[str, int]]


def state_cells(curriculum: Curriculum) -> Array:
    """For each state, the index of its cell in CELLS."""
    return (curriculum.source * len(PHASES) + curriculum.phase) * len(KINDS) + curriculum.kind


def tally(cells: Array) -> Array:
    return np.bincount(cells, minlength=len(CELLS))


def breakdown(unique_states: Array, exposures: Array, targets: int) -> Breakdown:
    """Two tallies as a table by `source/phase/kind`."""
    return {
        cell: {"unique_states": unique, "decision_exposures": shown, "prediction_targets": shown * targets}
        for cell, unique, shown in zip(CELLS, unique_states.tolist(), exposures.tolist(), strict=True)
    }


def scheduled_breakdown(curriculum: Curriculum) -> Breakdown:
    """What a run over the whole schedule will have seen."""
    cells = state_cells(curriculum)
    ids = curriculum.schedule["record"]
    shown = np.zeros(len(cells), bool)
    shown[ids] = True
    return breakdown(tally(cells[shown]), tally(cells[ids]), curriculum.manifest.rows.targets)
