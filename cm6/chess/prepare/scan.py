"""One pass over the games, on all cores, that keeps a seeded sample of each sort of state."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from cm6.chess import packed
from cm6.chess.prepare.candidates import Candidates, Sifter
from cm6.chess.prepare.keys import hashes_of
from cm6.chess.prepare.sampling import Handles, Sample, keys_of
from cm6.chess.prepare.split import SeenGames
from cm6.chess.prepare.states import Scratch
from cm6.chess.readers.batches import game_batches
from cm6.chess.readers.tally import Tally
from cm6.chess.rows import SOURCES
from cm6.parallel import Workers
from cm6.types import Array

_FEW = 1 << 12  # states that every sample keeps, in case the other source or use gets none


@dataclass(frozen=True)
class Scan:
    tally: Tally
    ordinary: list[Handles]  # by source
    validation: list[Handles]
    mates: Array  # places
    endgames: Array
    validation_share: float  # 0 if the games were too few to hold any out
    dealt_by_move: bool


def scan_games(files: Sequence[Path], sifter: Sifter, workers: Workers, sampled: float = 1) -> Scan:
    recipe, tally = sifter.recipe, Tally()
    most_pairs = recipe.pair_limit(theory=0)
    most_theory = recipe.theory_limit(most_pairs)
    samples = {"mates": Sample(most_theory), "endgames": Sample(2 * most_theory)}
    # Theory may displace ordinary states later, and training may displace validation states: keep spares.
    limits = {"ordinary": most_pairs + most_theory, "validation": recipe.own_share(recipe.validation_states)}
    for use, limit in limits.items():
        samples |= {f"{use}{source}": Sample(max(limit, _FEW)) for source in range(SOURCES)}

    jobs = (
        partial(sifter.sift, batch, {name: sample.threshold for name, sample in samples.items()})
        for batch in game_batches(files, encoding=recipe.encoding, share=sampled)
    )
    with closing(SeenGames(sifter.scratch.path.with_name("games"))) as seen:
        for found in workers.run(jobs):
            new = seen.add(found.games["identity"])
            _count(tally, found, new)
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


def _count(tally: Tally, found: Candidates, new: Array) -> None:
    tally.add(found.tally)
    if not new.all():
        tally.skip("duplicate", f"{found.places[np.argmin(new)]}: it has come before", int((~new).sum()))
    games = found.games[new]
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
