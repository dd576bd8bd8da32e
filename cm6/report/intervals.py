"""Means with 95% confidence intervals that allow for the likeness of rows from one group, such as a game."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cm6.tables import SHARES, Cell, Table
from cm6.types import Array, Rows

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


def means(figures: Rows, groups: Array, weights: Array | None = None, fewest: int = 10) -> dict[str, Any]:
    """Of each figure, with its interval."""
    found: dict[str, Any] = {}
    for name, values in figures.items():
        mean = float(np.average(values.astype(np.float64), weights=weights))
        if weights is not None:  # Their plain mean is then the weighted one, and varies as that does.
            values = mean + (values - mean) * weights / weights.mean()
        found |= {name: mean, f"{name}_interval": interval(values, groups, fewest)}
    return found


def paired(by_model: Sequence[Rows], groups: Array, weights: Array | None = None) -> dict[str, Any]:
    """The first model's means, and if there is a second, its `difference` from them on the same rows."""
    first, *others = by_model
    changes = {name: other[name] - first[name].astype(np.float64) for other in others for name in first}
    return means(first, groups, weights) | ({"difference": means(changes, groups, weights)} if others else {})


def score_table(title: str, scores: Mapping[str, dict[str, Any]], count: str, figures: Mapping[str, str]) -> Table:
    """A line for each of what `paired` gave. `figures` has each one's heading."""
    rows: list[tuple[Cell, ...]] = []
    figures = {key: heading for key, heading in figures.items() if any(key in score for score in scores.values())}
    for name, score in scores.items():
        rows.append((name, score[count], *(figure_text(score, key) for key in figures)))
        if "difference" in score:
            rows.append(("  difference", "", *(figure_text(score["difference"], key, "+") for key in figures)))
    return Table((title, count, *figures.values()), rows)


def figure_text(score: dict[str, Any], key: str, sign: str = "") -> str:
    if key not in score:
        return ""
    scale, digits, unit = (100, 1, "%") if key in SHARES else (1, 4, "")
    ends = (" to " if sign else "-").join(f"{scale * end:{sign}.{digits}f}" for end in score[f"{key}_interval"] or ())
    return f"{scale * score[key]:{sign}5.{digits}f}{unit}" + (f" ({ends})" if ends else "")
