"""One pass over the games, on all cores, that keeps a seeded sample of each sort of state."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from cm6 import context
from cm6.hashing import mix
from cm6.parallel import Workers
from cm6.prepare.recipe import Recipe
from cm6.prepare.split import game_hashes, is_held_out
from cm6.prepare.states import Sample, Scratch, new_states
from cm6.readers.batches import GameBatch, Tally, game_batches
from cm6.readers.encoder import Line, encode
from cm6.readers.mates import mating_moves
from cm6.rows import SOURCES, Array


@dataclass(frozen=True)
class GameFile:
    path: Path
    source: int | None  # None deals its games to both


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
    jobs = (
        partial(_read_batch, games, files[games.file].source, recipe, table_pieces)
        for games in game_batches([file.path for file in files])
    )
    for batch in workers.run(jobs):
        scan.tally.add(batch.tally)
        for source in range(SOURCES):
            ours = batch.states["source"] == source
            scan.ordinary[source].offer(batch.states[ours & ~batch.validation])
            scan.validation[source].offer(batch.states[ours & batch.validation])
        scan.mates.offer(batch.states[batch.mate])
        scan.endgames.offer(batch.states[batch.endgame])
    return scan


def _read_batch(games: GameBatch, source: int | None, recipe: Recipe, table_pieces: int) -> _Batch:
    tally, by_number = games.replay()
    lines = list(by_number.values())
    hashes = game_hashes(lines, recipe.seed)
    held_out = is_held_out(hashes, recipe.validation_share)
    sources = (mix(hashes) % SOURCES).astype(np.uint8) if source is None else np.full(len(lines), source)
    rows = encode(lines, sources.tolist())
    states = new_states(rows)
    states["source"] = sources[rows.line]
    states["origin"]["file"], states["origin"]["game"] = games.file, np.array(list(by_number), np.int64)[rows.line]
    states["precedence"] = mix(hashes[rows.line], rows.ply)
    tally.games["validation"] = int(held_out.sum())

    # Theory comes from training games only. After a repetition, a table's move might be the one that draws.
    validation = held_out[rows.line]
    mate = np.array([found for line in lines for found in _mates(line)], bool) & ~validation
    few_pieces = (rows.x[:, :64] != context.PIECE.first).sum(axis=1) <= table_pieces
    fresh = rows.x[:, context.REPETITION.slot] == context.REPETITION.first
    return _Batch(tally, states, validation, mate, few_pieces & fresh & ~mate & ~validation)


def _mates(line: Line) -> list[bool]:
    """For each position of the line, whether it has a mate in one. This takes back the line's moves."""
    found = []
    for _ in line.plies:
        line.board.pop()
        found.append(bool(mating_moves(line.board)))
    return found[::-1]
