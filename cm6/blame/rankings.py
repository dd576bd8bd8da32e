"""The rankings that blame leaves in its folder. Each one's name has its question, its target and its verdict."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cm6.data.curriculum import Curriculum
from cm6.data.withheld import meanings
from cm6.files import atomic_write
from cm6.types import Array

_CHOSEN_SHARE = 0.8  # of a list, that must lie at one end of a ranking


def ranking_file(answers: Path, key: str, target: str, mark: str) -> Path:
    return answers / f"{key}-{target}-ranking-{mark}.csv"


def write_ranking(answers: Path, key: str, target: str, curriculum: Curriculum, values: Array, replacing: bool) -> Path:
    """Unless it is `replacing` one that an earlier command has written, that one stays, with its verdict."""
    for earlier in answers.glob(ranking_file(answers, key, target, "*").name):
        if not replacing:
            return earlier
        earlier.unlink()
    with atomic_write(path := ranking_file(answers, key, target, "not-yet-checked")) as file:
        file.writelines(map(str.encode, csv_lines(curriculum, values, values.argsort(kind="stable"))))
    return path


def csv_lines(curriculum: Curriculum, forecasts: Array, ids: Array) -> Iterator[str]:
    pairs = zip(ids.tolist(), meanings(curriculum, ids), strict=True)
    lines = (f"{state},{forecasts[state]},{meaning}\n" for state, meaning in pairs)
    return itertools.chain(["state,forecast,curriculum\n"], lines)


def has_ranked(run: Path, target: str, ids: Array) -> bool:
    """Are these samples mostly from one end of a ranking for the target with that fingerprint?"""
    answers = run / "blame/answers"
    for file in answers.glob(ranking_file(answers, "*", target, "*").name):
        ranked = np.loadtxt(file, np.int64, delimiter=",", skiprows=1, usecols=0, ndmin=1)
        reach = min(2 * len(ids), max(len(ids), len(ranked) // 4))
        if any(np.isin(ids, end).mean() >= _CHOSEN_SHARE for end in (ranked[:reach], ranked[-reach:])):
            return True
    return False
