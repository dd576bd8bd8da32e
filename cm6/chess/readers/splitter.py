"""Cuts a PGN file into games. One process does this for all the others, so it looks at no move.

Compiled code finds the games that are written as servers write them, and patterns find the rest.
"""

import re
import string
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from cm6.chess.readers import signs
from cm6.chess.readers.compiled import compiled, inlined
from cm6.chess.readers.pgn import MALFORMED_TAG, REMARK, TAG, GameText, first_word, tokens
from cm6.chess.readers.signs import any_of, past
from cm6.chess.readers.spelling import DASHES, DOUBTFUL_RESULT, INVISIBLE, RESULT
from cm6.errors import UserError
from cm6.types import Array

MAX_GAME = 4 << 20  # characters

_SPACE = rf"[\s{INVISIBLE}]*+"
_CLOSED = r"\{[^{}]*\}"
_PLAIN = rf"[^{{;%\[*:/½{DASHES}]*"
_TAG_NAME = r"[\w+#=:-]+"
_LIKE_A_MOVE = (  # in any language
    rf"[^\s\d]?[^\s\da-z]?[a-h]?[1-8]?(?:[xX]|[^\s\w])?[a-h][1-8](?!\d\d)|[Oo0][{DASHES}][Oo0]|[Oo]{{2,3}}\b"
    r"|(?:--|Z0|0000|@@@@)(?=[\s)]|\Z)"
)
_FIRST_MOVE = rf"1[.\s]\s*+(?:{_CLOSED}\s*+)?(?:{_LIKE_A_MOVE})"
_GLANCE = 200  # characters, in which a heading must show itself

_LEAD = re.compile(rf"{_SPACE}(?:(?:[;%].*+|{_CLOSED}){_SPACE})*")
# If the first tag comes again, the game had no movetext.
_HEADER = re.compile(
    rf"(?=\[ *(?P<first>\w*))(?:{TAG}|{MALFORMED_TAG})"
    rf"(?:{_SPACE}(?:(?:{REMARK}|{_CLOSED}){_SPACE})*(?!\[ *(?P=first)[ \"])(?:{TAG}|{MALFORMED_TAG}))*"
)
# It stops at a [, at what may be a result, and at a comment that is open or holds another {.
_MOVETEXT = re.compile(rf"{_PLAIN}(?:(?:{_CLOSED}|{REMARK}|%|-(?=[A-Za-z])){_PLAIN})*")
_NEXT_TAGS = re.compile(rf'\[ *{_TAG_NAME}[ \t]*"|(?<=\n)\[[A-Za-z]')
_TAGLESS_GAME = re.compile(_FIRST_MOVE)
_END_OF_HEADING = re.compile(rf"(?={_NEXT_TAGS.pattern})|(?<=\n)[ \t]*+(?={_FIRST_MOVE})")
_RESULT = re.compile(rf"{RESULT}|(?P<doubtful>{DOUBTFUL_RESULT})")
_BLANK_LINE = re.compile(r"[^\S\n]*+\n[^\S\n]*+\n")
_RULER = re.compile(rf"([=*_~#{DASHES}])\1\1|\* \*")
_MOVE = re.compile(_LIKE_A_MOVE)
_END_OF_COMMENT = re.compile(rf'\}}|(?:(?:{RESULT})\s*|\n[ \t]*)\ufeff?(?=\[{_TAG_NAME} ")|(?:{RESULT})\s*(?=1\.)')
_BRACE = re.compile(r"[{}]")

_IN_NAME, _IN_VALUE = any_of(string.ascii_letters + string.digits), ~any_of('"\n')
_IN_MOVES = _IN_NAME | any_of(" \n.+#=!?$()")
_RESULTS = np.array([[*result.ljust(9, b"\0")] for result in (b"1-0\n", b"0-1\n", b"1/2-1/2\n", b"*\n")])


def split_games(
    blocks: Iterable[str],
    file: str,
    pass_over: Callable[[GameText], object] = lambda heading: None,
    shortcut: bool = True,
) -> Iterator[GameText]:
    """A game ends where the next one's tags begin, or after its result if a heading or a game without tags follows.

    `pass_over` is given each heading: any text between games that doesn't begin with a move.
    `shortcut` changes only the speed.
    """
    blocks, text, start, line, more = iter(blocks), "", 0, 1, True
    while True:
        if more and len(text) - start <= MAX_GAME:
            text, start = text[start:] + _read_ahead(blocks), 0
            more, ascii_text = len(text) > 2 * MAX_GAME, np.frombuffer(text.encode("ascii", "replace"), np.uint8)
        before = start
        for moves, end, lines in plain_games(ascii_text, start, MAX_GAME).tolist() if shortcut else ():
            if not (movetext := text[moves:end]).isascii():  # The shortcut took such a character for a ?.
                break
            yield GameText(file, line, text[start:moves], movetext)
            start, line = end, line + lines
        if start > before:
            continue
        limit = min(start + MAX_GAME + 1, len(text))
        first = _end_of(_LEAD, text, start, limit)
        if first == len(text) and not more:
            return
        moves = _end_of(_HEADER, text, first, limit)
        if heading := moves == first and _is_heading(text, first, limit):
            end = next_game.end() if (next_game := _END_OF_HEADING.search(text, first + 1, limit)) else limit
        else:
            end = _end_of_game(text, moves, limit)
        line += text.count("\n", start, first)
        if end - start > MAX_GAME:
            raise UserError(f"{file}, line {line}: a game may have at most {MAX_GAME:,} characters. Remove it.")
        if heading:
            pass_over(GameText(file, line, "", text[first:end]))
        elif moves > first or any(kind != "comment" for kind, _ in tokens(text[moves:end])):
            yield GameText(file, line, text[first:moves], text[moves:end])
        start, line = end, line + text.count("\n", first, end)


def _read_ahead(blocks: Iterator[str]) -> str:
    taken, size = [], 0
    while size <= 2 * MAX_GAME and (block := next(blocks, None)) is not None:
        taken.append(block)
        size += len(block)
    return "".join(taken)


def _end_of(pattern: re.Pattern[str], text: str, start: int, limit: int) -> int:
    match = pattern.match(text, start, limit)
    return match.end() if match else start


def _is_heading(text: str, at: int, limit: int) -> bool:
    stop = min(at + _GLANCE, limit)
    if _RULER.match(text, at, stop):
        return True
    if text.startswith("{", at) or not (word := first_word(text, at, stop)):
        return False
    return word.end() < at + _GLANCE and not _MOVE.match(text, word.start(), limit)


def _end_of_game(text: str, at: int, limit: int) -> int:
    after_result, counted, depth = at, at, 0
    while (at := _end_of(_MOVETEXT, text, at, limit)) < limit and not _NEXT_TAGS.match(text, at, limit):
        if text[at] != "{":
            result = _RESULT.search(text, max(at - 4, after_result), min(at + 9, limit))
            if not result or not result.start() <= at < result.end():
                at += 1
                continue
            at = after_result = result.end()
            if result["doubtful"] and not _BLANK_LINE.match(text, at, limit):
                continue
            at = _end_of(_LEAD, text, at, limit)
            if at == limit or _NEXT_TAGS.match(text, at, limit) or _TAGLESS_GAME.match(text, at, limit):
                return at
            if _is_heading(text, at, limit):
                # A variation may end in a result too.
                depth += sum((kind == "open") - (kind == "close") for kind, _ in tokens(text[counted:at]))
                if depth <= 0:
                    return at
                counted = at
            continue
        # What looks like the next game is only quoted in the comment if a } follows it before any other {.
        if not (stop := _END_OF_COMMENT.search(text, at, limit)):
            return limit
        if not (brace := _BRACE.search(text, stop.start(), limit)) or brace[0] == "{":
            return stop.end()
        at = brace.end()
    return at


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
            lines += text[index] == signs.NEWLINE
        found[count, 0], found[count, 1], found[count, 2] = moves, end, lines
        at, count = end, count + 1
    return found[:count]


@inlined
def _end_of_tags(text: Array, first: int, limit: int) -> int:
    """`first` if there is none. If the first tag comes again, they end before it."""
    at, end, first_name = first, first, past(_IN_NAME, text, first + 1, limit) - first
    while at < limit and text[at] == signs.BRACKET:
        name = past(_IN_NAME, text, at + 1, limit)
        again = at > first and name - at == first_name
        for offset in range(first_name if again else 0):
            again &= text[at + offset] == text[first + offset]
        if again or name == at + 1 or text[name] != signs.SPACE or text[name + 1] != signs.QUOTE:
            break
        at = past(_IN_VALUE, text, name + 2, limit)
        if text[at] != signs.QUOTE or text[at + 1] != signs.END_BRACKET or text[at + 2] != signs.NEWLINE:
            break
        at, end = at + 3, at + 2
    return end


@inlined
def _end_of_moves(text: Array, first: int, limit: int) -> int:
    """With the empty lines after them. `first` if they aren't plain."""
    at = past(signs.NEWLINES, text, first, limit)
    if text[at] != ord("1"):
        return first
    while at < limit:
        at = past(_IN_MOVES, text, at, limit)
        if text[at] == signs.BRACE:
            at = past(signs.NO_BRACES, text, at + 1, limit)
            if text[at] != signs.END_BRACE:
                return first
        elif text[at] != signs.DASH or text[at + 1] != ord("O"):
            break
        at += 1

    start = at if text[at] == ord("*") else at - 1  # of the result
    for result in _RESULTS:
        size = 0
        while result[size] and text[start + size] == result[size]:
            size += 1
        if not result[size] and (text[start - 1] == signs.SPACE or text[start - 1] == signs.NEWLINE):
            return past(signs.NEWLINES, text, start + size, limit)
    return first
