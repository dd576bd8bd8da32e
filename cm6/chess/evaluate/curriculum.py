"""Scores a model on its own curriculum: the validation set, and a sample of the theory that it was taught."""

from typing import Any

import numpy as np

from cm6.chess.decisions import Decisions
from cm6.chess.evaluate.grading import Policies, grade, questions
from cm6.chess.evaluate.intervals import summarize
from cm6.chess.rows import BOOK, EXACT, KINDS, SOURCES

_THEORY_STATES = 10_000  # of each kind


def evaluate_validation(policy: Policies, curriculum: Decisions) -> dict[str, Any]:
    """The set doesn't record its games, so the intervals take its states for independent."""
    grades = grade(policy, questions(curriculum.val_x, curriculum.val_y[:, None]))
    parts = {f"source{source}": grades[curriculum.val_source == source] for source in range(SOURCES)}
    return {name: summarize(part, np.arange(len(part))) for name, part in parts.items() if len(part)}


def evaluate_theory(policy: Policies, curriculum: Decisions) -> dict[str, Any]:
    scores = {}
    for kind in (BOOK, EXACT):
        if len(ids := curriculum.theory_sample(kind, _THEORY_STATES)):
            asked = questions(curriculum.x[ids], [curriculum.ties_of(state) for state in ids])
            scores[KINDS[kind]] = summarize(grade(policy, asked), ids)
    return scores
