"""Finds the games that are written as servers write them, in compiled code, to spare the splitter's patterns."""

import string

import numpy as np

from cm6.chess.readers.compiled import compiled, inlined
from cm6.chess.readers.signs import (
    BRACE,
    BRACKET,
    DASH,
    END_BRACE,
    END_BRACKET,
    NEWLINE,
    NEWLINES,
    NO_BRACES,
    QUOTE,
    SPACE,
    any_of,
    past,
)
from cm6.types import Array

_IN_NAME, _IN_VALUE = any_of(string.ascii_letters + string.digits), ~any_of('"\n')
_IN_MOVES = _IN_NAME | any_of(" \n.+#=!?$()")
_RESULTS = np.array([[*result.ljust(9, b"\0")] for result in (b"1-0\n", b"0-1\n", b"1/2-1/2\n", b"*\n")])


@compiled
def plain_games(text: Array, at: int, longest: int) -> Array:
    """For each plain game from `at` on: where its tags end, where the next game's begin, and its number of lines.

    Such a game has a tag on each line, moves in ASCII with closed comments, and a result at the end of a line.
    """
    found, count = np.empty((16, 3), np.int64), 0
    while count < len(found):
        limit = min(at + longest, len(text) - _RESULTS.shape[1])
        moves = _end_of_tags(text, at, limit)
        end = _end_of_moves(text, moves, limit) if moves > at else at
        if end <= moves or _end_of_tags(text, end, limit) == end:
            break
        lines = 0
        for index in range(at, end):
            lines += text[index] == NEWLINE
        found[count, 0], found[count, 1], found[count, 2] = moves, end, lines
        at, count = end, count + 1
    return found[:count]


@inlined
def _end_of_tags(text: Array, first: int, limit: int) -> int:
    """`first` if there is none. If the first tag comes again, they end before it."""
    at, end, first_name = first, first, past(_IN_NAME, text, first + 1, limit) - first
    while at < limit and text[at] == BRACKET:
        name = past(_IN_NAME, text, at + 1, limit)
        again = at > first and name - at == first_name
        for offset in range(first_name if again else 0):
            again &= text[at + offset] == text[first + offset]
        if again or name == at + 1 or text[name] != SPACE or text[name + 1] != QUOTE:
            break
        at = past(_IN_VALUE, text, name + 2, limit)
        if text[at] != QUOTE or text[at + 1] != END_BRACKET or text[at + 2] != NEWLINE:
            break
        at, end = at + 3, at + 2
    return end


@inlined
def _end_of_moves(text: Array, first: int, limit: int) -> int:
    """With the empty lines after them. `first` if they aren't plain."""
    at = past(NEWLINES, text, first, limit)
    if text[at] != ord("1"):
        return first
    while at < limit:
        at = past(_IN_MOVES, text, at, limit)
        if text[at] == BRACE:
            at = past(NO_BRACES, text, at + 1, limit)
            if text[at] != END_BRACE:
                return first
        elif text[at] != DASH or text[at + 1] != ord("O"):
            break
        at += 1

    start = at if text[at] == ord("*") else at - 1  # of the result
    for result in _RESULTS:
        size = 0
        while result[size] and text[start + size] == result[size]:
            size += 1
        if not result[size] and (text[start - 1] == SPACE or text[start - 1] == NEWLINE):
            return past(NEWLINES, text, start + size, limit)
    return first
