"""The whole of `cm6 prepare chess` on one core, with each reader, beside a plain python-chess loop."""

import argparse
import io
import json
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import chess.pgn
import numpy as np

from benchmarks.measure import CORES, alternating, python
from cm6.chess.readers.batches import find_games, game_batches
from cm6.tables import table


def plain_loop(pgn: str) -> float:
    """Plies a second of what most people write: read each game, and each of its boards into an array."""
    started, file, rows = time.perf_counter(), io.StringIO(pgn), []
    while game := chess.pgn.read_game(file):
        board = game.board()
        for move in game.mainline_moves():
            squares = np.zeros(64, np.uint8)
            for square, piece in board.piece_map().items():
                squares[square] = piece.piece_type + 6 * (not piece.color)
            rows.append((squares, move.from_square, move.to_square))
            board.push(move)
    return len(rows) / (time.perf_counter() - started)


def prepare(paths: list[Path], *flags: str) -> float:
    """Plies a second, from the start of Python to the end of the audit."""
    with tempfile.TemporaryDirectory() as scratch:
        command = "-m", "cm6", "prepare", "chess", "--json", "--out", Path(scratch, "data"), *flags
        cost = python(*command, "--source0", *paths, cores=1)
    return json.loads(cost.output)["plies"] / cost.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("games", type=Path, nargs="+", metavar="PGN")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--every", type=int, default=40, help="the slow rivals get only one game in so many")
    arguments = parser.parse_args()
    os.sched_setaffinity(0, CORES[:1])
    batches = game_batches(find_games(arguments.games))
    sample = "\n\n".join(text.header + text.movetext for batch in batches for text in batch.texts[:: arguments.every])
    with tempfile.TemporaryDirectory() as scratch:
        (few := Path(scratch, "sample.pgn")).write_text(sample)
        rivals = {
            "a plain python-chess loop, on the sample": partial(plain_loop, sample),
            "prepare, keeping every state": partial(prepare, arguments.games),
            "prepare --max-states 1000000": partial(prepare, arguments.games, "--max-states=1000000"),
            "prepare, on the sample": partial(prepare, [few]),
            "prepare --reader python-chess, on the sample": partial(prepare, [few], "--reader=python-chess"),
        }
        speeds = alternating(arguments.rounds, *rivals.values())
    rows = [(name, round(speed), f"{speed / speeds[0]:.1f}") for name, speed in zip(rivals, speeds, strict=True)]
    print(table(rows, ("one core", "plies a second", "ratio")))


if __name__ == "__main__":
    main()
