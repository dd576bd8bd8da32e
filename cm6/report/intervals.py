"""Means with 95% confidence intervals that allow for the likeness of rows from one group, such as a game."""

import math

import numpy as np

from cm6.types import Array

_Z = 1.959964
_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306)  # Student's, for 2 to 9 groups


def interval(values: Array, groups: Array, fewest: int = 10) -> list[float] | None:
    """The groups are independent, and the values within one need not be. Too few say too little of the spread.

    For booleans this is Wilson's interval, on as many independent trials as would vary as much.

    >>> [round(end, 4) for end in interval(np.zeros(20, bool), np.arange(20))]
    [0.0, 0.1611]
    """
    mean = float(values.mean(dtype=np.float64))
    residuals = np.bincount(np.unique(groups, return_inverse=True)[1], values - np.float64(mean))
    if (count := len(residuals)) < fewest:
        return None
    variance = float(residuals @ residuals) / len(values) ** 2 * count / (count - 1)
    # Student's t over z. The formula is within 1% from ten groups up.
    variance *= (_T[count - 2] / _Z if count < 10 else 1 + (_Z**2 + 1) / (4 * (count - 2))) ** 2
    if values.dtype != bool:
        return [mean - _Z * math.sqrt(variance), mean + _Z * math.sqrt(variance)]
    trials = min(len(values), mean * (1 - mean) / variance) if variance > 1e-20 else count
    centre = mean + _Z**2 / (2 * trials)
    reach = _Z * math.sqrt(mean * (1 - mean) / trials + _Z**2 / (4 * trials**2))
    return [min(1.0, max(0.0, end / (1 + _Z**2 / trials))) for end in (centre - reach, centre + reach)]
