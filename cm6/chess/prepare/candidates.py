"""A worker's part of the scan: a batch of games in, and the states that may yet be chosen out."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cm6.chess.context import context_hashes, position_hashes
from cm6.chess.prepare.filters import Filters
from cm6.chess.prepare.recipe import Recipe
from cm6.chess.prepare.sampling import Handles, keys_of
from cm6.chess.prepare.split import game_hashes, identities, is_held_out
from cm6.chess.prepare.states import Scratch, new_states
from cm6.chess.readers import bitboards as bb
from cm6.chess.readers.batches import GameBatch, Replayed
from cm6.chess.readers.encoder import encode
from cm6.chess.readers.games import Unusable, ratings_of
from cm6.chess.readers.lines import Lines
from cm6.chess.readers.moves import mating_moves
from cm6.chess.readers.pgn import GameText
from cm6.chess.readers.tally import Tally
from cm6.chess.rows import SOURCES
from cm6.hashing import mix
from cm6.types import Array

GAME = np.dtype(
    [
        ("identity", "u8"),
        ("hash", "u8"),
        ("file", "u4"),
        ("number", "u4"),
        ("source", "u1"),
        ("held_out", "?"),
        ("cut_at_null_move", "?"),
        ("wanted_sides", "?", 2),
        ("skip_plies", "i8"),
        ("min_clock", "i8"),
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
        replayed = batch.replay(self._screen, together=self.recipe.reader == "arrays")
        games, offers = self._games(replayed), []
        for which, lines in replayed.lines.parts(_PART):
            wanted = _wanted(lines, games[which])
            games["wanted_plies"][which] = np.bincount(lines.line[wanted], minlength=len(lines))
            for name, handles, game in self._store(lines, games[which], wanted, thresholds):
                offers.append((name, handles, which.start + game))
        return Candidates(replayed.tally, games, [text.place for text in replayed.texts], offers)

    def _filters(self, file: int) -> Filters:
        return self.recipe.filters[self.given_as[file]]

    def _screen(self, file: int, text: GameText) -> None:
        if refusal := self._filters(file).refusal(text.tags, ratings_of(text), text.timing.control):
            raise Unusable(*refusal)

    def _games(self, replayed: Replayed) -> Array:
        games, filters = np.zeros(len(replayed.lines), GAME), list(map(self._filters, replayed.file.tolist()))
        games["hash"] = hashes = game_hashes(replayed.lines, self.recipe.seed)
        games["identity"] = identities(hashes, replayed.lines, replayed.texts)
        games["file"], games["number"], games["plies"] = replayed.file, replayed.number, replayed.lines.lengths
        games["source"] = np.take(self.given_as, replayed.file) if self.recipe.source1 else mix(hashes) % SOURCES
        games["held_out"] = is_held_out(hashes, self.recipe.validation_share)
        games["cut_at_null_move"] = replayed.cut_at_null_move
        sides = [own.wanted_sides(text.tags) for own, text in zip(filters, replayed.texts, strict=True)]
        games["wanted_sides"] = np.reshape(sides, (-1, 2))
        games["skip_plies"] = [own.skip_plies for own in filters]
        games["min_clock"] = [own.min_clock for own in filters]
        return games

    def _store(
        self, lines: Lines, games: Array, wanted: Array, thresholds: dict[str, int]
    ) -> list[tuple[str, Handles, Array]]:
        rows = encode(lines, games["source"])
        source, held_out = games["source"][lines.line], games["held_out"][lines.line]
        training, validation = wanted & ~held_out, wanted & held_out

        # Theory comes from training games only.
        offered = self._theory(lines, rows.x, training, thresholds)
        keys = keys_of(context_hashes(rows.x), self.recipe.seed)
        for use, eligible in (("ordinary", training), ("validation", validation)):
            for number in range(SOURCES):
                plies = np.flatnonzero(eligible & (source == number) & (keys <= thresholds[f"{use}{number}"]))
                offered[f"{use}{number}"] = plies, keys[plies]

        stored, places = np.zeros(len(wanted), bool), np.zeros(len(wanted), np.int64)
        for plies, _ in offered.values():
            stored[plies] = True
        states, game = new_states(rows.take(np.flatnonzero(stored))), lines.line[stored]
        states["source"], states["origin"]["ply"] = source[stored], lines.ply[stored]
        states["origin"]["file"], states["origin"]["game"] = games["file"][game], games["number"][game]
        places[stored], precedence = self.scratch.append(states), mix(games["hash"][lines.line], lines.ply)
        return [
            (name, Handles(keys, precedence[plies], places[plies]), lines.line[plies])
            for name, (plies, keys) in offered.items()
        ]

    def _theory(
        self, lines: Lines, x: Array, eligible: Array, thresholds: dict[str, int]
    ) -> dict[str, tuple[Array, Array]]:
        """The plies and the keys for each pool. Far into a large input, few keys are low enough to look for a mate."""
        keys = keys_of(position_hashes(x), self.recipe.seed)
        few_pieces = np.bitwise_count(np.bitwise_or.reduce(lines.boards[: bb.BLACK])) <= self.table_pieces
        # After a repetition, a table's move might be the one that draws.
        endgame = eligible & (keys <= thresholds["endgames"]) & few_pieces & (lines.repetition == 0)
        wanted = eligible & (keys <= thresholds["mates"])
        searched, mate = np.flatnonzero(wanted | endgame), np.zeros(len(keys), bool)
        mate[searched[mating_moves(lines.boards.take(searched, axis=1)).position]] = True
        pools = {"mates": np.flatnonzero(wanted & mate), "endgames": np.flatnonzero(endgame & ~mate)}
        return {name: (plies, keys[plies]) for name, plies in pools.items()}


def _wanted(lines: Lines, games: Array) -> Array:
    """Which plies pass the filters on moves. An unknown clock passes."""
    return (
        games["wanted_sides"][lines.line, bb.black_to_move(lines.boards)]
        & (lines.ply >= games["skip_plies"][lines.line])
        & ((lines.clocks < 0) | (lines.clocks >= games["min_clock"][lines.line]))
    )
