"""Means with 95% confidence intervals that allow for the likeness of moves from one game."""

import math
from typing import Any

import numpy as np

from cm6.types import Array

_Z = 1.959964
_FEWEST_GROUPS = 10
_RATING_BAND = 400


def interval(values: Array, groups: Array) -> list[float] | None:
    """The groups are independent, and the values within one need not be. Too few say too little of the spread.

    For booleans this is Wilson's interval, on as many independent trials as would vary as much.

    >>> [round(end, 4) for end in interval(np.zeros(20, bool), np.arange(20))]
    [0.0, 0.1611]
    """
    mean = float(values.mean(dtype=np.float64))
    residuals = np.bincount(np.unique(groups, return_inverse=True)[1], values - np.float64(mean))
    if (count := len(residuals)) < _FEWEST_GROUPS:
        return None
    variance = float(residuals @ residuals) / len(values) ** 2 * count / (count - 1)
    variance *= (1 + (_Z**2 + 1) / (4 * (count - 2))) ** 2  # Student's t over z, to within 1% from ten groups up
    if values.dtype != bool:
        return [mean - _Z * math.sqrt(variance), mean + _Z * math.sqrt(variance)]
    trials = min(len(values), mean * (1 - mean) / variance) if variance > 1e-20 else count
    centre = mean + _Z**2 / (2 * trials)
    reach = _Z * math.sqrt(mean * (1 - mean) / trials + _Z**2 / (4 * trials**2))
    return [min(1.0, max(0.0, end / (1 + _Z**2 / trials))) for end in (centre - reach, centre + reach)]


def summarize(grades: Array, groups: Array) -> dict[str, Any]:
    summary: dict[str, Any] = {"positions": len(grades)}
    for name in ("top1", "top3", "legal", "loss"):
        values = grades[name]
        summary |= {name: float(values.mean(dtype=np.float64)), f"{name}_interval": interval(values, groups)}
    return summary


def rating_bands(ratings: Array) -> dict[str, Array]:
    """For each band that has any, such as 1200-1599, which of the ratings are in it. A negative one is unknown."""
    floors = np.where(ratings < 0, -1, ratings - ratings % _RATING_BAND)
    return {
        "unknown" if floor < 0 else f"{floor}-{floor + _RATING_BAND - 1}": floors == floor
        for floor in np.unique(floors).tolist()
    }
