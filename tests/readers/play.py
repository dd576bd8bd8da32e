"""Seeded random games, and shortcuts from moves or PGN to rows."""

import random
from pathlib import Path

import chess
import chess.pgn

from cm6.readers.encoder import Line, encode
from cm6.readers.games import replay
from cm6.readers.pgn import split_games


def random_line(seed, plies=150):
    rng, line = random.Random(seed), Line(chess.Board())
    while len(line.plies) < plies and (moves := list(line.board.legal_moves)):
        rare = [move for move in moves if line.board.is_castling(move) or line.board.is_en_passant(move)]
        line.play(rng.choice(rare if rare and rng.random() < 0.5 else moves))
    return line


def rows_of(board, moves):
    line = Line(board)
    for move in moves:
        line.play(move)
    return encode([line], [0])


def texts_of(pgn):
    return list(split_games(pgn.splitlines(), Path("games.pgn")))


def rows_of_pgn(pgn):
    lines = [replay(text).line for text in texts_of(pgn)]
    return encode(lines, [0] * len(lines))


def read_games(path):
    """With python-chess's reader, not cm6's."""
    with path.open() as file:
        return list(iter(lambda: chess.pgn.read_game(file), None))
