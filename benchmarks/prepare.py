"""The whole of `cm6 prepare chess` on one core beside a plain python-chess loop, and on all with theory."""

import argparse
import io
import json
import os
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import chess.pgn
import chess.syzygy
import numpy as np

from benchmarks.measure import CORES, alternating, python
from cm6.chess.readers.batches import find_games, game_batches
from cm6.chess.readers.bitboards import words_of
from cm6.chess.readers.tablebases import Tablebases, random_position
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


def tables(folder: Path, rounds: int) -> None:
    """cm6's reader of Syzygy tables beside python-chess's, for the probes that finding the best moves takes."""
    ours, rng = Tablebases(folder), random.Random(0)
    boards = [random_position(rng.choice(ours.endings), rng) for _ in range(1024)]

    def with_cm6() -> float:
        started = time.perf_counter()
        ours.best(np.array(list(map(words_of, boards)), np.uint64).T)
        return time.perf_counter() - started

    def with_python_chess() -> float:
        started = time.perf_counter()
        for board in boards:
            outcomes = {move: -_after(board, move, theirs.probe_wdl) for move in list(board.legal_moves)}
            best = [move for move in outcomes if outcomes[move] == max(outcomes.values()) != 0]
            for move in (move for move in best if len(best) > 1 and not board.is_zeroing(move)):
                _after(board, move, theirs.probe_dtz)
        return time.perf_counter() - started

    with chess.syzygy.open_tablebase(str(folder)) as theirs:
        fast, slow = (1000 * seconds / len(boards) for seconds in alternating(rounds, with_cm6, with_python_chess))
    print(f"The best moves of an endgame take {fast:.2f} ms, and {slow:.2f} ms by python-chess: {slow / fast:.0f}x.")


def _after(board: chess.Board, move: chess.Move, probe: Callable[[chess.Board], int]) -> int:
    board.push(move)
    found = probe(board)
    board.pop()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("games", type=Path, nargs="*", metavar="PGN")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--every", type=int, default=40, help="the plain loop gets only one game in so many")
    parser.add_argument("--theory", type=Path, metavar="DIR", help="with human/, engine/, openings/ and syzygy/")
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT", help="another version of cm6, for --theory")
    arguments = parser.parse_args()
    if arguments.theory:
        tables(arguments.theory / "syzygy", arguments.rounds)
        with_theory(arguments.theory, arguments.beside)
    if arguments.games:
        beside_the_loop(arguments.games, arguments.rounds, arguments.every)


if __name__ == "__main__":
    main()
