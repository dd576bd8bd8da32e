"""Finds the games that are written as servers write them, in compiled code, to spare the splitter's patterns."""

import numpy as np

from cm6.chess.readers.compiled import compiled
from cm6.types import Array

_NEWLINE, _SPACE, _QUOTE, _DASH, _ONE, _BRACKET, _END_BRACKET, _BRACE, _END_BRACE = b'\n "-1[]{}'
_SIGNS = list(map(chr, range(128)))  # The text is in ASCII.
_IN_NAME = np.array([sign.isalnum() for sign in _SIGNS])
_IN_MOVES = np.array([sign.isalnum() or sign in " \n.+#=!?$()" for sign in _SIGNS])
_RESULTS = np.array([[*result.ljust(9, b"\0")] for result in (b" 1-0\n", b" 0-1\n", b" 1/2-1/2\n", b" *\n")])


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
            lines += text[index] == _NEWLINE
        found[count, 0], found[count, 1], found[count, 2] = moves, end, lines
        at, count = end, count + 1
    return found[:count]


@compiled
def _end_of_tags(text: Array, first: int, limit: int) -> int:
    """`first` if there is none. If the first tag comes again, they end before it."""
    at = end = first
    while at < limit and text[at] == _BRACKET:
        start, at, again = at, at + 1, at > first
        while at < limit and _IN_NAME[text[at]]:
            again &= text[at] == text[first + at - start]
            at += 1
        if (
            at == start + 1
            or text[at] != _SPACE
            or text[at + 1] != _QUOTE
            or (again and text[first + at - start] == _SPACE)
        ):
            break
        at += 2
        while at < limit and text[at] != _QUOTE and text[at] != _NEWLINE:
            at += 1
        if text[at] != _QUOTE or text[at + 1] != _END_BRACKET or text[at + 2] != _NEWLINE:
            break
        at, end = at + 3, at + 2
    return end


@compiled
def _end_of_moves(text: Array, first: int, limit: int) -> int:
    """With the empty lines after them. `first` if they aren't plain."""
    at = first
    while at < limit and text[at] == _NEWLINE:
        at += 1
    if text[at] != _ONE:
        return first
    while at < limit:
        sign = text[at]
        if sign == _BRACE:
            at += 1
            while at < limit and text[at] != _END_BRACE and text[at] != _BRACE:
                at += 1
            if text[at] != _END_BRACE:
                return first
        elif not _IN_MOVES[sign] and not (sign == _DASH and text[at + 1] == ord("O")):
            break
        at += 1
    at -= text[at - 1] != _SPACE and text[at - 1] != _NEWLINE  # to the result's first sign
    for result in _RESULTS if text[at - 1] == _SPACE or text[at - 1] == _NEWLINE else _RESULTS[:0]:
        size = 1
        while size < len(result) and result[size] and text[at + size - 1] == result[size]:
            size += 1
        if result[size - 1] == _NEWLINE:
            at += size - 1
            while at < limit and text[at] == _NEWLINE:
                at += 1
            return at
    return first
