"""Replays many games in compiled code.

It only ever accepts a game. Whatever it doesn't is left to cm6.chess.readers.games, which reads it or says why not.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cm6.chess import context
from cm6.chess.readers import movetext, rules
from cm6.chess.readers.bitboards import BIT, EN_PASSANT, KINGS, ONE, PAWNS, WORDS
from cm6.chess.readers.compiled import compiled, integer
from cm6.chess.readers.games import Start
from cm6.chess.readers.lines import NOT_KNOWN, Lines
from cm6.chess.readers.movetext import ANY_PIECE, CASTLING, CLOCK, CLOSE, EVAL, MOVE, ODD, OPEN, RESULT
from cm6.chess.readers.rules import LAST_RANKS, NONE, REACH, Position, lowest
from cm6.chess.rows import NO_EVAL, NO_PROMOTION, TARGETS
from cm6.types import Array

_MOST_PLIES = 1000  # The search for repetitions grows with the square of a game's length.
_MOST_FIFTY = context.FIFTY.size - 1


def replay_together(starts: Sequence[Start], movetexts: Sequence[str]) -> tuple[Array, Lines]:
    """The indexes of the games that it could replay, and their lines."""
    written = movetext.words_in(movetexts)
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
        if not plain or depth or doubtful or count - first > _MOST_PLIES:
            count = first
        lengths[game] = count - first
    return lengths, moves[:count], left[:count], evals[:count]


@compiled
def _play(
    starts: Array, fifties: Array, lengths: Array, moves: Array, meanings: Array, boards: Array, counters: Array
) -> Array:
    """Whether each game is legal. This fills in each ply's position, fifty-move count, repetitions and targets."""
    legal, stop = np.ones(len(lengths), np.bool_), 0
    for game, length in enumerate(lengths):
        position, fifty, quiet = rules.position_at(starts, game), fifties[game], 0
        stop += length
        for ply in range(stop - length, stop):
            move = meanings[moves[ply]]
            origin, target = _squares(position, move)
            if origin < 0:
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
            position = rules.play(position, origin, target, promotion)
            if position[EN_PASSANT] and not rules.can_move(position, integer(PAWNS), position[EN_PASSANT]):
                position = position[:EN_PASSANT] + (NONE,)  # noqa: RUF005 (numba can't unpack into a tuple)
    return legal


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
