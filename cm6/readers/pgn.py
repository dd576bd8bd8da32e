"""PGN as text: cuts a file into games and a game into tokens. It knows no rules of chess.

python-chess's own reader skips what it doesn't recognise, which turns the German Sf3 into the pawn move f3.
Here every word of the movetext reaches the caller, who must either understand it or give up the game.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from cm6.errors import UserError

MAX_GAME = 4 << 20  # characters

_RESULT = r"1-0|0-1|1/2-1/2|½-½|\*"
_TAG = re.compile(r'\[\s*([\w+#=:-]+)\s*"(.*?)"\s*\](?=\s*(?:\[|;|\d+\.|$))')
_GLUED_TAG = re.compile(rf'(.*(?:{_RESULT}))\s*\ufeff?(\[\w+ ".*)')
_COMMENT = re.compile(r"\{[^}]*\}|;.*|(\{).*")
_ENDS_GAME = re.compile(rf"(?:{_RESULT})$")
_TOKEN = re.compile(
    rf"""
      (?P<comment> \{{[^}}]*\}} | ;[^\n]* )
    | (?P<unclosed> \{{.* )
    | (?P<result> {_RESULT} )
    | \d+\.+ | \d+(?=\s) | [.…]+ | \$\d+ | [!?]+ | \(?e\.p\.\)?   # move numbers and annotations
    | (?: [-+=/]*[+=][-+=/]* | [±∓⩲⩱∞N] ) (?![^\s(){{])          # evaluations and "novelty", standing alone
    | (?P<open> \( )
    | (?P<close> \) )
    | (?P<move> [^\s{{}}();$!?]+ | \S )
    """,
    re.VERBOSE | re.DOTALL,
)


@dataclass
class GameText:
    line: int  # where it starts in its file
    tags: dict[str, str] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)

    def tokens(self) -> Iterator[tuple[str, str]]:
        """The movetext as (kind, text). The kinds are move, comment, open, close, result and unclosed."""
        for match in _TOKEN.finditer("\n".join(self.lines)):
            if match.lastgroup:
                yield match.lastgroup, match[0]


def split_games(lines: Iterable[str], path: Path) -> Iterator[GameText]:
    """Yield each game's text. A game ends where the next one's tags begin, or its moves if it has no tags."""
    game, size = GameText(1), 0
    in_comment = has_moves = ended = False
    for number, line in _meaningful_lines(lines):
        tags = _TAG.findall(line) if line[0] == "[" else []
        if tags and in_comment and _TAG.match(game.lines[-1]):
            # One line of a comment may look like a tag. Two in a row are the next game, after an unclosed comment.
            tags = _TAG.findall(game.lines.pop()) + tags
            number, in_comment, has_moves = number - 1, False, True
        if in_comment:
            tags = []
        elif (tags and (has_moves or tags[0][0] == next(iter(game.tags), None))) or (ended and line[0].isdigit()):
            yield game
            game, size, has_moves, ended = GameText(number), 0, False, False
        if (size := size + len(line)) > MAX_GAME:
            raise UserError(f"{path}, line {game.line}: a game may have at most {MAX_GAME:,} characters. Remove it.")
        if tags:
            game.tags.update(tags)
            line = _TAG.sub("", line).strip()
        if line and (in_comment or has_moves or line[0] != "["):  # A malformed tag is only a lost tag.
            game.lines.append(line)
            bare = _COMMENT.sub(r"\1", "{" + line if in_comment else line).strip()
            in_comment = bare.endswith("{")
            if bare := bare.removesuffix("{").strip():
                has_moves, ended = True, bool(_ENDS_GAME.search(bare[-7:]))
    if game.tags or has_moves or in_comment:
        yield game


def _meaningful_lines(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Number the lines and drop blank and escaped ones. Undo what `cat` does: a BOM, or a tag right after a result."""
    for number, raw in enumerate(lines, 1):
        line = raw.lstrip("\ufeff").strip(" \t\n\x1a")
        if line.endswith('"]') and line[0] != "[" and (glued := _GLUED_TAG.fullmatch(line)):
            yield number, glued[1]
            yield number, glued[2]
        elif line and (line[0] != "%" or "}" in line):
            yield number, line
