"""A worker's part of the scan: a batch of games in, and the states that may yet be chosen out."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cm6.chess.prepare.filters import Filters
from cm6.chess.prepare.recipe import Recipe
from cm6.chess.prepare.sampling import Handles, keys_of
from cm6.chess.prepare.shards import own_games
from cm6.chess.prepare.split import game_hashes, identities, is_for_testing, is_held_out
from cm6.chess.prepare.states import Scratch, new_states
from cm6.chess.prepare.wanted import screen, wanted_plies
from cm6.chess.readers import bitboards as bb
from cm6.chess.readers.batches import GameBatch, Replayed
from cm6.chess.readers.games import result_of
from cm6.chess.readers.lines import Lines
from cm6.chess.readers.moves import mating_moves
from cm6.chess.readers.pgn import GameText
from cm6.chess.readers.tally import Tally
from cm6.chess.rows import OPENING, SOURCES
from cm6.hashing import mix
from cm6.types import Array

GAME = np.dtype(
    [
        ("identity", "u8"),
        ("hash", "u8"),
        ("file", "u4"),
        ("number", "u4"),
        ("source", "u1"),
        ("result", "u1"),
        ("held_out", "?"),
        ("for_testing", "?"),
        ("cut_at_null_move", "?"),
        ("plies", "i8"),
        ("wanted_plies", "i8"),
    ],
    align=True,
)

_PART = 1 << 15  # plies


@dataclass(frozen=True)
class Candidates:
    tally: Tally
    games: Array  # the usable ones
    places: list[str]  # where each of them is
    offers: list[tuple[str, Handles, Array]]  # a sample, its states, and the game of each


@dataclass(frozen=True)
class Sifter:
    recipe: Recipe
    given_as: Sequence[int]  # each file's source on the command line
    table_pieces: int
    scratch: Scratch

    def sift(self, batch: GameBatch, thresholds: dict[str, int]) -> Candidates:
        """The thresholds only save work, so it doesn't matter how old they are."""
        own = own_games(batch, self.recipe) if self.recipe.shard else batch
        replayed = own.replay(self._screen, together=self.recipe.compiled)
        games, offers = self._games(replayed), []
        for which, lines in replayed.lines.parts(_PART):
            wanted = wanted_plies(lines, replayed.texts[which], list(map(self._filters, replayed.file[which].tolist())))
            games["wanted_plies"][which] = np.bincount(lines.line[wanted], minlength=len(lines))
            for name, handles, game in self._store(lines, games[which], wanted, thresholds):
                offers.append((name, handles, which.start + game))
        return Candidates(replayed.tally, games, [text.place for text in replayed.texts], offers)

    def _filters(self, file: int) -> Filters:
        return self.recipe.filters[self.given_as[file]]

    def _screen(self, file: int, text: GameText) -> None:
        screen(self._filters(file), text)

    def _games(self, replayed: Replayed) -> Array:
        games = np.zeros(len(replayed.lines), GAME)
        games["hash"] = hashes = game_hashes(replayed.lines, self.recipe.seed)
        games["identity"] = identities(hashes, replayed.lines, replayed.texts)
        games["file"], games["number"], games["plies"] = replayed.file, replayed.number, replayed.lines.lengths
        games["source"] = mix(hashes) % SOURCES if self.recipe.deals else np.take(self.given_as, replayed.file)
        games["held_out"] = is_held_out(hashes, self.recipe.validation_share)
        games["for_testing"] = is_for_testing(hashes, self.recipe.test_share)
        games["result"] = list(map(result_of, replayed.texts))
        games["cut_at_null_move"] = replayed.cut_at_null_move
        return games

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
        return [
            (name, Handles(keys, precedence[plies], places[plies]), lines.line[plies])
            for name, (plies, keys) in offered.items()
        ]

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
