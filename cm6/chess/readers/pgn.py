"""One game's PGN as text: its tags and its tokens. This knows no rules of chess.

python-chess's own reader skips what it doesn't recognise, which turns the German Sf3 into the pawn move f3.
Here every word of the movetext reaches the caller, who must either understand it or give up the game.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache

from cm6.chess.readers.clocks import Timing, read_timing
from cm6.chess.readers.spelling import ANNOTATION, DASHES, INVISIBLE, RESULT

REMARK = r";.*+|%(?<=\n%).*+"  # a comment to the end of its line, or an escaped line
COMMENT = rf"\{{[^}}]*\}}?|{REMARK}"

# A value may hold quotes and brackets, so it ends only at a "] that the end of the line, a tag or a move follows.
TAG = r'\[ *([\w+#=:-]+)[ \t]*"([^"\n]*(?:"[^"\n]*)*?)" *\](?=[ \t]*(?:[\[;{\n*]|\d+\.|\w+[1-8]\b|\Z))'
MALFORMED_TAG = r"\[ *(\w*)(.*)"

_HEADER_PART = re.compile(rf"{TAG}|{MALFORMED_TAG}|{COMMENT}")
_BETWEEN_VALUES = re.compile(r"(?:\]\n)?\[(\w+) ")
_TOKEN = re.compile(
    rf"""
      (?P<comment> {COMMENT} )
    | (?P<result> {RESULT} )
    | \d+[.…]+ | [.…]+ | \$\d+ | [!?‼⁇⁈⁉]+ | e\.p\. | [,{INVISIBLE}]                # move numbers and annotations
    | (?: [1-9]\d* | {ANNOTATION} ) (?![^\s(){{;,$!?‼⁇⁈⁉{INVISIBLE}])              # the same, standing alone
    | (?P<open> \( )
    | (?P<close> \) )
    | (?P<move> (?:[a-h][27]?[xX:\u00d7{DASHES}]?)?[a-h][18]=?\([QRBN]\)
              | [^\s{{}}();,$!?‼⁇⁈⁉*{INVISIBLE}]+ | \S )
    """,
    re.VERBOSE,
)
_MOVE_BEFORE_BRACE = re.compile(r"(?:[a-h][1-8]=?[NBRQ]?|[O0]-[O0])[+#!?\s$\d()]{0,40}\{")


@dataclass(frozen=True)
class GameText:
    file: str
    line: int  # where it starts
    header: str
    movetext: str

    @property
    def place(self) -> str:
        return f"{self.file.rpartition('/')[2]}, line {self.line}"

    def line_of(self, part: str) -> int:
        """Where this part of the movetext begins."""
        return self.line + self.header.count("\n") + self.movetext.count("\n", 0, self.movetext.find(part))

    @cached_property
    def tags(self) -> dict[str, str]:
        """By lower-case name. A malformed tag still counts, or a game of Atomic might pass for chess."""
        parts = self.header.split('"')
        if (names := _plain_names(tuple(parts[::2]))) and self.header.count("\n") == len(names) - 1:
            return dict(zip(names, parts[1::2], strict=False))
        return {
            (name or loose_name).lower(): value or loose_value.strip(' \t\xa0"“”]')
            for name, value, loose_name, loose_value in _HEADER_PART.findall(self.header)
        }

    @cached_property
    def timing(self) -> Timing:
        return read_timing(self.tags.get("timecontrol", ""), self.movetext)


@lru_cache(maxsize=1024)
def _plain_names(between_values: tuple[str, ...]) -> list[str]:
    """Of a header with one plain tag on each line, and otherwise none. Most of a file's have the same."""
    *tags, last = between_values
    names = [name[1].lower() for tag in tags if (name := _BETWEEN_VALUES.fullmatch(tag))]
    plain = last == "]" and len(names) == len(tags) and [tag[0] for tag in tags] == ["[", *"]" * (len(tags) - 1)]
    return names if plain else []


def tokens(movetext: str) -> Iterator[tuple[str, str]]:
    """As (kind, text). The kinds are move, comment, open, close, result and unclosed."""
    for match in _TOKEN.finditer(movetext):
        if kind := match.lastgroup:
            yield "unclosed" if kind == "comment" and is_unclosed(match[0]) else kind, match[0]


def is_unclosed(comment: str) -> bool:
    """A comment may hold a {, but one that follows a move is the next comment: this one has swallowed moves."""
    if comment[0] != "{":
        return False
    return comment[-1] != "}" or (comment.rfind("{") > 0 and bool(_MOVE_BEFORE_BRACE.search(comment)))


def first_word(text: str, start: int, stop: int) -> re.Match[str] | None:
    """The first token in that stretch that would have to be a move."""
    return next((match for match in _TOKEN.finditer(text, start, stop) if match.lastgroup == "move"), None)
