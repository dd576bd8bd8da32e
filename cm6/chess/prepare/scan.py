"""One pass over the games, on all cores, that keeps a seeded sample of each sort of state."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from cm6.chess.prepare.candidates import Candidates, Sifter
from cm6.chess.prepare.sampling import Handles, Sample
from cm6.chess.prepare.split import SeenGames
from cm6.chess.readers.batches import Tally, game_batches
from cm6.chess.rows import SOURCES
from cm6.parallel import Workers
from cm6.types import Array


@dataclass(frozen=True)
class Scan:
    tally: Tally
    ordinary: list[Handles]  # by source
    validation: list[Handles]
    mates: Array  # places
    endgames: Array


def scan_games(files: Sequence[Path], sifter: Sifter, workers: Workers) -> Scan:
    recipe, tally = sifter.recipe, Tally()
    most_pairs = recipe.pair_limit(theory=0)
    most_theory = recipe.theory_limit(most_pairs)
    samples = {"mates": Sample(most_theory), "endgames": Sample(2 * most_theory)}
    for source in range(SOURCES):
        # Theory may displace ordinary states later, and training may displace validation states: keep spares.
        samples[f"ordinary{source}"] = Sample(most_pairs + most_theory)
        samples[f"validation{source}"] = Sample(recipe.validation_states)

    jobs = (
        partial(sifter.sift, batch, {name: sample.threshold for name, sample in samples.items()})
        for batch in game_batches(files)
    )
    with closing(SeenGames(sifter.scratch.path.with_name("games"))) as seen:
        for found in workers.run(jobs):
            new = seen.add(found.games["identity"])
            _count(tally, found, new)
            for name, handles, game in found.offers:
                samples[name].offer(handles[new[game]])
    chosen = {name: sample.chosen() for name, sample in samples.items()}
    ordinary, validation = ([chosen[f"{use}{n}"] for n in range(SOURCES)] for use in ("ordinary", "validation"))
    return Scan(tally, ordinary, validation, chosen["mates"].place, chosen["endgames"].place)


def _count(tally: Tally, found: Candidates, new: Array) -> None:
    tally.add(found.tally)
    if not new.all():
        tally.skip("duplicate", f"{found.places[np.argmin(new)]}: it has come before", int((~new).sum()))
    games = found.games[new]
    for name in ("plies", "wanted_plies", "held_out", "cut_at_null_move"):
        tally.games[name] += int(games[name].sum())
    for source in range(SOURCES):
        training = games[(games["source"] == source) & ~games["held_out"]]
        tally.games[f"plies{source}"] += int(training["wanted_plies"].sum())
