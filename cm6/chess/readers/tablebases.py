"""The best moves in an endgame, from Syzygy tables."""

import random
import struct
from pathlib import Path

import chess
import chess.syzygy

from cm6.errors import UserError


class Tablebases:
    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder. --syzygy takes the folder with the .rtbw and .rtbz files.")
        self._folder = folder
        self._tables = chess.syzygy.open_tablebase(folder)
        names = (path.stem for path in folder.glob("*.rtbw") if path.with_suffix(".rtbz").exists())
        self.endings = sorted(filter(chess.syzygy.is_tablename, names))  # such as KRvKP
        if not self.endings:
            raise UserError(f"{folder} has no ending with both its .rtbw and its .rtbz file. Download both kinds.")
        self.max_pieces = max(len(ending) - 1 for ending in self.endings)

    def best_moves(self, board: chess.Board) -> list[chess.Move]:
        """The moves that are best by outcome and then by progress, or none if the tables can't tell."""
        if board.castling_rights:
            return []
        try:
            return list(filter(board.gives_checkmate, board.legal_moves)) or self._probe(board)
        except KeyError:  # A table that this ending can turn into is missing.
            return []
        except (OSError, IndexError, ValueError, struct.error) as error:
            raise UserError(f"A table in {self._folder} is damaged: {error}. Download it again.") from error

    def _probe(self, board: chess.Board) -> list[chess.Move]:
        outcomes = {}
        for move in board.legal_moves:
            board.push(move)
            try:
                outcomes[move] = -self._tables.probe_wdl(board)
            finally:
                board.pop()
        outcome = max(outcomes.values(), default=0)
        moves = [move for move in outcomes if outcomes[move] == outcome]
        if outcome == 0 or len(moves) == 1:
            return moves
        plies = {move: self._plies_to_zeroing(board, move) for move in moves}
        best = min(plies.values()) if outcome > 0 else max(plies.values())
        return [move for move in moves if plies[move] == best]

    def _plies_to_zeroing(self, board: chess.Board, move: chess.Move) -> int:
        """A capture or a pawn move is the progress itself: the DTZ after it counts towards the next one."""
        if board.is_zeroing(move):
            return 1
        board.push(move)
        try:
            return 1 + abs(self._tables.probe_dtz(board))
        finally:
            board.pop()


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
