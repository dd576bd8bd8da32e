"""`cm6 uci`: the model as a chess engine. It doesn't search, so it answers `go` at once."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cm6 import __version__
from cm6.chess.context import DEFAULT_RATING, centipawns_of
from cm6.chess.play.player import MAX_RATING, Situation, rank
from cm6.chess.play.standing import chances_after, mate_after, material_after
from cm6.chess.readers.games import Unusable, read_fen
from cm6.chess.readers.lines import NOT_KNOWN
from cm6.errors import UserError, needing_extra

with needing_extra("chess"):
    import chess

if TYPE_CHECKING:
    from cm6.chess.play.policy import Policy

_GO_NUMBERS = {"wtime", "btime", "winc", "binc", "movestogo", "depth", "nodes", "mate", "movetime"}
_MOST_GO = 10**12  # as milliseconds, 31 years


@dataclass(frozen=True)
class _Option:
    name: str
    default: int
    least: int = 0
    most: int = 1
    kind: str = "spin"  # UCI has no type for a fraction, so that is a string

    def declaration(self) -> str:
        default = str(bool(self.default)).lower() if self.kind == "check" else self.default
        limits = f" min {self.least} max {self.most}" if self.kind == "spin" else ""
        return f"option name {self.name} type {self.kind} default {default}{limits}"

    def read(self, text: str) -> float:
        with suppress(ValueError):
            if self.kind == "check":
                return ("false", "true").index(text.lower())
            value = int(text) if self.kind == "spin" else float(text.replace(",", "."))
            if self.least <= value <= self.most:
                return value
        takes = "true or false" if self.kind == "check" else f"a number from {self.least} to {self.most}"
        raise ValueError(f"{self.name} takes {takes}, not {text!r:.40}")


_OPTIONS = {
    option.name.lower(): option
    for option in (
        _Option("Rating", DEFAULT_RATING, 0, MAX_RATING),
        _Option("OpponentRating", 0, 0, MAX_RATING),
        _Option("Source", 0, 0, 1),
        _Option("Temperature", 0, 0, 100, "string"),
        _Option("Seed", 0, 0, 2**31 - 1),
        _Option("UCI_LimitStrength", False, kind="check"),
        _Option("UCI_Elo", DEFAULT_RATING, 0, MAX_RATING),
        _Option("MultiPV", 1, 1, 500),
        _Option("UCI_ShowWDL", False, kind="check"),
        # These do nothing. lichess-bot's stock configuration sets them, and its client refuses undeclared options.
        _Option("Threads", 1, 1, 1024),
        _Option("Hash", 1, 1, 2**20),
        _Option("Move Overhead", 0, 0, 100_000),
    )
}
_TEXTS = ("SyzygyPath", "UCI_Opponent")  # The first does nothing either.


def declarations() -> list[str]:
    texts = [f"option name {name} type string default <empty>" for name in _TEXTS]
    return [option.declaration() for option in _OPTIONS.values()] + texts


class Options:
    def __init__(self) -> None:
        self._values: dict[str, float] = {key: option.default for key, option in _OPTIONS.items()}
        self._announced_rating = 0
        self.rng = np.random.default_rng()

    def __getitem__(self, name: str) -> float:
        return self._values[name.lower()]

    def set(self, name: str, text: str) -> None:
        """A ValueError says what is wrong, and nothing has changed then."""
        if (key := name.lower()) == "uci_opponent":  # such as: GM 2800 human Name
            rating = "".join(text.split()[1:2])
            self._announced_rating = int(min(float(rating), MAX_RATING)) if rating.isdecimal() else 0
        elif key in _OPTIONS:
            self._values[key] = _OPTIONS[key].read(text)
            if key == "seed":
                self.rng = np.random.default_rng(int(self["Seed"]) or None)
        elif key not in map(str.lower, _TEXTS):
            raise ValueError(f"there is no option {name!r}")

    @property
    def rating(self) -> int:
        return int(self["UCI_Elo" if self["UCI_LimitStrength"] else "Rating"])

    @property
    def opponent_rating(self) -> int:
        return int(self["OpponentRating"]) or self._announced_rating or self.rating


def serve(path: Path, commands: Iterable[str], say: Callable[[str], None], **model: Any) -> None:
    """`model` is what else `Trained` takes."""
    if not path.exists():
        raise UserError(f"{path} does not exist. Give a run's absolute path: a GUI starts engines in another folder.")
    engine = _Engine(path, say, model)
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
    def __init__(self, path: Path, say: Callable[[str], None], model: dict[str, Any]) -> None:
        self._path, self._say, self._model = path, say, model
        self._options = Options()
        self._board: chess.Board | None = chess.Board()  # None after a position that can't be read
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
        from cm6.model.trained import Trained

        torch.set_num_threads(1)  # One position gains nothing from more, and the count would change the sums.
        Situation(chess.Board()).row()  # This loads the encoder, before a clock runs.
        with redirect_stdout(sys.stderr):  # What a task prints is not for the GUI.
            return Policy(Trained(self._path, **self._model))

    def _identify(self, words: list[str]) -> None:
        for line in (f"id name cm6 {__version__}", "id author the cm6 project", *declarations(), "uciok"):
            self._say(line)

    def _get_ready(self, words: list[str]) -> None:
        if self._policy:
            self._say("readyok")

    def _set_option(self, words: list[str]) -> None:
        name, _, text = (part.strip() for part in " ".join(words[1:]).partition(" value"))
        self._options.set(name, text)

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
        numbers = self._numbers(words)
        move = chess.Move.null() if self._board is None else self._think(self._board, numbers, words)
        self._withheld = f"bestmove {move.uci()}"
        if not {"infinite", "ponder"} & set(words):
            self._release([])

    def _numbers(self, words: list[str]) -> dict[str, float]:
        """One that can't be read is told and left out, since a GUI waits for a move in any case."""
        numbers: dict[str, float] = {}
        for name, text in pairwise([*words, ""]):
            if name in _GO_NUMBERS:
                with suppress(ValueError):
                    if abs(float(text)) <= _MOST_GO:
                        numbers[name] = float(text)
                if name not in numbers:
                    self._say(f"info string error: {name} takes a number up to {_MOST_GO}, not {text!r:.40}")
        return numbers

    def _think(self, board: chess.Board, numbers: dict[str, float], words: list[str]) -> chess.Move:
        if not (moves := list(board.legal_moves)):
            self._say(f"info depth 0 score {'mate' if board.is_check() else 'cp'} 0")
            return chess.Move.null()
        # A clock is negative once overstepped. Black's comes first, as python-chess numbers the colours.
        clocks = [max(0, numbers[name] / 1000) if name in numbers else NOT_KNOWN for name in ("btime", "wtime")]
        options, source = self._options, int(self._options["Source"])
        own, other = clocks[board.turn], clocks[not board.turn]
        situation = Situation(board, options.rating, options.opponent_rating, own, source, other)
        moves = [move for move in moves if move.uci() in words] or moves  # those after searchmoves
        (log_probs,), log_wdl = self._policy.read_situations([situation])
        listed = rank(log_probs, moves, options["Temperature"], options.rng)[: int(options["MultiPV"])]
        scores = self._scores(list(map(situation.after, listed)), has_value=log_wdl is not None)
        for number, (move, score) in enumerate(zip(listed, scores, strict=True), 1):
            self._say(f"info depth 1 multipv {number} score {score} nodes 1 pv {move.uci()}")
        self._say(f"info string probability {math.exp(log_probs[listed[0]]):.3f}")
        return listed[0]

    def _scores(self, after: list[Situation], has_value: bool) -> Iterator[str]:
        chances = chances_after(self._policy, after).tolist() if has_value else [None] * len(after)
        for one, wdl in zip(after, chances, strict=True):
            lead = centipawns_of(*wdl[:2]) if wdl else material_after(one.board)
            score = f"mate {mate}" if (mate := mate_after(one.board)) else f"cp {lead}"
            if wdl and self._options["UCI_ShowWDL"]:
                wins, not_lost = round(1000 * wdl[0]), round(1000 * (wdl[0] + wdl[1]))
                score += f" wdl {wins} {not_lost - wins} {1000 - not_lost}"
            yield score

    def _release(self, words: list[str]) -> None:
        if self._withheld:
            self._say(self._withheld)
        self._withheld = None
