"""The options of the UCI engine: how they are declared, and what they are set to."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from cm6.chess.context import DEFAULT_RATING
from cm6.chess.play.player import MAX_RATING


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
