"""How a game ended, and what an engine made of a position on the way. Both are from White's side."""

import re
from functools import lru_cache

from cm6.chess.readers.spelling import DASHES
from cm6.chess.rows import DRAW, LOSS, MATE, NO_RESULT, WIN

_HALF = r"(?:1/2|½|0[.,]5)"
_TO = rf" ?[:{DASHES}] ?"
_RESULT = re.compile(rf"(?<![\w./])(?:(1{_TO}0)|({_HALF}(?:{_TO}{_HALF})?)|(0{_TO}1))\Z")

_EVAL_COMMAND = r"\[%\s*+(?i:eval)\b"
_ANY_EVAL = re.compile(_EVAL_COMMAND)
# A depth may follow. Not after a whole number: 24,18 may be centipawns and a depth, or have a decimal comma.
_EVAL = re.compile(
    rf"{_EVAL_COMMAND}\s*+(?:(?:#([+-]?\d{{1,3}})|([+-]?\d{{0,6}}\.\d+))(?:,\d+)?|([+-]?\d{{1,6}}))\s*\]"
)
_MOST_CENTIPAWNS = MATE - 1000


@lru_cache(maxsize=1024)
def result_at_end(text: str) -> int:
    """Of a Result tag, or of the last characters of a game. A forfeit says nothing of the play.

    >>> [result_at_end(text) for text in ("1-0", "Kg1 ½-½", "0 : 1", "*", "+/-", "1F-0F", "a1-0")]
    [0, 1, 2, 3, 3, 3, 3]
    """
    result = _RESULT.search(text.strip())
    return (WIN, DRAW, LOSS)[(result.lastindex or 0) - 1] if result else NO_RESULT


def centipawns(comment: str) -> int | None:
    """The comment's %eval. A mate in n moves is MATE - n, and #0, after a mate, says nothing of any move.

    >>> [centipawns(f"[%eval {text}]") for text in ("0.29", "-1.5,22", "3", "#-2", "24,18", "#0")]
    [29, -150, 300, -31998, None, None]
    """
    if not (found := next((one for one in _EVAL.finditer(comment) if not one[1] or int(one[1])), None)):
        return None
    if found[1]:
        return (MATE if (moves := int(found[1])) > 0 else -MATE) - moves
    return max(-_MOST_CENTIPAWNS, min(round(100 * float(found[2] or found[3])), _MOST_CENTIPAWNS))


def has_unreadable_eval(comment: str) -> bool:
    return bool(_ANY_EVAL.search(comment)) and not _EVAL.search(comment)
