"""Cuts PGN files into batches of games for worker processes, and keeps count of what became of each game."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import chess
import numpy as np
from tqdm import tqdm

from cm6.errors import UserError
from cm6.readers.encoder import Line
from cm6.readers.games import Unusable, replay
from cm6.readers.pgn import GameText, split_games
from cm6.readers.streams import read_lines
from cm6.rows import Array

_BATCH_CHARACTERS = 100_000


@dataclass
class Tally:
    games: Counter[str] = field(default_factory=Counter)  # read, used, cut_at_null_move, and whatever callers add
    skipped: Counter[str] = field(default_factory=Counter)
    first_skipped: dict[str, str] = field(default_factory=dict)
    plies: int = 0

    def add(self, other: "Tally") -> None:
        self.games += other.games
        self.skipped += other.skipped
        self.first_skipped = other.first_skipped | self.first_skipped
        self.plies += other.plies

    def explain_skips(self) -> str:
        return "".join(f"\n  {why}: {count:,}, first {self.first_skipped[why]}" for why, count in self.skipped.items())

    def explain_none_used(self) -> str:
        return f"None of the {self.games['read']:,} games is usable. Give standard chess.{self.explain_skips()}"


@dataclass(frozen=True)
class GameBatch:
    file: int  # an index into the paths
    name: str
    first_game: int  # its number in the file, from 1
    texts: list[GameText]

    def replay(self) -> tuple[Tally, dict[int, Line]]:
        """The usable games, by their number in the file."""
        tally, lines = Tally(Counter(read=len(self.texts))), {}
        for number, text in enumerate(self.texts, self.first_game):
            try:
                game = replay(text)
            except Unusable as why:
                tally.skipped[why.reason] += 1
                tally.first_skipped.setdefault(why.reason, f"{self.name}, line {text.line}: {why}")
            else:
                tally.games.update(used=1, cut_at_null_move=int(game.cut_at_null_move))
                tally.plies += len(game.line.plies)
                lines[number] = game.line
        return tally, lines

    def ids(self, numbers: Iterable[int]) -> Array:
        """Numbers for these games that no game of another file has."""
        return (self.file << 32) + np.fromiter(numbers, np.int64)


def game_batches(paths: Sequence[Path]) -> Iterator[GameBatch]:
    """Every game of the files in order, under a progress bar."""
    size, games = sum(path.stat().st_size for path in paths), 0
    with tqdm(desc="games", total=size, unit="B", unit_scale=True, disable=None) as progress:
        for file, path in enumerate(paths):
            for first_game, texts in _split_file(path, progress.update):
                games += len(texts)
                progress.set_postfix_str(f"{games:,} read", refresh=False)
                yield GameBatch(file, path.name, first_game, texts)


def _split_file(path: Path, advance: Callable[[int], object]) -> Iterator[tuple[int, list[GameText]]]:
    """A file's games in batches, each with the number of its first game."""
    texts: list[GameText] = []
    first_game, characters, is_pgn = 1, 0, False
    for text in split_games(read_lines(path, advance), path):
        is_pgn = is_pgn or bool(text.tags) or _starts_with_a_move(text)
        texts.append(text)
        characters += 100 + sum(map(len, text.lines))
        if characters > _BATCH_CHARACTERS:
            yield first_game, texts
            texts, first_game, characters = [], first_game + len(texts), 0
    if not is_pgn:
        raise UserError(f"{path} is not PGN: it has neither tags nor moves. Check what it holds.")
    yield first_game, texts


def _starts_with_a_move(text: GameText) -> bool:
    first_word = next((token for kind, token in text.tokens() if kind == "move"), "")
    return bool(chess.SAN_REGEX.match(first_word))
