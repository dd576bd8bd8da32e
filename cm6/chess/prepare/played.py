"""Games as `prepare` has read and replayed them: their lines, who they are, and which of their moves are wanted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from cm6.chess.context import SOURCES
from cm6.chess.prepare import selection
from cm6.chess.prepare.recipe import Recipe
from cm6.chess.readers.batches import GameBatch
from cm6.chess.readers.games import result_of
from cm6.chess.readers.lines import Lines
from cm6.chess.readers.tally import Tally
from cm6.hashing import mix
from cm6.types import Array

GAME = np.dtype(
    [
        ("identity", "<u8"),
        ("hash", "<u8"),
        ("file", "<u4"),
        ("number", "<u4"),
        ("source", "u1"),
        ("result", "u1"),
        ("held_out", "?"),
        ("for_testing", "?"),
        ("cut_at_null_move", "?"),
        ("plies", "<i8"),
        ("wanted_plies", "<i8"),
    ],
    align=True,
)


@dataclass(frozen=True)
class Played:
    tally: Tally
    games: Array  # the usable ones
    places: list[str]  # where each of them is
    lines: Lines
    wanted: Array  # by ply


Reading = Callable[[], Played]  # of one batch, for a worker to do


def play(batch: GameBatch, recipe: Recipe, given_as: Sequence[int]) -> Played:
    """`given_as` has each file's source on the command line."""
    replayed = batch.replay(lambda file, text: selection.screen(recipe.filters[given_as[file]], text), recipe.compiled)
    lines, texts, sources = replayed.lines, replayed.texts, np.take(given_as, replayed.file)
    wanted = selection.wanted_plies(lines, texts, [recipe.filters[source] for source in sources.tolist()])
    games = np.zeros(len(lines), GAME)
    games["hash"] = hashes = selection.game_hashes(lines, recipe.seed)
    games["identity"] = selection.identities(hashes, lines, texts)
    games["file"], games["number"], games["plies"] = replayed.file, replayed.number, lines.lengths
    games["source"] = mix(hashes) % SOURCES if recipe.deals else sources
    games["held_out"] = selection.is_held_out(hashes, recipe.validation_share)
    games["for_testing"] = selection.is_for_testing(hashes, recipe.test_share)
    games["result"], games["cut_at_null_move"] = list(map(result_of, texts)), replayed.cut_at_null_move
    games["wanted_plies"] = np.add.reduceat(wanted, lines.starts, dtype=np.int64)
    return Played(replayed.tally, games, [text.place for text in texts], lines, wanted)
