"""Lichess's puzzle CSV."""

import csv
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import chess

from cm6.chess.readers.games import Unusable, read_fen
from cm6.chess.readers.streams import read_lines
from cm6.errors import UserError

_COLUMNS = ("fen", "moves", "rating")
_WITHOUT_HEADER = [1, 2, 3]  # as in the older dumps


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
        raise UserError(f"{path}, line {rows.line_num}: {error}. Mend that row, or remove it.") from error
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
