"""One pass over the games, on all cores, that keeps a seeded sample of each sort of state."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import chess
import numpy as np
from tqdm import tqdm

from cm6 import context
from cm6.errors import UserError
from cm6.hashing import mix
from cm6.parallel import Workers
from cm6.prepare.recipe import Recipe
from cm6.prepare.states import Sample, Scratch, new_states
from cm6.readers.encoder import Line, encode
from cm6.readers.games import Unusable, replay
from cm6.readers.mates import mating_moves
from cm6.readers.pgn import GameText, split_games
from cm6.readers.streams import read_lines
from cm6.rows import SOURCES, Array

_BATCH_CHARACTERS = 100_000


@dataclass(frozen=True)
class GameFile:
    path: Path
    source: int | None  # None deals its games to both


@dataclass
class Tally:
    games: Counter[str] = field(default_factory=Counter)  # read, used, validation, cut_at_null_move
    skipped: Counter[str] = field(default_factory=Counter)
    first_skipped: dict[str, str] = field(default_factory=dict)
    plies: int = 0

    def add(self, other: "Tally") -> None:
        self.games += other.games
        self.skipped += other.skipped
        self.first_skipped = other.first_skipped | self.first_skipped
        self.plies += other.plies


@dataclass(frozen=True)
class Scan:
    tally: Tally
    ordinary: list[Sample]  # by source
    validation: list[Sample]
    mates: Sample
    endgames: Sample


@dataclass(frozen=True)
class _Batch:
    """The states of a few games. The flags say, for each, what it may be used for."""

    tally: Tally
    states: Array
    validation: Array
    mate: Array
    endgame: Array


def scan_games(
    files: Sequence[GameFile], recipe: Recipe, table_pieces: int, scratch: Scratch, workers: Workers
) -> Scan:
    sample = partial(Sample, scratch, seed=recipe.seed)
    most_pairs = recipe.pair_limit(theory=0)
    most_theory = recipe.theory_limit(most_pairs)
    scan = Scan(
        Tally(),
        # Theory may displace ordinary states later, and training may displace validation states: keep spares.
        ordinary=[sample("context", most_pairs + most_theory) for _ in range(SOURCES)],
        validation=[sample("context", recipe.validation_states) for _ in range(SOURCES)],
        mates=sample("position", most_theory),
        endgames=sample("position", 2 * most_theory),
    )
    size = sum(file.path.stat().st_size for file in files)
    with tqdm(desc="games", total=size, unit="B", unit_scale=True, disable=None) as progress:
        jobs = (
            partial(_read_batch, texts, first_game, index, file, recipe, table_pieces)
            for index, file in enumerate(files)
            for first_game, texts in _batches(file.path, progress.update)
        )
        for batch in workers.run(jobs):
            scan.tally.add(batch.tally)
            for source in range(SOURCES):
                ours = batch.states["source"] == source
                scan.ordinary[source].offer(batch.states[ours & ~batch.validation])
                scan.validation[source].offer(batch.states[ours & batch.validation])
            scan.mates.offer(batch.states[batch.mate])
            scan.endgames.offer(batch.states[batch.endgame])
            progress.set_postfix_str(f"{scan.tally.games['read']:,} read", refresh=False)
    return scan


def _batches(path: Path, advance: Callable[[int], object]) -> Iterator[tuple[int, list[GameText]]]:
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


def _read_batch(
    texts: list[GameText], first_game: int, index: int, file: GameFile, recipe: Recipe, table_pieces: int
) -> _Batch:
    tally = Tally(Counter(read=len(texts)))
    lines, numbers = [], []
    for number, text in enumerate(texts, first_game):
        try:
            game = replay(text)
        except Unusable as why:
            tally.skipped[why.reason] += 1
            tally.first_skipped.setdefault(why.reason, f"{file.path.name}, line {text.line}: {why}")
        else:
            tally.games.update(used=1, cut_at_null_move=int(game.cut_at_null_move))
            lines.append(game.line)
            numbers.append(number)

    hashes = np.array([_game_hash(line, recipe.seed) for line in lines], np.uint64)
    held_out = hashes < int(recipe.validation_share * 2**64)
    sources = (mix(hashes) % SOURCES).astype(np.uint8) if file.source is None else np.full(len(lines), file.source)
    rows = encode(lines, sources.tolist())
    states = new_states(rows)
    states["source"] = sources[rows.line]
    states["origin"]["file"], states["origin"]["game"] = index, np.array(numbers, np.int64)[rows.line]
    states["precedence"] = mix(hashes[rows.line], rows.ply)
    tally.games["validation"], tally.plies = int(held_out.sum()), len(states)

    # Theory comes from training games only. After a repetition, a table's move might be the one that draws.
    validation = held_out[rows.line]
    mate = np.array([found for line in lines for found in _mates(line)], bool) & ~validation
    few_pieces = (rows.x[:, :64] != context.PIECE.first).sum(axis=1) <= table_pieces
    fresh = rows.x[:, context.REPETITION.slot] == context.REPETITION.first
    return _Batch(tally, states, validation, mate, few_pieces & fresh & ~mate & ~validation)


def _game_hash(line: Line, seed: int) -> int:
    """A hash of the play alone, so that copies of a game fall on the same side of the validation split."""
    play = repr(line.plies[0]).encode() + bytes(value for ply in line.plies for value in ply[-3:])
    return int.from_bytes(hashlib.sha256(b"%d:%b" % (seed, play)).digest()[:8], "little")


def _mates(line: Line) -> list[bool]:
    """For each position of the line, whether it has a mate in one. This takes back the line's moves."""
    found = []
    for _ in line.plies:
        line.board.pop()
        found.append(bool(mating_moves(line.board)))
    return found[::-1]
