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
from cm6.chess.readers.compiled import compiled
from cm6.chess.readers.outcomes import centipawns, has_unreadable_eval
from cm6.chess.readers.pgn import tokens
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

_LETTER, _SPACE, _SIGN = range(3)
_CLASSES = np.array([_SIGN if sign in "{();" else sign.isspace() for sign in map(chr, range(128))] + [_LETTER] * 128)
_NEWLINE, _PERCENT, _DOT, _ZERO, _NINE, _SEMICOLON = b"\n%.09;"
_BRACKET, _END_BRACKET, _BRACE, _END_BRACE = b"[]{}"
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
            start, sign = at, text[at]
            at += 1
            if start < comment_end:
                while start < comment_end - 1 and not (text[start] == _BRACKET and text[start + 1] == _PERCENT):
                    start += 1
                at = start + 1
                if at == comment_end:
                    continue
                while at < comment_end and text[at] != _BRACKET and text[at - 1] != _END_BRACKET:
                    at += 1
            elif sign == _BRACE:
                comment_end = at
                while comment_end < stop and text[comment_end] != _END_BRACE and text[comment_end] != _BRACE:
                    comment_end += 1
                if comment_end < stop and text[comment_end] == _END_BRACE:
                    comment_end += 1
                    continue
                comment_end = at  # The brace becomes a word, and an odd one.
            elif sign == _SEMICOLON or (sign == _PERCENT and start > first and text[start - 1] == _NEWLINE):
                comment_end = at
                while comment_end < stop and text[comment_end] != _NEWLINE:
                    comment_end += 1
                continue
            elif _CLASSES[sign] == _SPACE:
                continue
            elif _CLASSES[sign] == _LETTER:
                while at < stop and _CLASSES[text[at]] == _LETTER:
                    at += 1
                digits = start
                while digits < at and _ZERO <= text[digits] <= _NINE:
                    digits += 1
                dots = digits
                while dots < at and text[dots] == _DOT:
                    dots += 1
                if dots > digits and dots == at:
                    continue
                if dots > digits and not _ZERO <= text[dots] <= _NINE:  # not 0.5-0.5
                    start = dots
                if text[start] == _BRACKET:  # It must not pass for a command, and is odd by itself.
                    at, comment_end = start + 1, stop

            slot = 0
            for index in range(start, at):
                slot = (slot * 40503 + text[index]) & 0xFFFFFFFF
            slot = (slot ^ slot >> 15) & _SLOTS - 1
            known = latest[slot]
            same = known >= 0 and spans[known, 1] - spans[known, 0] == at - start
            for offset in range(at - start if same else 0):
                same &= text[start + offset] == text[spans[known, 0] + offset]
            if not same:
                latest[slot], spans[distinct, 0], spans[distinct, 1] = distinct, start, at
                distinct += 1
            words[count] = latest[slot]
            count += 1
        ends[game] = count
    return ends, words[:count], spans[:distinct]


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
