"""Seeded random games, and shortcuts from moves or PGN to rows."""

import functools
import random

import chess
import chess.pgn
import numpy as np

from cm6.chess.readers.batches import GameBatch
from cm6.chess.readers.encoder import encode
from cm6.chess.readers.lines import Line, Lines
from cm6.chess.readers.splitter import split_games


def random_line(seed, plies=150, fen=chess.STARTING_FEN):
    rng, line = random.Random(seed), Line(chess.Board(fen))
    while len(line.plies) < plies and (moves := list(line.board.legal_moves)):
        rare = [move for move in moves if line.board.is_castling(move) or line.board.is_en_passant(move)]
        line.play(rng.choice(rare if rare and rng.random() < 0.5 else moves))
    return line


# Crowded with what is rare in games: castling, en passant, promotions, pins, and several pieces that fit one move.
STARTS = (
    chess.STARTING_FEN,
    "r3k2r/pppppppp/8/8/8/8/PPPPPPPP/R3K2R b KQkq - 7 12",
    "r3k2r/1P4P1/8/2p1p3/1P1P1P2/8/1p4p1/R3K2R w KQkq - 0 1",
    "1q1qk1n1/2n3n1/8/KPp4r/8/2N3N1/3R4/Q1Q2R2 w - c6 0 40",
    "6k1/8/8/8/8/8/8/KN6 w - - 95 120",
)


@functools.cache
def random_games(count=60):
    """As python-chess's boards. Nothing may change them."""
    return [random_line(seed, 120, STARTS[seed % len(STARTS)]).board for seed in range(count)]


def rows_of(board, moves):
    line = Line(board)
    for move in moves:
        line.play(move)
    return encode(Lines.of([line]))


def texts_of(pgn):
    return list(split_games([pgn], "games.pgn"))


def replay_pgn(pgn):
    """With both readers, which must agree."""
    texts = texts_of(pgn)
    return by_both_readers(GameBatch(texts, [0] * len(texts), list(range(1, len(texts) + 1))))


def by_both_readers(batch):
    fast, slow = batch.replay(together=True), batch.replay(together=False)
    assert (fast.tally, fast.number.tolist()) == (slow.tally, slow.number.tolist())
    for name in Lines.__dataclass_fields__:
        assert np.array_equal(getattr(fast.lines, name), getattr(slow.lines, name)), name
    return fast


def rows_of_pgn(pgn):
    replayed = replay_pgn(pgn)
    assert not replayed.tally.first_skipped
    return encode(replayed.lines)


def read_games(path):
    """With python-chess's reader, not cm6's."""
    with path.open() as file:
        return list(iter(lambda: chess.pgn.read_game(file), None))
