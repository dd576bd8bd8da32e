"""Scores a model on Lichess puzzles."""

import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from cm6.chess.evaluate.grading import Policies, Questions, grade, questions
from cm6.chess.evaluate.intervals import interval, rating_bands
from cm6.chess.readers.decoder import decode_boards
from cm6.chess.readers.encoder import encode
from cm6.chess.readers.games import read_fen
from cm6.chess.readers.lines import Line, Lines, Target
from cm6.chess.readers.moves import mating_moves
from cm6.chess.readers.puzzles import Puzzle, read_puzzles
from cm6.parallel import Workers
from cm6.types import Array

_BATCH = 256


def evaluate_puzzles(policy: Policies, path: Path, rating: int, source: int, workers: Workers) -> dict[str, Any]:
    """A puzzle is solved if every move of the solver's matches, up to its end or to any mate."""
    puzzles = iter(tqdm(read_puzzles(path), "puzzles", unit=" puzzles", disable=None))
    batches = iter(lambda: list(itertools.islice(puzzles, _BATCH)), [])
    outcomes: list[tuple[bool, ...]] = []  # by puzzle and model
    ratings = []
    for batch, asked, mates in workers.run(partial(_ask, batch, rating, source) for batch in batches):
        by_model = grade(policy, asked).reshape(len(mates), -1).T
        outcomes += zip(*(_solved(batch, grades, mates) for grades in by_model), strict=True)
        ratings += [puzzle.rating for puzzle in batch]
    solved = np.array(outcomes)
    by_rating = {band: _summary(solved[rows]) for band, rows in rating_bands(np.array(ratings)).items()}
    return _summary(solved) | {"rating": rating, "by_rating": by_rating}


def _solved(puzzles: list[Puzzle], grades: Array, mates: list[set[Target]]) -> Iterator[bool]:
    turns = zip(grades["top1"].tolist(), grades["choice"].tolist(), mates, strict=True)
    for puzzle in puzzles:
        own = list(itertools.islice(turns, len(puzzle.moves) // 2))
        endings = (tuple(choice) in mating for right, choice, mating in own if not right or tuple(choice) in mating)
        yield next(endings, True)


def _ask(puzzles: list[Puzzle], rating: int, source: int) -> tuple[list[Puzzle], Questions, list[set[Target]]]:
    lines = [Line(read_fen(puzzle.fen), (rating, rating)) for puzzle in puzzles]
    for line, puzzle in zip(lines, puzzles, strict=True):
        for move in puzzle.moves:
            line.play(move)
    played = Lines.of(lines)
    rows = encode(played, source).take(np.flatnonzero(played.ply % 2))  # The first move is the opponent's.
    mates = mating_moves(decode_boards(rows.x)).by_position(len(rows.x))
    return puzzles, questions(rows.x, rows.y[:, None]), [set(map(tuple, targets.tolist())) for targets in mates]


def _summary(solved: Array) -> dict[str, Any]:
    def figure(values: Array) -> dict[str, Any]:
        return {"solved": float(values.mean()), "solved_interval": interval(values, np.arange(len(values)))}

    difference = {"difference": figure(solved[:, 1] - solved[:, 0].astype(float))} if solved.shape[1] > 1 else {}
    return {"puzzles": len(solved)} | figure(solved[:, 0]) | difference
