"""Play `cm6 uci` against a random mover and against Stockfish at its weakest, through python-chess's engine client.

The client raises on an illegal move, and on an answer that takes ten seconds too long.
"""

import argparse
import random
import shutil
import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import chess
import chess.engine

from cm6.tables import table

_OURS = chess.engine.Limit(time=1, white_clock=300, black_clock=300)
_WEAKEST = chess.engine.Limit(depth=1)


def engine_command(model: Path) -> list[str]:
    return [sys.executable, "-m", "cm6", "uci", str(model)]


def play_match(command: list[str], stockfish: str | None, games: int, seed: int) -> Counter[str]:
    """Colours alternate. A game goes on until the rules end it, with no adjudication."""
    rng, outcomes = random.Random(seed), Counter[str]()
    with ExitStack() as engines:
        ours = engines.enter_context(chess.engine.SimpleEngine.popen_uci(command, timeout=120))
        ours.ping()  # The weights load now.
        ours.timeout = 10
        theirs = engines.enter_context(chess.engine.SimpleEngine.popen_uci(stockfish)) if stockfish else None
        if theirs:
            theirs.configure({"Skill Level": 0})
        for game in range(games):
            board, colour = chess.Board(), game % 2 == 0
            while not (outcome := board.outcome() or _claimed_draw(board)):
                engine, limit = (ours, _OURS) if board.turn == colour else (theirs, _WEAKEST)
                move = engine.play(board, limit, game=game).move if engine else rng.choice(list(board.legal_moves))
                if move is None or not board.is_legal(move):
                    raise AssertionError(f"{move} is no legal move in {board.fen()}")
                board.push(move)
            outcomes["drawn" if outcome.winner is None else "won" if outcome.winner == colour else "lost"] += 1
    return outcomes


def _claimed_draw(board: chess.Board) -> chess.Outcome | None:
    return board.outcome(claim_draw=True) if board.is_repetition() or board.is_fifty_moves() else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, metavar="RUN")
    parser.add_argument("--games", type=int, default=100)
    parser.add_argument("--stockfish", default=shutil.which("stockfish") or "/usr/games/stockfish")
    arguments = parser.parse_args()
    rows = []
    for name, opponent in (("random mover", None), ("Stockfish, skill 0, depth 1", arguments.stockfish)):
        outcomes = play_match(engine_command(arguments.model), opponent, arguments.games, seed=0)
        score = (outcomes["won"] + outcomes["drawn"] / 2) / arguments.games
        rows.append((name, outcomes["won"], outcomes["drawn"], outcomes["lost"], f"{score:.1%}"))
    print(table(rows, ("opponent", "won", "drawn", "lost", "score")))


if __name__ == "__main__":
    main()
