"""The ways in which people and programs spell a move or a result, and the standard spelling of each move.

Nothing here may change which move a word means. So piece letters stay English and in upper case: bxc3 is not Bxc3,
and the P of Pe4 is a knight in Dutch.
"""

import re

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
