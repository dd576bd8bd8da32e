"""Reads Lichess's puzzle CSV, and scores a model on it."""

import csv
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from cm6.chess.evaluate.grading import Questions, grade, questions, rating_bands
from cm6.chess.play.policy import Policy
from cm6.chess.readers.encoder import decode_boards, encode
from cm6.chess.readers.games import Unusable, read_fen
from cm6.chess.readers.lines import Line, Lines, Target
from cm6.chess.readers.moves import mating_moves
from cm6.chess.readers.streams import read_lines
from cm6.errors import UserError, needing_extra
from cm6.parallel import Workers
from cm6.report.intervals import paired
from cm6.types import Array

with needing_extra("chess"):
    import chess

_COLUMNS = ("fen", "moves", "rating")
_WITHOUT_HEADER = [1, 2, 3]  # as in the older dumps

_BATCH = 256


@dataclass(frozen=True)
class Puzzle:
    fen: str  # before the opponent's move
    moves: list[chess.Move]  # the opponent's, the solver's, and so on in turn
    rating: int


def read_puzzles(path: Path) -> Iterator[Puzzle]:
    # A spreadsheet may have saved it with semicolons or tabs. No cell of a puzzle holds any of the three.
    lines = read_lines(path)
    head = list(itertools.islice(lines, 20))
    rows = csv.reader(itertools.chain(head, lines), delimiter=max(",;\t", key="".join(head).count))
    columns, found = None, False
    try:
        for row in rows:
            names = [cell.strip().lower() for cell in row]
            if set(_COLUMNS) <= set(names):
                columns = [names.index(name) for name in _COLUMNS]
            elif any(names) and (columns or "".join(row[1:2]).count("/") == 7):
                columns = columns or _WITHOUT_HEADER
                if len(row) <= max(columns):
                    raise ValueError("the row ends early")
                yield _puzzle(*(row[column].strip() for column in columns))
                found = True
    except (csv.Error, ValueError, Unusable) as error:
        raise UserError(f"{path}, line {rows.line_num}: {error}. Fix that row, or remove it.") from error
    if not found:
        raise UserError(f"{path} has no puzzles. It needs rows under the columns FEN, Moves and Rating.")


def _puzzle(fen: str, moves: str, rating: str) -> Puzzle:
    board = read_fen(fen)
    for move in moves.split():
        if not board.push_uci(move):
            raise ValueError("a puzzle can't have a null move")
    if len(board.move_stack) < 2:
        raise ValueError("Moves needs the opponent's move and then the solver's")
    if not (whole := rating.removesuffix(".0")).isdecimal() or len(whole) > 4:
        raise ValueError(f"the rating {rating!r} is not a plain whole number, such as 1500")
    return Puzzle(fen, board.move_stack, int(whole))


def evaluate_puzzles(
    policies: Sequence[Policy], path: Path, rating: int, source: int, workers: Workers
) -> dict[str, Any]:
    """A puzzle is solved if every move of the solver's matches, up to its end or to any mate."""
    puzzles = iter(tqdm(read_puzzles(path), "puzzles", unit=" puzzles", disable=None))
    batches = iter(lambda: list(itertools.islice(puzzles, _BATCH)), [])
    outcomes: list[tuple[bool, ...]] = []  # by puzzle and model
    ratings = []
    for batch, asked, mates in workers.run(partial(_ask, batch, rating, source) for batch in batches):
        by_model = grade(policies, asked).T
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
    return {"puzzles": len(solved)} | paired([{"solved": one} for one in solved.T], np.arange(len(solved)))
