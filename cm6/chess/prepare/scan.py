"""One pass over the games, on all cores, that keeps a seeded sample of each sort of state."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import numpy as np

from cm6.chess import packed
from cm6.chess.context import OPENING, SOURCES
from cm6.chess.prepare import selection
from cm6.chess.prepare.played import Reading
from cm6.chess.prepare.recipe import Recipe
from cm6.chess.prepare.states import Handles, Sample, Scratch, hashes_of, keys_of, new_states
from cm6.chess.readers import bitboards as bb
from cm6.chess.readers.lines import Lines
from cm6.chess.readers.moves import mating_moves
from cm6.chess.readers.tally import Tally
from cm6.hashing import mix
from cm6.parallel import Workers
from cm6.types import Array

_PART = 1 << 15  # plies

_FEW = 1 << 12  # states that every sample keeps, in case the other source or use gets none


@dataclass(frozen=True)
class Candidates:
    tally: Tally
    games: Array  # the usable ones
    places: list[str]  # where each of them is
    offers: list[tuple[str, Handles, Array]]  # a sample, its states, and the game of each


@dataclass(frozen=True)
class Sifter:
    """A worker's part: a batch of games in, and the states that may yet be chosen out."""

    recipe: Recipe
    table_pieces: int
    scratch: Scratch

    def sift(self, reading: Reading, thresholds: dict[str, int]) -> Candidates:
        """The thresholds only save work, so it doesn't matter how old they are."""
        played, offers = reading(), []
        for which, plies, lines in played.lines.parts(_PART):
            for name, handles, game in self._store(lines, played.games[which], played.wanted[plies], thresholds):
                offers.append((name, handles, which.start + game))
        return Candidates(played.tally, played.games, played.places, offers)

    def _store(
        self, lines: Lines, games: Array, wanted: Array, thresholds: dict[str, int]
    ) -> list[tuple[str, Handles, Array]]:
        states, hashes = new_states(lines, games["source"], games["result"])
        states["origin"]["file"], states["origin"]["game"] = games["file"][lines.line], games["number"][lines.line]
        source, held_out = games["source"][lines.line], games["held_out"][lines.line]
        training, validation = wanted & ~held_out & ~games["for_testing"][lines.line], wanted & held_out
        if self.recipe.shard:  # Another shard may train on the same context.
            validation &= states["phase"] != OPENING

        # Theory comes from training games only.
        offered = self._theory(lines, states["position"], training, thresholds)
        keys = keys_of(hashes, self.recipe.seed)
        for use, eligible in (("ordinary", training), ("validation", validation)):
            for number in self.recipe.sources:
                plies = np.flatnonzero(eligible & (source == number) & (keys <= thresholds[f"{use}{number}"]))
                offered[f"{use}{number}"] = plies, keys[plies]

        stored, places = np.zeros(len(wanted), bool), np.zeros(len(wanted), np.int64)
        for plies, _ in offered.values():
            stored[plies] = True
        places[stored] = self.scratch.append(states if stored.all() else states.compress(stored))
        precedence = mix(games["hash"][lines.line], lines.ply)
        handles = {name: Handles(keys, precedence[plies], places[plies]) for name, (plies, keys) in offered.items()}
        return [(name, handles[name], lines.line[plies]) for name, (plies, _) in offered.items()]

    def _theory(
        self, lines: Lines, positions: Array, eligible: Array, thresholds: dict[str, int]
    ) -> dict[str, tuple[Array, Array]]:
        """The plies and the keys for each pool. Far into a large input, few keys are low enough to look for a mate."""
        keys = keys_of(positions, self.recipe.seed)
        few_pieces = np.bitwise_count(bb.occupied(lines.boards)) <= self.table_pieces
        # After a repetition, a table's move might be the one that draws.
        endgame = eligible & (keys <= thresholds["endgames"]) & few_pieces & (lines.repetition == 0)
        wanted = eligible & (keys <= thresholds["mates"])
        searched, mate = np.flatnonzero(wanted | endgame), np.zeros(len(keys), bool)
        mate[searched[mating_moves(lines.boards.take(searched, axis=1)).position]] = True
        pools = {"mates": np.flatnonzero(wanted & mate), "endgames": np.flatnonzero(endgame & ~mate)}
        return {name: (plies, keys[plies]) for name, plies in pools.items()}


@dataclass(frozen=True)
class Scan:
    tally: Tally
    ordinary: list[Handles]  # by source
    validation: list[Handles]
    mates: Array  # places
    endgames: Array
    validation_share: float  # 0 if the games were too few to hold any out
    dealt_by_move: bool


def scan_games(readings: Iterable[Reading], sifter: Sifter, workers: Workers) -> Scan:
    recipe, tally = sifter.recipe, Tally()
    most_pairs = recipe.pair_limit(theory=0)
    most_theory = recipe.theory_limit(most_pairs)
    samples = {"mates": Sample(most_theory), "endgames": Sample(2 * most_theory)}
    # Theory may displace ordinary states later, and training may displace validation states: keep spares.
    limits = {"ordinary": most_pairs + most_theory, "validation": recipe.own_share(recipe.validation_states)}
    for use, limit in limits.items():
        samples |= {f"{use}{source}": Sample(max(limit, _FEW)) for source in range(SOURCES)}

    jobs = (
        partial(sifter.sift, reading, {name: sample.threshold for name, sample in samples.items()})
        for reading in readings
    )
    with closing(selection.SeenGames(sifter.scratch.path.with_name("games"))) as seen:
        for found in workers.run(jobs):
            tally.add(found.tally)
            new = seen.add(found.games["identity"], found.places, tally)
            _count(tally, found.games[new])
            for name, handles, game in found.offers:
                samples[name].offer(handles[new[game]])

    share, trainable = recipe.validation_share, [tally.games[f"plies{source}"] > 0 for source in recipe.sources]
    if tally.games["held_out"] and not (any(trainable) if recipe.deals else all(trainable)):
        share = 0.0
        _hold_out_nothing(samples, tally)
    ordinary, validation = ([samples[f"{use}{n}"].chosen() for n in range(SOURCES)] for use in limits)
    if by_move := recipe.deals and not all(map(len, ordinary)):
        ordinary = _dealt_by_move(Handles.joined(ordinary), sifter.scratch, recipe.seed)
        plies = tally.games["plies0"] + tally.games["plies1"]
        tally.games["plies0"], tally.games["plies1"] = plies - plies // 2, plies // 2
    ordinary = [handles[: limits["ordinary"]] for handles in ordinary]
    validation = [handles[: limits["validation"]] for handles in validation]
    mates, endgames = (samples[name].chosen().place for name in ("mates", "endgames"))
    return Scan(tally, ordinary, validation, mates, endgames, share, by_move)


def _hold_out_nothing(samples: dict[str, Sample], tally: Tally) -> None:
    tally.games["held_out"] = 0
    for source in range(SOURCES):
        samples[f"ordinary{source}"].offer(samples[f"validation{source}"].chosen())
        samples[f"validation{source}"] = Sample(0)
        tally.games[f"plies{source}"] += tally.games[f"held_out_plies{source}"]


def _count(tally: Tally, games: Array) -> None:
    for name in ("plies", "wanted_plies", "held_out", "for_testing", "cut_at_null_move"):
        tally.games[name] += int(games[name].sum())
    for source in range(SOURCES):
        own = games[(games["source"] == source) & ~games["for_testing"]]
        tally.games[f"plies{source}"] += int(own["wanted_plies"][~own["held_out"]].sum())
        tally.games[f"held_out_plies{source}"] += int(own["wanted_plies"][own["held_out"]].sum())


def _dealt_by_move(handles: Handles, scratch: Scratch, seed: int) -> list[Handles]:
    """One source's states, dealt to both in turn. The source is part of a context, so they get new keys."""
    states = scratch.read(handles.place)
    states["source"] = sources = np.arange(len(states)) % SOURCES
    states["context"][:, packed.PLAYERS.stop - 1] = 1 + sources
    dealt = Handles(keys_of(hashes_of(states["context"])[1], seed), handles.precedence, scratch.append(states))
    return [own[np.argsort(own.key)] for own in (dealt[source::SOURCES] for source in range(SOURCES))]
