"""The main lines of many games as arrays, with each move as it is written: a piece, a target and hints of its origin.

It leaves a game with any fault, or with a word whose meaning depends on its neighbours, to cm6.chess.readers.games.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import chess
import numpy as np

from cm6.chess.readers.bitboards import KINGS, PAWNS
from cm6.chess.readers.clocks import names_a_clock, seconds_left
from cm6.chess.readers.lines import NOT_KNOWN
from cm6.chess.readers.pgn import COMMENT, is_unclosed, tokens
from cm6.chess.readers.spelling import DOUBLE_FORFEIT, standard
from cm6.chess.rows import NO_PROMOTION
from cm6.types import Array

Value = TypeVar("Value")

ANY_PIECE = KINGS + 1  # A move in UCI names none.
CASTLING = KINGS + 2  # stands for the piece; the squares are White's
ANY = 8  # file or rank

_FIELDS = "piece", "file", "rank", "target", "promotion", "may_be_result"
MOVE = np.dtype([(name, "u1") for name in _FIELDS] + [("", "V2")])

_NOTHING, _COMMENT, _OPEN, _CLOSE, _RESULT, _ODD = range(-6, 0)  # A word that is a move has a MOVE's bytes instead.
_MARKS = {"open": _OPEN, "close": _CLOSE, "result": _RESULT}
_FAULTY = -2.0  # a comment that is never closed, or whose clock can't be read
_COMMENTS = re.compile(f"({COMMENT})")
_CASTLES = {"O-O": chess.G1, "O-O-O": chess.C1}


@dataclass(frozen=True)
class MainLines:
    lengths: Array  # 0 for a game that isn't plain
    moves: Array
    seconds_left: Array  # after each move


def main_lines(movetexts: Sequence[str]) -> MainLines:
    codes, clocks, counts = _words(movetexts)
    game = np.repeat(np.arange(len(counts)), counts)
    last = np.cumsum(counts) - 1

    def so_far(steps: Array) -> Array:
        totals = np.cumsum(steps)
        return totals - np.append(0, totals[last[:-1]])[game]

    depth = so_far((codes == _OPEN).astype(np.int64) - (codes == _CLOSE))
    is_move, comments = codes >= 0, np.flatnonzero(codes == _COMMENT)
    ended = so_far((codes == _RESULT) & (depth == 0)) > 0
    plain = depth[last] == 0
    plain[game[(codes == _ODD) | (depth < 0) | (is_move & ended)]] = False
    plain[game[comments[clocks == _FAULTY]]] = False
    open_ended = np.flatnonzero(is_move & (depth == 0) & ~ended[last][game])
    final = open_ended[np.diff(game[open_ended], append=-1) != 0]
    plain[game[final[codes[final].view(MOVE)["may_be_result"] != 0]]] = False

    main = plain[game] & (depth == 0)
    moves = np.flatnonzero(main & is_move)
    left, timed = np.full(len(moves), float(NOT_KNOWN)), main[comments] & (clocks >= 0)
    move = np.cumsum(main & is_move)[comments[timed]] - 1
    follows = np.append(game[moves], -1)[move] == game[comments[timed]]
    left[move[follows]] = clocks[timed][follows]
    return MainLines(np.bincount(game[moves], minlength=len(counts)), codes[moves].view(MOVE), left)


def _words(movetexts: Sequence[str]) -> tuple[Array, Array, Array]:
    """The code of each word, the clock in each comment, and each game's number of words, which is at least 1."""
    codes: list[int] = []
    clocks: list[float] = []
    ends = [0]
    for movetext in movetexts:
        pieces = _COMMENTS.split(movetext)
        words = " { ".join(pieces[::2]).replace("(", " ( ").replace(")", " ) ").split() or ["*"]
        codes += map(_CODES.__getitem__, words)
        clocks += map(_CLOCKS.__getitem__, pieces[1::2])
        ends.append(len(codes))
    return np.fromiter(codes, "<i8", len(codes)), np.fromiter(clocks, float, len(clocks)), np.diff(ends)


def _code(word: str) -> int:
    if word == "{":
        return _COMMENT
    found = list(tokens(word))
    if len(found) != 1:
        return _ODD if found else _NOTHING
    kind, token = found[0]
    return _MARKS.get(kind) or _move_code(token)


def _move_code(token: str) -> int:
    move = standard(token)
    if move in _CASTLES:
        fields = CASTLING, ANY, ANY, _CASTLES[move], NO_PROMOTION
    elif (san := chess.SAN_REGEX.match(move)) and not (san[5] or "").endswith(("k", "K")):
        letter, file, rank, target, promotion = san.groups()
        piece = "PNBRQK".index(letter) if letter else ANY_PIECE if file and rank else PAWNS
        file = file or (target[0] if piece == PAWNS else None)
        fields = (
            *(piece, chess.FILE_NAMES.index(file) if file else ANY, int(rank) - 1 if rank else ANY),
            *(chess.parse_square(target), NO_PROMOTION + ("pnbrq".index(promotion[-1].lower()) if promotion else 0)),
        )
    else:
        return _ODD
    return int.from_bytes(bytes([*fields, bool(DOUBLE_FORFEIT.fullmatch(token))]), "little")


def _clock(comment: str) -> float:
    if is_unclosed(comment):
        return _FAULTY
    if (left := seconds_left(comment)) is None:
        return _FAULTY if names_a_clock(comment) else NOT_KNOWN
    return left


class _Memo(dict[str, Value]):
    """Most words and clocks come again and again. This is twice as fast as `functools.lru_cache`."""

    def __init__(self, function: Callable[[str], Value]) -> None:
        self._function = function

    def __missing__(self, text: str) -> Value:
        value = self._function(text)
        if len(text) < 24:
            if len(self) > 200_000:
                self.clear()
            self[text] = value
        return value


_CODES, _CLOCKS = _Memo(_code), _Memo(_clock)
