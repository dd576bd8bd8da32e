"""The movetext of many games as words, and what each distinct word means.

Compiled code only finds the words. Their meaning comes from the same patterns as in cm6.chess.readers.games, to which
a game is left if a word has a fault, or a meaning that depends on its neighbours.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import chess
import numpy as np

from cm6.chess.readers.bitboards import KINGS, PAWNS
from cm6.chess.readers.clocks import names_a_clock, seconds_left
from cm6.chess.readers.compiled import compiled, inlined
from cm6.chess.readers.outcomes import centipawns, has_unreadable_eval
from cm6.chess.readers.pgn import tokens
from cm6.chess.readers.signs import (
    BRACE,
    BRACKET,
    DIGITS,
    END_BRACE,
    END_BRACKET,
    NEWLINE,
    NEWLINES,
    NO_BRACES,
    PERCENT,
    SEMICOLON,
    any_of,
    past,
)
from cm6.chess.readers.spelling import DOUBLE_FORFEIT, standard
from cm6.types import Array

NOTHING, MOVE, OPEN, CLOSE, RESULT, CLOCK, EVAL, ODD = range(8)

ANY_PIECE = KINGS + 1  # A move in UCI names none.
CASTLING = KINGS + 2  # stands for the piece; the target is White's

MEANING = np.dtype(
    [
        *((name, "i1") for name in ("kind", "piece", "target", "promotion")),
        ("may_be_result", "?"),
        ("origins", "u8"),  # the squares that a move's hints allow
        ("number", "f8"),  # seconds or centipawns
    ],
    align=True,
)

_MARKS = {"open": OPEN, "close": CLOSE, "result": RESULT}
_CASTLES = {"O-O": chess.G1, "O-O-O": chess.C1}
_LONGEST_WORD = 100

_WHITE = " \t\n\r\f\v"
_SPACES, _LETTERS, _DOTS = any_of(_WHITE), ~any_of(_WHITE + "{();"), any_of(".")
_NO_BRACKETS, _NO_NEWLINES = ~any_of("[]"), ~NEWLINES
_SLOTS = 1 << 16


@dataclass(frozen=True)
class Words:
    """Move numbers are left out. Of a comment there are only its commands, such as [%clk 0:01:00]."""

    ends: Array  # of each game's words
    words: Array  # indexes into the meanings
    meanings: Array


def words_in(movetexts: Sequence[str]) -> Words:
    texts = [movetext.encode(errors="replace") for movetext in movetexts]
    text, stops = b"".join(texts), np.cumsum(list(map(len, texts)), dtype=np.int64)
    ends, words, spans = _find_words(np.frombuffer(text, np.uint8), stops)
    distinct = (text[start:stop] if stop - start <= _LONGEST_WORD else b"{" for start, stop in spans.tolist())
    return Words(ends, words, np.frombuffer(b"".join(map(_meaning, distinct)), MEANING))


@compiled
def _find_words(text: Array, stops: Array) -> tuple[Array, Array, Array]:
    """Each game's end among the words, each word's index among the spans, and those. Most spans are distinct words."""
    ends, words, spans = np.empty_like(stops), np.empty(len(text), np.int32), np.empty((len(text), 2), np.int32)
    latest, count, distinct, at = np.full(_SLOTS, -1, np.int32), 0, 0, 0
    for game, stop in enumerate(stops):
        first, comment_end = at, at
        while at < stop:
            if at >= comment_end:
                comment_end = _end_of_comment(text, at, first, stop)
            in_comment = at < comment_end
            start, end = _command(text, at, comment_end) if in_comment else _word(text, at, stop)
            if not in_comment and start < end and text[start] == BRACKET:
                end, comment_end = start + 1, stop  # It must not pass for a command, and is odd by itself.
            at = end
            if start == at:
                continue
            slot = _slot(text, start, at)
            if latest[slot] < 0 or not _same(text, spans[latest[slot], 0], spans[latest[slot], 1], start, at):
                latest[slot], spans[distinct, 0], spans[distinct, 1] = distinct, start, at
                distinct += 1
            words[count] = latest[slot]
            count += 1
        ends[game] = count
    return ends, words[:count], spans[:distinct]


@inlined
def _end_of_comment(text: Array, at: int, first: int, stop: int) -> int:
    """`at` if none begins there. A { that is never closed, or holds another, is left to become an odd word."""
    if text[at] == SEMICOLON or (text[at] == PERCENT and at > first and text[at - 1] == NEWLINE):
        return past(_NO_NEWLINES, text, at, stop)
    end = past(NO_BRACES, text, at + 1, stop) if text[at] == BRACE else stop
    return end + 1 if end < stop and text[end] == END_BRACE else at


@inlined
def _command(text: Array, at: int, stop: int) -> tuple[int, int]:
    """The span of the next one in a comment, or an empty span further on."""
    start = past(_NO_BRACKETS, text, at, stop)
    if start + 1 >= stop or text[start] != BRACKET or text[start + 1] != PERCENT:
        return min(start + 1, stop), min(start + 1, stop)
    end = past(_NO_BRACKETS, text, start + 1, stop)
    return start, end + (end < stop and text[end] == END_BRACKET)


@inlined
def _word(text: Array, at: int, stop: int) -> tuple[int, int]:
    """Its span without any move number. That of white space is empty."""
    if _SPACES[text[at]]:
        return at + 1, at + 1
    end = max(past(_LETTERS, text, at, stop), at + 1)
    digits = past(DIGITS, text, at, end)
    dots = past(_DOTS, text, digits, end)
    numbered = dots > digits and (dots == end or not DIGITS[text[dots]])  # not 0.5-0.5
    return dots if numbered else at, end


@inlined
def _slot(text: Array, start: int, stop: int) -> int:
    total = 0
    for at in range(start, stop):
        total = (total * 40503 + text[at]) & 0xFFFFFFFF
    return (total ^ total >> 15) % _SLOTS


@inlined
def _same(text: Array, one: int, its_stop: int, other: int, stop: int) -> bool:
    same = its_stop - one == stop - other
    for offset in range(stop - other if same else 0):
        same &= text[one + offset] == text[other + offset]
    return same


@lru_cache(maxsize=1 << 17)
def _meaning(utf_8: bytes) -> bytes:
    word = utf_8.decode()
    fields = _of_command(word) if word.startswith("[%") else _of_word(word)
    return np.array(tuple(fields.get(name, 0) for name in MEANING.names or ()), MEANING).tobytes()


def _of_command(command: str) -> dict[str, float]:
    for kind, read in ((CLOCK, seconds_left), (EVAL, centipawns)):
        if (number := read(command)) is not None:
            return {"kind": kind, "number": number}
    return {"kind": ODD if names_a_clock(command) or has_unreadable_eval(command) else NOTHING}


def _of_word(word: str) -> dict[str, float]:
    found = list(tokens(word))
    if len(found) != 1:
        return {"kind": ODD if found else NOTHING}
    kind, token = found[0]
    if kind != "move":
        return {"kind": _MARKS.get(kind, ODD)}
    move = standard(token)
    if move in _CASTLES:
        doubtful = bool(DOUBLE_FORFEIT.fullmatch(token))
        return {"kind": MOVE, "piece": CASTLING, "target": _CASTLES[move], "may_be_result": doubtful}
    if not (san := chess.SAN_REGEX.match(move)) or (san[5] or "").endswith(("k", "K")):
        return {"kind": ODD}
    letter, file, rank, target, promotion = san.groups()
    piece = "PNBRQK".index(letter) if letter else ANY_PIECE if file and rank else PAWNS
    file = file or (target[0] if piece == PAWNS else None)
    files = chess.BB_FILES[chess.FILE_NAMES.index(file)] if file else chess.BB_ALL
    return {
        "kind": MOVE,
        "piece": piece,
        "target": chess.parse_square(target),
        "promotion": "pnbrq".index(promotion[-1].lower()) if promotion else 0,
        "origins": files & (chess.BB_RANKS[int(rank) - 1] if rank else chess.BB_ALL),
    }
