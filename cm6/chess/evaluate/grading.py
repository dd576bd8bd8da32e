"""Puts positions to models, in batches, and grades their moves and a value head's chances."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from cm6.chess import context
from cm6.chess.context import DRAW, NO_RESULT, TARGETS, WIN
from cm6.chess.play.policy import Policy
from cm6.chess.readers.encoder import decode_boards
from cm6.chess.readers.moves import legal_moves
from cm6.report.intervals import means, paired
from cm6.types import Array

_GRADE = [
    ("top1", "?"),
    ("top3", "?"),
    ("loss", "f4"),
    ("choice", "u1", TARGETS),
    ("wdl", "f4", 3),  # log-probabilities, or NaN from a model with no value head
]

_BATCH = 128

_RATING_BAND = 400
_FIGURES = ("top1", "top3", "legal", "loss")

FEATURES = 8

_BINS = 10
_RIDGE = 1.0  # keeps the baseline's weights finite on a handful of games


@dataclass(frozen=True)
class Questions:
    """Positions with their legal moves, which are padded to one length with the first."""

    x: Array
    moves: Array
    legal: Array  # false for padding
    right: Array

    def take(self, which: Array) -> "Questions":
        return Questions(*(array[which] for array in vars(self).values()))


def questions(x: Array, answers: Sequence[Array] | Array) -> Questions:
    """`answers` has each position's right targets, any of which will do."""
    by_position = legal_moves(decode_boards(x)).by_position(len(x))
    shape = len(x), max(map(len, by_position), default=0)
    moves, (legal, right) = np.zeros((*shape, TARGETS), np.uint8), np.zeros((2, *shape), bool)
    for row, (targets, answer) in enumerate(zip(by_position, answers, strict=True)):
        moves[row], moves[row, : len(targets)], legal[row, : len(targets)] = targets[0], targets, True
        right[row, : len(targets)] = (targets[:, None] == answer).all(axis=2).any(axis=1)
    return Questions(x, moves, legal, right)


def grade(policies: Sequence[Policy], asked: Questions) -> Array:
    """With a column for each model."""
    unmasked = not any(policy.is_own for policy in policies)
    return np.stack([_grade(policy, asked, unmasked) for policy in policies], 1)


def _grade(policy: Policy, asked: Questions, unmasked: bool) -> Array:
    """If it is `unmasked` the loss is training's, a mean over three targets. Else it is the move's among the legal."""
    targets = TARGETS if unmasked else 1
    grades = np.zeros(len(asked.x), [*_GRADE, ("legal", "?")] if unmasked else _GRADE)
    for start in range(0, len(grades), _BATCH):
        rows = slice(start, start + _BATCH)
        width = asked.legal[rows].sum(axis=1).max()
        moves, legal, right = (array[rows, :width] for array in (asked.moves, asked.legal, asked.right))
        reading = policy.read(asked.x[rows], moves)
        log_probs = np.where(legal, reading.scores, -np.inf)
        if unmasked:
            grades["legal"][rows] = ((moves == reading.unmasked_choices()[:, None]).all(axis=2) & legal).any(axis=1)
        else:
            log_probs -= np.logaddexp.reduce(log_probs, axis=1, keepdims=True)
        ranked = np.argsort(-log_probs, axis=1, kind="stable")[:, :3]
        hits = np.take_along_axis(right, ranked, axis=1)
        grades["top1"][rows], grades["top3"][rows] = hits[:, 0], hits.any(axis=1)
        grades["loss"][rows] = -np.logaddexp.reduce(np.where(right, log_probs, -np.inf), axis=1) / targets
        grades["choice"][rows] = moves[np.arange(len(moves)), ranked[:, 0]]
        grades["wdl"][rows] = np.nan if reading.log_wdl is None else reading.log_wdl
    return grades


def summarize(grades: Array, groups: Array) -> dict[str, Any]:
    """The first model's figures, and the second's difference from them."""
    names = [name for name in _FIGURES if name in (grades.dtype.names or ())]
    return {"positions": len(grades)} | paired([{name: one[name] for name in names} for one in grades.T], groups)


def rating_bands(ratings: Array) -> dict[str, Array]:
    """For each band that has any, such as 1200-1599, which of the ratings are in it. A negative one is unknown."""
    floors = np.where(ratings < 0, -1, ratings - ratings % _RATING_BAND)
    return {
        "unknown" if floor < 0 else f"{floor}-{floor + _RATING_BAND - 1}": floors == floor
        for floor in np.unique(floors).tolist()
    }


def baseline_features(x: Array) -> Array:
    """The mover's lead in each sort of piece and in rating, the number of pieces, and the players' mean rating."""
    counts = np.column_stack([(x[:, :64] == context.PIECE.first + piece).sum(axis=1) for piece in range(1, 13)])
    leads = (counts[:, :5] - counts[:, 6:11]) * np.where(x[:, context.TURN.slot] == context.TURN.first, 1, -1)[:, None]
    own, other = context.MOVER_RATING.values(x), context.OPPONENT_RATING.values(x)
    known = (own >= 0) & (other >= 0)
    return np.column_stack([leads, known * (own - other) / 8, counts.sum(axis=1) / 16, known * (own + other - 80) / 20])


def summarize_value(grades: Array, features: Array, results: Array, groups: Array) -> dict[str, Any]:
    """As `value`, if the model has the head and any result is known. A second model's grades give a `difference`."""
    known = results != NO_RESULT
    first, *others = (one[known] for one in grades["wdl"].swapaxes(0, 1))
    if not known.any() or np.isnan(first).any():
        return {}
    results, groups = results[known].astype(np.int64), groups[known]

    def losses(log_chances: Array) -> Array:
        return -log_chances[np.arange(len(results)), results].astype(np.float64)

    def log_loss(values: Array) -> dict[str, Any]:
        return means({"log_loss": values}, groups)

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
