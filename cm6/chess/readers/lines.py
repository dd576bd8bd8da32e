"""Lines of play: one as python-chess plays it, and many as arrays. Each move becomes one row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from cm6.chess import context
from cm6.chess.context import NO_EVAL, NO_PROMOTION, TARGETS
from cm6.chess.readers.bitboards import WORDS, words_of
from cm6.errors import needing_extra
from cm6.types import Array

with needing_extra("chess"):
    import chess

Target = tuple[int, int, int]

NOT_KNOWN = -1  # a rating or a clock

_LAST_PLY = 2**31  # A FEN may hold any number.


def target_of(move: chess.Move) -> Target:
    return move.from_square, move.to_square, NO_PROMOTION + (move.promotion or chess.PAWN) - chess.PAWN


def move_of(target: Sequence[int]) -> chess.Move:
    origin, destination, promotion = target
    return chess.Move(origin, destination, None if promotion == NO_PROMOTION else chess.PAWN + promotion - NO_PROMOTION)


def counters_of(board: chess.Board) -> tuple[int, int]:
    """The plies since the game began, and since the last capture or pawn move."""
    return min(board.ply(), _LAST_PLY), min(board.halfmove_clock, context.FIFTY.size - 1)


class Line:
    """Moves played from some position."""

    def __init__(self, board: chess.Board, ratings: tuple[int, int] = (NOT_KNOWN, NOT_KNOWN)) -> None:
        self.board = board
        self.ratings = ratings  # White's, Black's
        self.first_ply = counters_of(board)[0]
        self.plies: list[tuple[int, ...]] = []
        self.clocks: list[float] = []
        self.evals: list[int] = []
        self._occurrences: dict[tuple[int, ...], int] = {}

    def play(self, move: chess.Move, clock: float = NOT_KNOWN, centipawns: int = NO_EVAL) -> None:
        position = words_of(self.board)
        repetition = self._occurrences.get(position, 0)
        self._occurrences[position] = repetition + 1
        self.plies.append((*position, counters_of(self.board)[1], repetition, *target_of(move)))
        self.clocks.append(clock)
        self.evals.append(centipawns)
        self.board.push(move)


@dataclass(frozen=True)
class Lines:
    """The last axis runs over the lines in the first three arrays, and over all their plies in the others."""

    lengths: Array
    ratings: Array
    first_ply: Array
    boards: Array  # before each move
    fifty: Array
    repetition: Array
    targets: Array
    clocks: Array  # the mover's seconds before each move
    evals: Array  # White's centipawns before each move

    @staticmethod
    def of(lines: Sequence[Line]) -> "Lines":
        plies = np.array([ply for line in lines for ply in line.plies], np.uint64).reshape(-1, WORDS + 2 + TARGETS).T
        numbers = plies[WORDS:].astype(np.int64)
        return Lines(
            np.array([len(line.plies) for line in lines], np.int64),
            np.array([line.ratings for line in lines], np.int64).reshape(-1, 2).T,
            np.array([line.first_ply for line in lines], np.int64),
            np.ascontiguousarray(plies[:WORDS]),
            *(numbers[0], numbers[1], numbers[2:]),
            np.array([clock for line in lines for clock in line.clocks]),
            np.array([centipawns for line in lines for centipawns in line.evals], np.int16),
        )

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def starts(self) -> Array:
        return np.cumsum(self.lengths) - self.lengths

    @cached_property
    def line(self) -> Array:
        """For each ply, its line."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @cached_property
    def ply(self) -> Array:
        """For each ply, its index in its line."""
        return ranges(np.zeros(len(self), np.int64), self.lengths)

    def __add__(self, other: "Lines") -> "Lines":
        return Lines(*(np.concatenate(pair, axis=-1) for pair in zip(self._arrays(), other._arrays(), strict=True)))

    def take(self, lines: Array) -> "Lines":
        plies = ranges(self.starts[lines], self.lengths[lines])
        return Lines(*(array.take(lines if i < 3 else plies, axis=-1) for i, array in enumerate(self._arrays())))

    def parts(self, plies: int) -> Iterator[tuple[slice, slice, "Lines"]]:
        """Runs of lines with about that many plies each, so that work on them stays in the CPU's cache."""
        edges = [*np.flatnonzero(np.diff(self.starts // plies, prepend=-1)).tolist(), len(self)]
        for first, stop in pairwise(edges):
            lines, rows = slice(first, stop), slice(self.starts[first], self.starts[stop - 1] + self.lengths[stop - 1])
            yield lines, rows, Lines(*(one[..., lines if i < 3 else rows] for i, one in enumerate(self._arrays())))

    def _arrays(self) -> tuple[Array, ...]:
        by_line = self.lengths, self.ratings, self.first_ply
        return *by_line, self.boards, self.fifty, self.repetition, self.targets, self.clocks, self.evals


def with_next(lines: Sequence[Line], clock: float = NOT_KNOWN) -> tuple[Lines, Array]:
    """The lines, to each of which this adds a null move that stands in for the next one, and the plies of those."""
    for line in lines:
        line.play(chess.Move.null(), clock)
    played = Lines.of(lines)
    return played, played.starts + played.lengths - 1


def ranges(starts: Array, lengths: Array) -> Array:
    """One range after another.

    >>> ranges(np.array([10, 5]), np.array([2, 3])).tolist()
    [10, 11, 5, 6, 7]
    """
    return np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
