"""Cuts a PGN file into games. One process does this for all the others, so it looks at no move."""

import re
from collections.abc import Iterable, Iterator

from cm6.chess.readers.pgn import MALFORMED_TAG, REMARK, RESULT, TAG, GameText, tokens
from cm6.errors import UserError

MAX_GAME = 4 << 20  # characters

_SPACE = r"[\s\ufeff\x1a]*+"  # `cat` leaves byte order marks and DOS's end-of-file marks between games.
_CLOSED = r"\{[^{}]*\}"
_PLAIN = r"[^{;%\[*-]*"
_TAG_NAME = r"[\w+#=:-]+"

_LEAD = re.compile(rf"{_SPACE}(?:(?:[;%].*+|{_CLOSED}){_SPACE})*")
# If the first tag comes again, the game had no movetext.
_HEADER = re.compile(
    rf"(?=\[ *(?P<first>\w*))(?:{TAG}|{MALFORMED_TAG})"
    rf"(?:{_SPACE}(?:(?:{REMARK}|{_CLOSED}){_SPACE})*(?!\[ *(?P=first)[ \"])(?:{TAG}|{MALFORMED_TAG}))*"
)
# It stops at a [, at what may be a result, and at a comment that is open or holds another {.
_MOVETEXT = re.compile(rf"{_PLAIN}(?:(?:{_CLOSED}|{REMARK}|%|-(?![01½])){_PLAIN})*")
_NEXT_TAGS = re.compile(rf'\[ *{_TAG_NAME}[ \t]*"|(?<=\n)\[[A-Za-z]')
_BEFORE_TAGLESS_GAME = re.compile(rf"(?:(?<=1)-0|(?<=0)-1|-1/2|-½|\*){_SPACE}(?:{_CLOSED}{_SPACE})?(?=1[. ])")
_END_OF_COMMENT = re.compile(rf'\}}|(?:(?:{RESULT})\s*|\n[ \t]*)\ufeff?(?=\[{_TAG_NAME} ")|(?:{RESULT})\s*(?=1\.)')
_BRACE = re.compile(r"[{}]")


def split_games(blocks: Iterable[str], file: str) -> Iterator[GameText]:
    """A game ends where the next one's tags begin, or after its result if the next one has no tags."""
    blocks, text, start, line, more = iter(blocks), "", 0, 1, True
    while True:
        if more and len(text) - start <= MAX_GAME:
            text, start = text[start:] + _read_ahead(blocks), 0
            more = len(text) > 2 * MAX_GAME
        limit = min(start + MAX_GAME + 1, len(text))
        first = _end_of(_LEAD, text, start, limit)
        if first == len(text) and not more:
            return
        moves = _end_of(_HEADER, text, first, limit)
        end = _end_of_game(text, moves, limit)
        line += text.count("\n", start, first)
        if end - start > MAX_GAME:
            raise UserError(f"{file}, line {line}: a game may have at most {MAX_GAME:,} characters. Remove it.")
        if moves > first or any(kind != "comment" for kind, _ in tokens(text[moves:end])):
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


def _end_of_game(text: str, at: int, limit: int) -> int:
    while (at := _end_of(_MOVETEXT, text, at, limit)) < limit and not _NEXT_TAGS.match(text, at, limit):
        if gap := _BEFORE_TAGLESS_GAME.match(text, at, limit):
            return gap.end()
        if text[at] != "{":
            at += 1
            continue
        # What looks like the next game is only quoted in the comment if a } follows it before any other {.
        if not (stop := _END_OF_COMMENT.search(text, at, limit)):
            return limit
        if not (brace := _BRACE.search(text, stop.start(), limit)) or brace[0] == "{":
            return stop.end()
        at = brace.end()
    return at
