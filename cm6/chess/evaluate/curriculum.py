"""Scores a model on its own curriculum: the validation set, and a sample of the theory that it was taught."""

from typing import Any

import numpy as np

from cm6.chess.decisions import Decisions
from cm6.chess.evaluate.grading import Policies, grade, questions
from cm6.chess.evaluate.intervals import summarize
from cm6.chess.evaluate.value import baseline_features, summarize_value
from cm6.chess.rows import BOOK, EXACT, KINDS, SOURCES
from cm6.types import Array

_THEORY_STATES = 10_000  # of each kind


def evaluate_validation(policy: Policies, curriculum: Decisions, left_out: Array) -> dict[str, Any]:
    """The set doesn't record its games, so the intervals take its states for independent."""
    rows, scores = curriculum.validation(), {}
    grades = grade(policy, questions(rows["x"], rows["y"][:, None]))
    for source in range(SOURCES):
        if len(own := np.flatnonzero((curriculum.val_source == source) & ~left_out)):
            score = scores[f"source{source}"] = summarize(grades[own], own)
            if "result" in rows:
                score |= summarize_value(grades[own], baseline_features(rows["x"][own]), rows["result"][own], own)
    return scores


def evaluate_theory(policy: Policies, curriculum: Decisions) -> dict[str, Any]:
    scores = {}
    for kind in (BOOK, EXACT):
        if len(ids := curriculum.theory_sample(kind, _THEORY_STATES)):
            asked = questions(curriculum.inputs(ids), [curriculum.ties_of(state) for state in ids])
            scores[KINDS[kind]] = summarize(grade(policy, asked), ids)
    return scores
