"""Scores a value head on the results of games, beside what material and ratings alone foretell."""

from typing import Any

import numpy as np
import torch

from cm6.chess import context
from cm6.chess.rows import DRAW, NO_RESULT, WIN
from cm6.report.intervals import interval
from cm6.types import Array

FEATURES = 8

_BINS = 10
_RIDGE = 1.0  # keeps the baseline's weights finite on a handful of games


def baseline_features(x: Array) -> Array:
    """The mover's lead in each sort of piece and in rating, the number of pieces, and the players' mean rating."""
    counts = np.column_stack([(x[:, :64] == context.PIECE.first + piece).sum(axis=1) for piece in range(1, 13)])
    leads = (counts[:, :5] - counts[:, 6:11]) * np.where(x[:, context.TURN.slot] == context.TURN.first, 1, -1)[:, None]
    own, other = (
        x[:, field.slot].astype(int) - field.first for field in (context.MOVER_RATING, context.OPPONENT_RATING)
    )
    known = (own >= 0) & (other >= 0)
    return np.column_stack([leads, known * (own - other) / 8, counts.sum(axis=1) / 16, known * (own + other - 80) / 20])


def summarize_value(grades: Array, features: Array, results: Array, groups: Array) -> dict[str, Any]:
    """As `value`, if the model has the head and any result is known. A second model's grades give a `difference`."""
    known = results != NO_RESULT
    first, *others = (one[known] for one in grades["wdl"].reshape(len(grades), -1, 3).swapaxes(0, 1))
    if not known.any() or np.isnan(first).any():
        return {}
    results, groups = results[known].astype(np.int64), groups[known]

    def losses(log_chances: Array) -> Array:
        return -log_chances[np.arange(len(results)), results].astype(np.float64)

    def log_loss(values: Array) -> dict[str, Any]:
        return {"log_loss": float(values.mean()), "log_loss_interval": interval(values, groups)}

    baseline = _fitted(features[known], results)
    value: dict[str, Any] = {"positions": len(results)} | log_loss(losses(first)) | _calibration(first, results)
    value["baseline"] = log_loss(losses(baseline)) | _calibration(baseline, results)
    value["less_baseline"] = log_loss(losses(first) - losses(baseline))
    if others and not np.isnan(others[0]).any():
        value["difference"] = log_loss(losses(others[0]) - losses(first))
    return {"value": value}


def _fitted(features: Array, results: Array) -> Array:
    """A logistic regression's log-probabilities. It is fitted to the very positions that it is scored on."""
    x, y = torch.from_numpy(np.column_stack([features, np.ones(len(features))])), torch.from_numpy(results)
    weights = torch.zeros(x.shape[1], 3, dtype=x.dtype, requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        total = torch.nn.functional.cross_entropy(x @ weights, y) + _RIDGE * weights.square().sum() / len(y)
        total.backward()
        return total.detach()

    optimizer.step(loss)
    return (x @ weights.detach()).log_softmax(1).numpy()


def _calibration(log_chances: Array, results: Array) -> dict[str, Any]:
    """The expected score beside the real one, in tenths of the first. The error is their mean distance."""
    expected, scored = np.exp(log_chances) @ np.array([1, 0.5, 0]), (results == WIN) + (results == DRAW) / 2
    bins = np.minimum((expected * _BINS).astype(int), _BINS - 1)
    rows = [
        {"positions": int(own.sum()), "expected": float(expected[own].mean()), "scored": float(scored[own].mean())}
        for own in (bins == number for number in np.unique(bins))
    ]
    error = sum(row["positions"] * abs(row["expected"] - row["scored"]) for row in rows) / len(results)
    return {"calibration_error": error, "calibration": rows}
