"""Knows a game again in a curriculum, which may have kept only a few of its moves.

The last state that was kept of a game is its mark: the ply, the position and the moves before it. Early on, many
games share those, so the ratings and the clock must agree too.
"""

import numpy as np

from cm6.chess import context
from cm6.chess.context import BOOK, CONTEXT_SLOTS, ORDINARY, UNMISTAKABLE_PLIES
from cm6.chess.decisions import Decisions, chess_leaves
from cm6.chess.readers.lines import Lines
from cm6.hashing import among, hash_slots, mix
from cm6.store.record import Record
from cm6.types import Array

MARKED = np.dtype([("game", "i8"), ("bare", "u8"), ("with_players", "u8"), ("telling", "?")])

_COMMON_PLIES = 10  # in which even the same players tell nothing, unless the game ends there
_CHUNK = 1 << 16
_ID_BITS = 40


def marks(x: Array, plies: Array, with_players: Array | bool) -> Array:
    slots = x[:, :CONTEXT_SLOTS].copy()
    slots[:, context.MOVER_RATING.slot : context.SOURCE.slot] *= np.reshape(with_players, (-1, 1))
    slots[:, context.SOURCE.slot] = 0
    return mix(hash_slots(slots), plies)


def marked(x: Array, lines: Lines, games: Array) -> Array:
    """The marks that each ply of these lines would have. `games` has a number for each line."""
    plies = np.zeros(len(x), MARKED)
    plies["game"] = games[lines.line]
    plies["bare"], plies["with_players"] = (marks(x, lines.ply, players) for players in (False, True))
    plies["telling"] = lines.ply >= np.minimum(_COMMON_PLIES, lines.lengths[lines.line] - 1)
    return plies


def known_among(plies: Array, known: Array) -> Array:
    """The numbers of the games that have one of the known marks, which are sorted."""
    found = among(plies["bare"], known, is_sorted=True) | among(plies["with_players"], known, is_sorted=True)
    return np.unique(plies["game"][found & plies["telling"]])


def games_of(leaf: Decisions) -> tuple[Array, Array]:
    """Each state's game, and each game's mark. Theory may have borrowed its players, and a book's line is no game."""
    games, game = np.unique(leaf.groups(ids := np.arange(leaf.states)), return_inverse=True)
    last, ply = np.zeros(len(games), np.int64), leaf.origin["ply"]
    rank = 2 * ply.astype(np.int64) + (leaf.kind != ORDINARY)  # Of two at one ply, theory's mark asks for less.
    np.maximum.at(last, game, rank << _ID_BITS | ids)
    found = []
    for some in np.split(last % 2**_ID_BITS, range(_CHUNK, len(last), _CHUNK)):
        with_players = (ply[some] < UNMISTAKABLE_PLIES) & (leaf.kind[some] == ORDINARY)
        found.append(marks(leaf.inputs(some), ply[some], with_players) * (leaf.kind[some] != BOOK))
    return game, np.concatenate(found)


def trained_marks(record: Record) -> Array:
    """Sorted, of the games of which the run has been fed any state."""
    leaves, fed = chess_leaves(record.curriculum, "That check"), np.zeros(record.curriculum.states, bool)
    for start in range(0, record.cursor, _CHUNK):
        fed[record.curriculum.schedule["record"][record.exposed(np.arange(start, start + _CHUNK))]] = True
    found = []
    for first, leaf in leaves:
        game, their_marks = games_of(leaf)
        found.append(their_marks[np.unique(game[fed[first : first + leaf.states]])])
    return np.sort(np.concatenate(found))
