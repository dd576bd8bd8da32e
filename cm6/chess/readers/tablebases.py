"""The best moves in endgames, from Syzygy tables.

An outcome is the mover's: 2 a win, 1 a win that the fifty-move rule spoils, 0 a draw, and so on to -2. Wherever a table
is missing that a position needs, its figures are NaN.
"""

import random
from collections.abc import Callable
from pathlib import Path

import numpy as np

from cm6.chess.readers import bitboards as bb
from cm6.chess.readers.moves import Moves, legal_moves, mating_moves
from cm6.chess.readers.syzygy import Table
from cm6.errors import UserError, needing_extra
from cm6.files import allow_open_files
from cm6.types import Array

with needing_extra("chess"):
    import chess
    import chess.syzygy

_SPOILED = 100  # plies, which a table adds to a spoiled win or loss


class Tablebases:
    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder. --syzygy takes the folder with the .rtbw and .rtbz files.")
        allow_open_files()
        self._folder, self._tables = folder, dict[Path, Table]()
        names = (path.stem for path in folder.glob("*.rtbw") if path.with_suffix(".rtbz").exists())
        self.endings = sorted(filter(chess.syzygy.is_tablename, names))  # such as KRvKP
        if not self.endings:
            raise UserError(f"{folder} has no endgame with both its .rtbw and its .rtbz file. Download both kinds.")
        self.max_pieces = max(len(ending) - 1 for ending in self.endings)

    def best(self, boards: Array) -> Moves:
        """The mates, or else the moves that are best by outcome and then by progress. None if the tables can't tell."""
        count, mates, moves = boards.shape[1], mating_moves(boards), legal_moves(boards)
        known = boards[bb.CASTLING] == 0
        in_reach = known & (np.bitwise_count(bb.occupied(boards)) <= self.max_pieces + 1)
        moves = moves.take(in_reach[moves.position] & ~np.isin(moves.position, mates.position))
        outcomes = -self.outcomes(moves.played_on(boards))
        best = outcomes == _highest(outcomes, moves, count)[moves.position]
        moves, outcomes = moves.take(best), outcomes[best]

        # A capture or a pawn move is the progress itself: the plies after it count towards the next one.
        plies = np.zeros(len(outcomes))
        quiet = ~_are_zeroing(boards, moves) & (outcomes != 0) & (np.bincount(moves.position)[moves.position] > 1)
        plies[quiet] = self._plies(moves.take(quiet).played_on(boards), -outcomes[quiet])
        progress = -np.sign(outcomes) * plies
        moves = moves.take(progress == _highest(progress, moves, count)[moves.position])
        return Moves(*map(np.concatenate, zip(moves, mates.take(known[mates.position]), strict=True)))

    def outcomes(self, boards: Array) -> Array:
        """A table may hold anything worse where a capture is best, and knows nothing of en passant."""
        if boards.shape[1] == 0:
            return np.zeros(0)
        passed, captures = boards[bb.EN_PASSANT], legal_moves(boards, bb.occupied(boards) | boards[bb.EN_PASSANT])
        captures = captures.take(_are_zeroing(boards, captures))
        stored = self._look_up(boards, ".rtbw", lambda table, which: table.outcomes(boards.take(which, axis=1)))
        if len(rare := np.unique(captures.position[bb.BIT[captures.target] == passed[captures.position]])):
            others = legal_moves(few := boards.take(rare, axis=1))
            en_passant = _are_zeroing(few, others) & (bb.BIT[others.target] == passed[rare][others.position])
            stored[np.setdiff1d(rare, rare[others.position[~en_passant]])] = -2  # It took them for stalemate.
        return np.maximum(stored, _highest(-self.outcomes(captures.played_on(boards)), captures, len(stored)))

    def _plies(self, boards: Array, outcomes: Array, search: bool = True) -> Array:
        """To the next capture, pawn move or mate, of positions that aren't drawn and have no en passant."""
        count, moves = len(outcomes), legal_moves(boards)
        least, zeroing = 1.0 + _SPOILED * (np.abs(outcomes) == 1), _are_zeroing(boards, moves)
        tries = moves.take(zeroing & (outcomes > 0)[moves.position])
        by_zeroing = _highest(-self.outcomes(tries.played_on(boards)), tries, count)
        rest = np.flatnonzero(by_zeroing < outcomes)
        stored, few = np.where(by_zeroing >= outcomes, 0, np.nan), boards.take(rest, axis=1)
        stored[rest] = self._look_up(
            few, ".rtbz", lambda table, which: table.plies(few.take(which, axis=1), outcomes[rest[which]])
        )
        if not (stored < 0).any():
            return least + stored
        if not search:
            raise UserError(f"A table in {self._folder} has data for neither side to move. Download it again.")

        # The table has only the other side to move, so look one move ahead.
        at_least = np.where(np.isin(np.arange(count), moves.position[zeroing]), least, 1)  # of a loss
        moves = moves.take(~zeroing & (stored < 0)[moves.position])
        after = moves.played_on(boards)
        replies, own = self.outcomes(after), outcomes[moves.position]
        kept = np.flatnonzero(np.sign(replies) == -np.sign(own))
        plies = 1 + self._plies(after.take(kept, axis=1), replies[kept], search=False)
        best = -np.sign(outcomes) * _highest(-np.sign(own[kept]) * plies, moves.take(kept), count)
        best[mating_moves(boards).position] = 1
        best = np.where(outcomes < 0, np.maximum(best, at_least), best)
        best[moves.position[np.isnan(replies)]] = np.nan
        return np.where(stored < 0, best, least + stored)

    def _look_up(self, boards: Array, suffix: str, read: Callable[[Table, Array], Array]) -> Array:
        """`read` is given each table, and the positions that have its material."""
        sides = ~boards[bb.BLACK], boards[bb.BLACK]
        counts = np.bitwise_count([boards[piece] & side for side in sides for piece in range(bb.KINGS, -1, -1)])
        materials, found = 16 ** np.arange(len(counts)) @ counts, np.full(boards.shape[1], np.nan)
        order = np.argsort(materials)
        for which in np.split(order, np.unique(materials[order], return_index=True)[1])[1:]:
            name = "".join(letter * number for letter, number in zip("KQRBNPKQRBNP", counts[:, which[0]], strict=True))
            path = self._folder / (chess.syzygy.normalize_tablename(name.replace("K", "vK")[1:]) + suffix)
            if name == "KK":
                found[which] = 0
            elif path in self._tables or path.is_file():
                try:
                    self._tables[path] = self._tables.get(path) or Table(path)
                    found[which] = read(self._tables[path], which)
                except (IndexError, KeyError, ValueError) as error:
                    raise UserError(f"The table {path} is damaged: {error}. Download it again.") from error
        return found


def _highest(values: Array, moves: Moves, positions: int) -> Array:
    """For each position, of its moves' values."""
    highest = np.full(positions, -np.inf)
    with np.errstate(invalid="ignore"):
        np.maximum.at(highest, moves.position, values)
    return highest


def _are_zeroing(boards: Array, moves: Moves) -> Array:
    """Which are captures or pawn moves."""
    pawns, occupied = boards[bb.PAWNS, moves.position], bb.occupied(boards)[moves.position]
    return pawns & bb.BIT[moves.origin] | occupied & bb.BIT[moves.target] != 0


def random_position(ending: str, rng: random.Random) -> chess.Board:
    """A legal position with the material of `ending`, for either colour and with either side to move."""
    first, second = ending.split("v")
    symbols = first + second.lower() if rng.random() < 0.5 else first.lower() + second
    while True:
        board = chess.Board(None)
        for square, symbol in zip(rng.sample(chess.SQUARES, len(symbols)), symbols, strict=True):
            board.set_piece_at(square, chess.Piece.from_symbol(symbol))
        board.turn = rng.random() < 0.5
        if board.is_valid():
            return board
