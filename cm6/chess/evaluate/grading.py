"""Puts positions to a model, in batches, and grades its answers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cm6.chess.play.policy import Policy
from cm6.chess.readers.decoder import decode_boards
from cm6.chess.readers.moves import legal_moves
from cm6.chess.rows import NO_PROMOTION, TARGETS
from cm6.types import Array

GRADE = np.dtype(
    [
        *((name, "?") for name in ("top1", "top3", "legal")),
        ("loss", "f4"),
        ("choice", "u1", TARGETS),
        ("wdl", "f4", 3),  # log-probabilities, or NaN from a model with no value head
    ]
)

Policies = Policy | Sequence[Policy]

_BATCH = 128


@dataclass(frozen=True)
class Questions:
    """Positions with their legal moves, which are padded to one length."""

    x: Array
    moves: Array
    legal: Array  # false for padding
    right: Array


def questions(x: Array, answers: Sequence[Array] | Array) -> Questions:
    """`answers` has each position's right targets, any of which will do."""
    by_position = legal_moves(decode_boards(x)).by_position(len(x))
    shape = len(x), max(map(len, by_position), default=0)
    moves, (legal, right) = np.full((*shape, TARGETS), (0, 0, NO_PROMOTION), np.uint8), np.zeros((2, *shape), bool)
    for row, (targets, answer) in enumerate(zip(by_position, answers, strict=True)):
        moves[row, : len(targets)], legal[row, : len(targets)] = targets, True
        right[row, : len(targets)] = (targets[:, None] == answer).all(axis=2).any(axis=1)
    return Questions(x, moves, legal, right)


def grade(policy: Policies, asked: Questions) -> Array:
    """Two models give a column each."""
    first, *others = (_grade(one, asked) for one in ([policy] if isinstance(policy, Policy) else policy))
    return np.stack([first, *others], 1) if others else first


def _grade(policy: Policy, asked: Questions) -> Array:
    """Moves rank by their joint probability. The loss is training's: unmasked, and a mean over the three targets."""
    grades = np.zeros(len(asked.x), GRADE)
    for start in range(0, len(grades), _BATCH):
        rows = slice(start, start + _BATCH)
        width = asked.legal[rows].sum(axis=1).max()
        moves, legal, right = (array[rows, :width] for array in (asked.moves, asked.legal, asked.right))
        reading = policy.read(asked.x[rows])
        log_probs = np.where(legal, reading.log_probs(moves), -np.inf)
        ranked = np.argsort(-log_probs, axis=1, kind="stable")[:, :3]
        hits = np.take_along_axis(right, ranked, axis=1)
        grades["top1"][rows], grades["top3"][rows] = hits[:, 0], hits.any(axis=1)
        grades["legal"][rows] = ((moves == reading.unmasked_choices()[:, None]).all(axis=2) & legal).any(axis=1)
        grades["loss"][rows] = -np.logaddexp.reduce(np.where(right, log_probs, -np.inf), axis=1) / TARGETS
        grades["choice"][rows] = moves[np.arange(len(moves)), ranked[:, 0]]
        grades["wdl"][rows] = np.nan if reading.log_wdl is None else reading.log_wdl
    return grades
