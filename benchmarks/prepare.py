"""The whole of `cm6 prepare chess` on one core beside a plain python-chess loop, and on all with theory."""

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


def prepare(*flags: object, cores: int = 1, checkout: Path | None = None) -> tuple[float, float, float]:
    """Seconds from the start of Python to the end of the audit, plies a second, and bytes on disk for a state."""
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "data")
        cost = python("-m", "cm6", "prepare", "chess", "--json", "--out", out, *flags, cores=cores, cwd=checkout)
        report, size = json.loads(cost.output), sum(file.stat().st_size for file in out.iterdir())
    return cost.seconds, report["plies"] / cost.seconds, size / report["states"]


def beside_the_loop(games: list[Path], rounds: int, every: int) -> None:
    os.sched_setaffinity(0, CORES[:1])
    batches = game_batches(find_games(games))
    sample = "\n\n".join(text.header + text.movetext for batch in batches for text in batch.texts[::every])
    variants = "--layout=v2", "--layout=v2 --max-states=1000000", "--layout=v1"
    sizes = {}

    def rate(flags: str) -> float:
        _, plies_a_second, sizes[flags] = prepare("--source0", *games, *flags.split())
        return plies_a_second

    loop, *speeds = alternating(rounds, partial(plain_loop, sample), *(partial(rate, flags) for flags in variants))
    rows = [
        (f"prepare {flags}", round(speed), f"{speed / loop:.1f}", f"{sizes[flags]:.1f}")
        for flags, speed in zip(variants, speeds, strict=True)
    ]
    header = "one core", "plies a second", "ratio", "bytes a state"
    print(table([("a plain python-chess loop, on a sample", round(loop), "", ""), *rows], header))


def with_theory(data: Path, other: Path | None) -> None:
    folders = {"--source0": "human", "--source1": "engine", "--book": "openings", "--syzygy": "syzygy"}
    flags = [f"{flag}={data.resolve() / folder}" for flag, folder in folders.items()]
    for checkout in [None, *([other] if other else [])]:
        seconds, _, _ = prepare(*flags, "--max-states=1000000", cores=len(CORES), checkout=checkout)
        print(f"A million states with books and tablebases, by {checkout or 'this cm6'}: {seconds:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("games", type=Path, nargs="*", metavar="PGN")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--every", type=int, default=40, help="the plain loop gets only one game in so many")
    parser.add_argument("--theory", type=Path, metavar="DIR", help="with human/, engine/, openings/ and syzygy/")
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT", help="another version of cm6, for --theory")
    arguments = parser.parse_args()
    if arguments.theory:
        with_theory(arguments.theory, arguments.beside)
    if arguments.games:
        beside_the_loop(arguments.games, arguments.rounds, arguments.every)


if __name__ == "__main__":
    main()
