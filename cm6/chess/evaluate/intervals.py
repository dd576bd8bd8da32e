"""Grades as means with their intervals, in all and by rating."""

from typing import Any

import numpy as np

from cm6.report.intervals import interval
from cm6.types import Array

__all__ = ["interval", "rating_bands", "summarize"]

_RATING_BAND = 400
_FIGURES = ("top1", "top3", "legal", "loss")


def summarize(grades: Array, groups: Array) -> dict[str, Any]:
    """Grades with a column for each of two models give the first's figures, and the second's difference from them."""
    first = grades[:, 0] if grades.ndim == 2 else grades
    summary: dict[str, Any] = {"positions": len(grades)} | _means({name: first[name] for name in _FIGURES}, groups)
    if grades.ndim == 2:
        changes = {name: grades[name][:, 1] - first[name].astype(np.float64) for name in _FIGURES}
        summary["difference"] = _means(changes, groups)
    return summary


def _means(figures: dict[str, Array], groups: Array) -> dict[str, Any]:
    means: dict[str, Any] = {}
    for name, values in figures.items():
        means |= {name: float(values.mean(dtype=np.float64)), f"{name}_interval": interval(values, groups)}
    return means


def rating_bands(ratings: Array) -> dict[str, Array]:
    """For each band that has any, such as 1200-1599, which of the ratings are in it. A negative one is unknown."""
    floors = np.where(ratings < 0, -1, ratings - ratings % _RATING_BAND)
    return {
        "unknown" if floor < 0 else f"{floor}-{floor + _RATING_BAND - 1}": floors == floor
        for floor in np.unique(floors).tolist()
    }
