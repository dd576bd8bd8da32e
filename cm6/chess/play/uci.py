"""`cm6 uci`: the model as a chess engine. It doesn't search, so it answers `go` at once."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import chess
import numpy as np

from cm6 import __version__
from cm6.chess.context import DEFAULT_RATING
from cm6.chess.play.player import Situation, choose
from cm6.chess.readers.games import Unusable, read_fen
from cm6.chess.readers.lines import NOT_KNOWN
from cm6.errors import UserError

if TYPE_CHECKING:
    from cm6.chess.play.policy import Policy


@dataclass(frozen=True)
class _Option:
    name: str
    default: int
    most: int
    kind: str = "spin"  # UCI has no type for a fraction, so that is a string

    def declaration(self) -> str:
        limits = f" min 0 max {self.most}" if self.kind == "spin" else ""
        return f"option name {self.name} type {self.kind} default {self.default}{limits}"

    def read(self, text: str) -> float:
        with suppress(ValueError):
            if 0 <= (value := int(text) if self.kind == "spin" else float(text.replace(",", "."))) <= self.most:
                return value
        raise ValueError(f"{self.name} takes a number from 0 to {self.most}, not {text!r}")


_OPTIONS = {
    option.name.lower(): option
    for option in (
        _Option("Rating", DEFAULT_RATING, 4000),
        _Option("OpponentRating", 0, 4000),
        _Option("Source", 0, 1),
        _Option("Temperature", 0, 100, "string"),
        _Option("Seed", 0, 2**31 - 1),
    )
}
# These do nothing. lichess-bot's stock configuration sets them, and its client refuses options that aren't declared.
_IDLE_OPTIONS = {
    "Threads": "spin default 1 min 1 max 1024",
    "Hash": "spin default 1 min 1 max 1048576",
    "Move Overhead": "spin default 0 min 0 max 100000",
    "SyzygyPath": "string default <empty>",
    "UCI_ShowWDL": "check default false",
}


def serve(path: Path, commands: Iterable[str], say: Callable[[str], None], loops: int | None = None) -> None:
    if not path.exists():
        raise UserError(f"{path} does not exist. Give a run's absolute path: a GUI starts engines in another folder.")
    engine = _Engine(path, say, loops)
    for command in commands:
        words = command.split()
        # The protocol says to skip unknown words, and to try the rest of the line.
        while words and words[0] not in (*engine.handlers, "quit"):
            del words[0]
        if words[:1] == ["quit"]:
            return
        try:
            if words:
                engine.handlers[words[0]](words[1:])
        except (ValueError, Unusable) as error:
            say(f"info string error: {error}")
        except UserError as error:
            say(f"info string error: {' '.join(str(error).split())}")
            raise


class _Engine:
    def __init__(self, path: Path, say: Callable[[str], None], loops: int | None) -> None:
        self._path, self._say, self._loops = path, say, loops
        self._values: dict[str, float] = {name: option.default for name, option in _OPTIONS.items()}
        self._rng = np.random.default_rng()
        self._board: chess.Board | None = chess.Board()  # None after a position that can't be read
        self._announced_rating = 0
        self._withheld: str | None = None
        self.handlers: dict[str, Callable[[list[str]], object]] = {
            "uci": self._identify,
            "isready": self._get_ready,
            "setoption": self._set_option,
            "ucinewgame": lambda words: None,
            "position": self._set_position,
            "go": self._go,
            "stop": self._release,
            "ponderhit": self._release,
        }

    @cached_property
    def _policy(self) -> "Policy":
        """Importing torch takes seconds, and a GUI gives up on an engine that is slow to answer `uci`."""
        import torch

        from cm6.chess.play.policy import Policy
        from cm6.store.weights import load_weights

        torch.set_num_threads(1)  # One position gains nothing from more, and the count would change the sums.
        return Policy(load_weights(self._path), loops=self._loops)

    def _identify(self, words: list[str]) -> None:
        declarations = [option.declaration() for option in _OPTIONS.values()]
        declarations += [f"option name {name} type {kind}" for name, kind in _IDLE_OPTIONS.items()]
        opponent = "option name UCI_Opponent type string default <empty>"
        for line in (f"id name cm6 {__version__}", "id author the cm6 project", *declarations, opponent, "uciok"):
            self._say(line)

    def _get_ready(self, words: list[str]) -> None:
        if self._policy:
            self._say("readyok")

    def _set_option(self, words: list[str]) -> None:
        name, _, text = (part.strip() for part in " ".join(words[1:]).partition(" value"))
        if (key := name.lower()) == "uci_opponent":  # such as: GM 2800 human Name
            rating = "".join(text.split()[1:2])
            self._announced_rating = min(int(rating), 4000) if rating.isdecimal() else 0
        elif key in _OPTIONS:
            self._values[key] = _OPTIONS[key].read(text)
            if key == "seed":
                self._rng = np.random.default_rng(int(self._values[key]) or None)
        elif key not in map(str.lower, _IDLE_OPTIONS):
            raise ValueError(f"there is no option {name!r}")

    def _set_position(self, words: list[str]) -> None:
        self._board = None
        start, _, moves = " ".join(words).partition("moves")
        board = chess.Board() if start.strip() == "startpos" else read_fen(start.removeprefix("fen").strip())
        for move in moves.split():
            if move == "0000" and board.is_check():
                raise ValueError("a side in check can't pass")
            board.push_uci(move)
        self._board = board

    def _go(self, words: list[str]) -> None:
        self._release([])
        move, board = chess.Move.null(), self._board
        if board is not None and (moves := list(board.legal_moves)):
            rating = int(self._values["rating"])
            opponent_rating = int(self._values["opponentrating"]) or self._announced_rating or rating
            situation = Situation(board, rating, opponent_rating, _clock(words, board), int(self._values["source"]))
            moves = [move for move in moves if move.uci() in words] or moves  # those after searchmoves
            move, probability = choose(self._policy, situation, moves, self._values["temperature"], self._rng)
            self._say(f"info depth 1 nodes 1 pv {move.uci()}")
            self._say(f"info string probability {probability:.3f}")
        self._withheld = f"bestmove {move.uci()}"
        if not {"infinite", "ponder"} & set(words):
            self._release([])

    def _release(self, words: list[str]) -> None:
        if self._withheld:
            self._say(self._withheld)
        self._withheld = None


def _clock(words: list[str], board: chess.Board) -> float:
    """The mover's seconds. Some GUIs send a negative time when a player has overstepped."""
    with suppress(ValueError, IndexError):
        if math.isfinite(milliseconds := float(words[words.index("wtime" if board.turn else "btime") + 1])):
            return max(0, milliseconds / 1000)
    return NOT_KNOWN
