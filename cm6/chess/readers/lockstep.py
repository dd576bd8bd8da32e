"""Replays many games together, one ply of all of them at a time, with array operations.

It only ever accepts a game. Whatever it doesn't is left to cm6.chess.readers.games, which reads it or says why not.
"""

from collections.abc import Sequence

import chess
import numpy as np

from cm6.chess import context
from cm6.chess.readers import bitboards as bb
from cm6.chess.readers.games import Start
from cm6.chess.readers.lines import NOT_KNOWN, Lines, ranges
from cm6.chess.readers.moves import Moves, are_legal, can_take_en_passant
from cm6.chess.readers.movetext import ANY_PIECE, CASTLING, main_lines
from cm6.types import Array

_MOST_PLIES = 1000  # A step for a single long game costs more than python-chess's.
_PART = 1 << 15

_FILES, _RANKS = (np.array([*masks, chess.BB_ALL], np.uint64) for masks in (chess.BB_FILES, chess.BB_RANKS))


def _origins_on_an_empty_board() -> Array:
    """By colour, piece and target."""
    target, empty = np.arange(64), np.zeros(64, np.uint64)
    diagonals, lines = bb.diagonals(target, empty), bb.lines(target, empty)
    others = bb.KNIGHT_STEPS, diagonals, lines, diagonals | lines, bb.KING_STEPS, ~empty, bb.BIT[target & 56 | 4]
    behind = bb.BIT[target - 8] | bb.BIT[target - 16], bb.BIT[target - 56] | bb.BIT[target - 48]  # These wrap around.
    pawns = (bb.pawn_attacks(target, np.full(64, 1 - black)) | behind[black] for black in (0, 1))
    return np.array([[origins, *others] for origins in pawns])


_ORIGINS = _origins_on_an_empty_board()


def replay_together(starts: Sequence[Start], movetexts: Sequence[str]) -> tuple[Array, Lines]:
    """The indexes of the games that it could replay, and their lines."""
    written = main_lines(movetexts)
    games = np.flatnonzero((written.lengths > 0) & (written.lengths <= _MOST_PLIES))
    if len(games) == 0:
        return games, Lines.of([])
    lengths, begin = written.lengths[games], [starts[game] for game in games.tolist()]
    plies = ranges((np.cumsum(written.lengths) - written.lengths)[games], lengths)
    first_ply, first_fifty = np.array([start.counters for start in begin]).T
    boards, targets = _play(np.array([start.words for start in begin], np.uint64).T, lengths, written.moves[plies])

    # A comment gives the time left after its move. A state gets the time left before, which can't hint at the move.
    clocks, fifty, repetition = np.roll(written.seconds_left[plies], 2), *np.zeros((2, len(plies)), np.int64)
    ratings = np.array([start.ratings for start in begin]).T
    lines = Lines(lengths, ratings, first_ply, boards, fifty, repetition, targets, clocks)
    clocks[lines.ply < 2] = np.repeat([start.seconds for start in begin], np.minimum(lengths, 2))
    clocks[np.repeat([not start.has_clocks for start in begin], lengths)] = NOT_KNOWN

    sound = np.ones(len(games), bool)
    for which, part in lines.parts(_PART):
        sound[which][part.line[~are_legal(part.boards, *part.targets)]] = False
    passed = np.flatnonzero(boards[bb.EN_PASSANT] != 0)
    boards[bb.EN_PASSANT, passed] *= can_take_en_passant(boards.take(passed, axis=1))
    _count(lines, first_fifty)
    return games[sound], lines if sound.all() else lines.take(np.flatnonzero(sound))


def _play(first_boards: Array, lengths: Array, moves: Array) -> tuple[Array, Array]:
    """The position before each move, and the move's squares. A move that fits no piece gets illegal ones."""
    longest_first = np.argsort(-lengths, kind="stable")
    going = np.bincount(lengths)[::-1].cumsum()[::-1][1:]  # games with a move at each ply: the first so many
    column, ply = ranges(np.zeros_like(going), going), np.repeat(np.arange(len(going)), going)
    by_ply = (np.cumsum(lengths) - lengths)[longest_first][column] + ply
    boards, moves = first_boards.take(longest_first, axis=1), moves[by_ply]

    black, piece = bb.black_to_move(boards)[column] ^ ply & 1, moves["piece"].astype(np.int64)
    targets = np.empty((3, len(moves)), np.int64)
    targets[1], targets[2] = moves["target"] ^ 56 * black * (piece == CASTLING), moves["promotion"]
    hinted = _ORIGINS[black, piece, targets[1]] & _FILES.take(moves["file"]) & _RANKS.take(moves["rank"])
    unnamed, row = (piece == ANY_PIECE) * bb.EVERY, np.minimum(piece, bb.KINGS)

    before, stop = np.empty((bb.WORDS, len(moves)), np.uint64), 0
    for count in going.tolist():
        now, stop = slice(stop, stop + count), stop + count
        before[:, now] = boards = boards[:, :count]
        ours, theirs = bb.sides(boards)
        origins = (boards[row[now], column[now]] | unnamed[now]) & ours & hinted[now]
        if len(several := np.flatnonzero(np.bitwise_count(origins) > 1)):
            rest = targets[1:, now][:, several]
            origins[several] = _only_origin(boards[:, several], (ours | theirs)[several], origins[several], *rest)
        targets[0, now] = np.where(origins, bb.lowest(origins), targets[1, now])
        boards = bb.play(boards, *targets[:, now])

    by_game = np.empty_like(by_ply)
    by_game[by_ply] = np.arange(len(by_ply))
    return before.take(by_game, axis=1), targets.take(by_game, axis=1)


def _only_origin(boards: Array, occupied: Array, origins: Array, target: Array, promotion: Array) -> Array:
    """Of several pieces, the one that has a clear path and isn't pinned, or none if two are left."""
    position, origin = bb.squares(origins)
    moves = Moves(position, origin, target[position], promotion[position])
    moves = moves.take(bb.BETWEEN[origin, moves.target] & occupied[position] == 0)
    if (rivals := np.bincount(moves.position)[moves.position] > 1).any():
        moves = moves.take(~rivals | are_legal(boards[:, moves.position], *moves[1:]))
    found = np.zeros_like(origins)
    found[moves.position] = bb.BIT[moves.origin]
    return found * (np.bincount(moves.position, minlength=len(found)) == 1)


def _count(lines: Lines, first_fifty: Array) -> None:
    """Fill in the fifty-move counts and the repetitions."""
    boards, rows = lines.boards, np.arange(len(lines.ply))
    occupied = np.bitwise_or.reduce(boards[: bb.BLACK])
    zeroing = (boards[bb.PAWNS] & bb.BIT[lines.targets[0]] | occupied & bb.BIT[lines.targets[1]]) != 0
    quiet = rows - np.maximum.accumulate(rows * (np.roll(zeroing, 1) | (lines.ply == 0)))
    lines.fifty[:] = np.minimum(quiet + (quiet == lines.ply) * first_fifty[lines.line], context.FIFTY.size - 1)

    back = 4
    while len(rows := rows[quiet[rows] >= back]):
        alike = rows[occupied[rows] == occupied[rows - back]]
        lines.repetition[alike[(boards[:, alike] == boards[:, alike - back]).all(axis=0)]] += 1
        back += 2
