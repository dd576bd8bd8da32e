"""The ways in which people and programs spell a move, a result or an evaluation, and what each means.

Nothing here may change which move a word means. So piece letters stay English and in upper case: bxc3 is not Bxc3,
and the P of Pe4 is a knight in Dutch. Results and evaluations are from White's side.
"""

import re
from functools import lru_cache

from cm6.chess.context import DRAW, LOSS, MATE, NO_RESULT, WIN

DASHES = "\u2010\u2011\u2012\u2013\u2014\u2015\u2212-"  # to end a character class with
INVISIBLE = "\ufeff\x1a\u200b\u200e\u200f\u2060"  # byte order marks, DOS's end of file, and what web pages leave

_SCORE = r"(?:1/2|½|0[.,]5|[01]F?)"
_FORFEIT = rf"[+{DASHES}][/:][+{DASHES}]"
_ZEROS = rf"0[{DASHES}]0"
# Not 0-0, which may be castling, nor +/-, which may be an evaluation.
RESULT = rf"\*|(?!{_ZEROS}){_SCORE}[ ]?[:{DASHES}][ ]?{_SCORE}|(?:1/2|½)(?![^\s(){{;])"
DOUBTFUL_RESULT = rf"{_ZEROS}|{_FORFEIT}"
DOUBLE_FORFEIT = re.compile(_ZEROS)

_SIGNS = "+=#†‡≠±∓⩲⩱∞□⨀⊙○⟳→↑⇆∆⊕⌓"
# What may follow a move, joined to it or apart: en passant, check, mate, an evaluation.
_MARK = r"e\.?[ ]?p\.?|ch|mate"
ANNOTATION = rf"{_MARK}|T?N|{_FORFEIT}|[/{DASHES}]*+[{_SIGNS}][/{_SIGNS}{DASHES}]*+"

_PLAIN = str.maketrans(
    dict(zip("♔♕♖♗♘♚♛♜♝♞", "KQRBN" * 2, strict=True))
    | dict.fromkeys("♙♟\ufe0e\ufe0f", "")
    | dict.fromkeys(DASHES, "-")
    | dict.fromkeys("X:\u00d7", "x")
)
_MOVE = re.compile(
    rf"""
    (?: (?P<castling> [Oo0] (?:-[Oo0]){{1,2}} | [Oo]{{2,3}} )
      | (?P<squares> [KQRBN]?[a-h]?[1-8]?[-x]?[a-h][1-8] ) x? (?: [=/]? \(? (?P<promotion>[QRBNqrbn]) \)? )?
    ) (?: {_MARK} | [./{_SIGNS}-] )*+
    """,
    re.VERBOSE,
)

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


def standard(word: str) -> str:
    """A move as python-chess reads it. A word that is no move doesn't become one.

    >>> [standard(word) for word in ("o-o-o", "b:c6e.p.", "♘f3++", "e8(Q)#", "Sf3")]
    ['O-O-O', 'bxc6', 'Nf3', 'e8Q', 'Sf3']
    """
    word = word.translate(_PLAIN)
    if not (move := _MOVE.fullmatch(word)):
        return word
    if move["castling"]:
        return "-".join("O" for sign in move["castling"] if sign != "-")
    return move["squares"] + (move["promotion"] or "")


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
