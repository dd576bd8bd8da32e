"""Replays many games in compiled code, which finds the words of their movetext and plays the moves.

A word's meaning comes from the same patterns as in cm6.chess.readers.games. This only ever accepts a game: one with a
fault, or with a word whose meaning depends on its neighbours, is left to that module, which reads it or says why not.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from cm6.chess import context
from cm6.chess.context import NO_EVAL, NO_PROMOTION, TARGETS
from cm6.chess.readers import rules, signs
from cm6.chess.readers.bitboards import BIT, EN_PASSANT, KINGS, ONE, PAWNS, WORDS
from cm6.chess.readers.clocks import names_a_clock, seconds_left
from cm6.chess.readers.compiled import compiled, inlined, integer
from cm6.chess.readers.games import Start
from cm6.chess.readers.lines import NOT_KNOWN, Lines
from cm6.chess.readers.pgn import tokens
from cm6.chess.readers.rules import LAST_RANKS, NONE, REACH, Position, lowest
from cm6.chess.readers.signs import any_of, past
from cm6.chess.readers.spelling import DOUBLE_FORFEIT, centipawns, has_unreadable_eval, standard
from cm6.errors import needing_extra
from cm6.types import Array

with needing_extra("chess"):
    import chess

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
_NO_BRACKETS, _NO_NEWLINES = ~any_of("[]"), ~signs.NEWLINES
_SLOTS = 1 << 16

_MOST_QUIET = 1000  # plies with no capture or pawn move. The search for repetitions grows with their square.
_MOST_FIFTY = context.FIFTY.size - 1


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
            if not in_comment and start < end and text[start] == signs.BRACKET:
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
    if text[at] == signs.SEMICOLON or (text[at] == signs.PERCENT and at > first and text[at - 1] == signs.NEWLINE):
        return past(_NO_NEWLINES, text, at, stop)
    end = past(signs.NO_BRACES, text, at + 1, stop) if text[at] == signs.BRACE else stop
    return end + 1 if end < stop and text[end] == signs.END_BRACE else at


@inlined
def _command(text: Array, at: int, stop: int) -> tuple[int, int]:
    """The span of the next one in a comment, or an empty span further on."""
    start = past(_NO_BRACKETS, text, at, stop)
    if start + 1 >= stop or text[start] != signs.BRACKET or text[start + 1] != signs.PERCENT:
        return min(start + 1, stop), min(start + 1, stop)
    end = past(_NO_BRACKETS, text, start + 1, stop)
    return start, end + (end < stop and text[end] == signs.END_BRACKET)


@inlined
def _word(text: Array, at: int, stop: int) -> tuple[int, int]:
    """Its span without any move number. That of white space is empty."""
    if _SPACES[text[at]]:
        return at + 1, at + 1
    end = max(past(_LETTERS, text, at, stop), at + 1)
    digits = past(signs.DIGITS, text, at, end)
    dots = past(_DOTS, text, digits, end)
    numbered = dots > digits and (dots == end or not signs.DIGITS[text[dots]])  # not 0.5-0.5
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


def replay_together(starts: Sequence[Start], movetexts: Sequence[str]) -> tuple[Array, Lines]:
    """The indexes of the games that it could replay, and their lines."""
    written = words_in(movetexts)
    lengths, moves, left, evals = _main_lines(written.ends, written.words, written.meanings)
    words = np.array([start.words for start in starts], np.uint64).reshape(-1, WORDS)
    numbers = np.array([(*start.counters, *start.ratings) for start in starts], np.int64).reshape(-1, 4).T
    plies = len(moves)
    boards, counters = np.empty((WORDS, plies), np.uint64), np.empty((2 + TARGETS, plies), np.int64)
    legal = _play(words.T.copy(), numbers[1].copy(), lengths, moves, written.meanings, boards, counters)

    # A comment is of the position after its move. A state gets the time left before, which can't hint at the move.
    clocks, evals = np.roll(left, 2), np.roll(evals, 1)
    lines = Lines(lengths, numbers[2:], numbers[0], boards, counters[0], counters[1], counters[2:], clocks, evals)
    clocks[lines.ply < 2] = np.repeat([start.seconds for start in starts], np.minimum(lengths, 2))
    clocks[np.repeat(np.array([not start.has_clocks for start in starts], bool), lengths)] = NOT_KNOWN
    evals[lines.ply == 0] = NO_EVAL
    games = np.flatnonzero(legal & (lengths > 0))
    return games, lines if len(games) == len(lines) else lines.take(games)


@compiled
def _main_lines(ends: Array, words: Array, meanings: Array) -> tuple[Array, Array, Array, Array]:
    """Each game's length, or 0 if it isn't plain. For each move its word, and the clock and the %eval that follow."""
    lengths, moves = np.zeros_like(ends), np.empty_like(words)
    left, evals = np.empty(len(words), np.float64), np.empty(len(words), np.int16)
    count = 0
    for game, end in enumerate(ends):
        first, depth, ended, plain = count, 0, False, True
        for index in range(ends[game - 1] if game else 0, end):
            word = meanings[words[index]]
            kind = word["kind"]
            depth += (kind == OPEN) - (kind == CLOSE)
            plain &= kind != ODD and depth >= 0 and not (kind == MOVE and ended)
            if depth:
                continue
            ended |= kind == RESULT
            if kind == MOVE:
                moves[count], left[count], evals[count] = words[index], NOT_KNOWN, NO_EVAL
                count += 1
            elif kind == CLOCK and count > first:
                plain &= left[count - 1] == NOT_KNOWN
                left[count - 1] = word["number"]
            elif kind == EVAL and count > first:
                plain &= evals[count - 1] == NO_EVAL
                evals[count - 1] = word["number"]
        doubtful = count > first and not ended and meanings[moves[count - 1]]["may_be_result"]
        if not plain or depth or doubtful:
            count = first
        lengths[game] = count - first
    return lengths, moves[:count], left[:count], evals[:count]


@compiled
def _play(
    starts: Array, fifties: Array, lengths: Array, moves: Array, meanings: Array, boards: Array, counters: Array
) -> Array:
    """Whether it could play each game. This fills in each ply's position, fifty-move count, repetitions and targets."""
    legal, stop = np.ones(len(lengths), np.bool_), 0
    for game, length in enumerate(lengths):
        position, fifty, quiet = rules.position_at(starts, game), fifties[game], 0
        stop += length
        for ply in range(stop - length, stop):
            move = meanings[moves[ply]]
            origin, target = _squares(position, move)
            if origin < 0 or quiet > _MOST_QUIET:
                legal[game] = False
                break
            rules.store(position, boards, ply)
            repetitions = 0
            for earlier in range(ply - 4, ply - quiet - 1, -2):
                same = True
                for row in range(WORDS):
                    same &= boards[row, earlier] == boards[row, ply]
                repetitions += same
            promotion = integer(move["promotion"])
            counters[0, ply], counters[1, ply] = min(fifty, _MOST_FIFTY), repetitions
            counters[2, ply], counters[3, ply], counters[4, ply] = origin, target, NO_PROMOTION + promotion

            zeroing = position[PAWNS] & BIT[origin] or rules.sides(position)[1] & BIT[target]
            fifty, quiet = (0, 0) if zeroing else (fifty + 1, quiet + 1)
            position = _after(position, origin, target, promotion)
    return legal


@compiled
def boards_along(starts: Array, lengths: Array, targets: Array) -> Array:
    """The position before each move of lines that are known to be legal."""
    boards, stop = np.empty((WORDS, targets.shape[1]), np.uint64), 0
    for game, length in enumerate(lengths):
        position, stop = rules.position_at(starts, game), stop + length
        for ply in range(stop - length, stop):
            rules.store(position, boards, ply)
            position = _after(position, targets[0, ply], targets[1, ply], targets[2, ply] - NO_PROMOTION)
    return boards


@compiled
def _after(position: Position, origin: int, target: int, promotion: int) -> Position:
    """En passant is marked only where it is legal."""
    position = rules.play(position, origin, target, promotion)
    if position[EN_PASSANT] and not rules.can_move(position, integer(PAWNS), position[EN_PASSANT]):
        return position[:EN_PASSANT] + (NONE,)  # noqa: RUF005 (numba can't unpack into a tuple)
    return position


@compiled
def _squares(position: Position, move: Any) -> tuple[int, int]:
    """The origin is negative unless just one legal move fits."""
    piece, target, origins = integer(move["piece"]), integer(move["target"]), move["origins"]
    if piece == CASTLING:
        piece, target = integer(KINGS), target + 56 * rules.mover(position)
        origins = BIT[target & 56 | 4]
    elif piece == ANY_PIECE:
        piece = integer(PAWNS)
        while piece < KINGS and not position[piece] & origins:
            piece += 1
    elif piece != PAWNS:
        origins &= REACH[piece, target]
    if (move["promotion"] > 0) != (piece == PAWNS and bool(BIT[target] & LAST_RANKS)):
        return -1, target
    found, origins = -1, origins & position[piece] & rules.sides(position)[0]
    while origins:
        origin, origins = lowest(origins), origins & origins - ONE
        if rules.reach(position, piece, origin) & BIT[target] and rules.is_allowed(position, origin, target):
            if found >= 0:
                return -1, target
            found = origin
    return found, target
