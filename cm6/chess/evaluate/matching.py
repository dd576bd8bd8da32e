"""Scores a model on the moves of games."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from cm6.chess import context
from cm6.chess.context import PHASES, from_movers_side
from cm6.chess.evaluate.grading import (
    FEATURES,
    Questions,
    baseline_features,
    grade,
    questions,
    rating_bands,
    summarize,
    summarize_value,
)
from cm6.chess.play.policy import Policy
from cm6.chess.prepare.recipe import Filters
from cm6.chess.prepare.selection import (
    SeenGames,
    game_hashes,
    identified,
    is_for_testing,
    is_held_out,
    screen,
    wanted_plies,
)
from cm6.chess.readers import bitboards as bb
from cm6.chess.readers.batches import GameBatch, game_batches
from cm6.chess.readers.encoder import encode
from cm6.chess.readers.games import result_of
from cm6.chess.readers.tally import Tally
from cm6.chess.recognition import known_among, marked
from cm6.errors import UserError
from cm6.hashing import among
from cm6.parallel import Workers
from cm6.types import Array

# Maia's protocol: openings are memorized, and moves in a scramble say little.
_OPENING_PLIES = 10
_LEAST_SECONDS = 30

_BATCH_GAMES = 200

_LABEL = np.dtype([("game", "i8"), ("phase", "u1"), ("rating", "i2"), ("result", "u1"), ("features", "f4", FEATURES)])


@dataclass(frozen=True)
class Protocol:
    source: int = 0
    all_moves: bool = False
    held_out: tuple[int, float] | None = None  # a curriculum's seed and validation share, to take only those games
    encoding: str = "utf-8"
    test: bool = False  # Is that share the one for testing instead?
    filters: Filters = field(default_factory=Filters)
    keep_trained: bool = False


@dataclass(frozen=True)
class _Asked:
    """Of a batch of games."""

    tally: Tally
    ids: Array  # of the usable ones
    identified: tuple[Array, list[str]]
    chosen: Array  # which of those the protocol takes
    questions: Questions
    labels: Array
    plies: Array


def evaluate_games(
    policies: Sequence[Policy],
    paths: Sequence[Path],
    protocol: Protocol,
    trained_on: Array,
    workers: Workers,
    passed_over: Sequence[str] = (),
) -> dict[str, Any]:
    """`trained_on` has the sorted marks of the games that any of the models has had."""
    tally, graded, labelled = Tally(passed_over=list(passed_over)), [], []
    jobs = (partial(_ask, games, protocol) for games in game_batches(paths, _BATCH_GAMES, protocol.encoding))
    with closing(SeenGames()) as seen:
        for asked in workers.run(jobs):
            tally.add(asked.tally)
            games = asked.ids[seen.add(*asked.identified, tally) & asked.chosen]
            had = np.intersect1d(games, known_among(asked.plies, trained_on))
            tally.games.update(chosen=len(games), trained=len(had))
            kept = among(asked.labels["game"], games if protocol.keep_trained else np.setdiff1d(games, had))
            graded.append(grade(policies, asked.questions.take(kept)))
            labelled.append(asked.labels[kept])
    grades, labels = np.concatenate(graded), np.concatenate(labelled)
    if len(grades) == 0:
        raise UserError(_nothing_to_score(tally, protocol))

    def part(rows: Array) -> dict[str, Any]:
        return summarize(grades[rows], labels["game"][rows])

    left_out = 0 if protocol.keep_trained else tally.games["trained"]
    phases = {name: labels["phase"] == value for value, name in enumerate(PHASES)}
    return summarize(grades, labels["game"]) | {
        "games_read": tally.games["read"],
        "games_scored": (scored := len(np.unique(labels["game"]))),
        "games_with_no_move_to_score": tally.games["chosen"] - scored - left_out,
        "games_trained": tally.games["trained"],
        "keep_trained": protocol.keep_trained,
        **tally.losses(),
        "all_moves": protocol.all_moves,
        "by_phase": {name: part(rows) for name, rows in phases.items() if rows.any()},
        "by_rating": {band: part(rows) for band, rows in rating_bands(labels["rating"]).items()},
        **summarize_value(grades, labels["features"], labels["result"], labels["game"]),
    }


def _ask(games: GameBatch, protocol: Protocol) -> _Asked:
    replayed = games.replay(lambda _, text: screen(protocol.filters, text))
    chosen = np.ones(len(replayed.lines), bool)
    if protocol.held_out:
        seed, share = protocol.held_out
        chosen = (is_for_testing if protocol.test else is_held_out)(game_hashes(replayed.lines, seed), share)
    lines, texts = replayed.lines.take(np.flatnonzero(chosen)), list(compress(replayed.texts, chosen))
    rows = encode(lines, protocol.source)

    labels, results = np.zeros(len(rows.x), _LABEL), np.array(list(map(result_of, texts)), np.uint8)
    labels["game"], labels["phase"] = replayed.ids[chosen][lines.line], rows.phase
    labels["result"] = from_movers_side(results[lines.line], lines.evals, bb.black_to_move(lines.boards))["result"]
    labels["features"] = baseline_features(rows.x)
    labels["rating"] = context.RATING_STEP * context.MOVER_RATING.values(rows.x)
    plies, clocks = lines.first_ply[lines.line] + lines.ply, lines.clocks
    kept = protocol.all_moves | ((plies >= _OPENING_PLIES) & ((clocks < 0) | (clocks >= _LEAST_SECONDS)))
    kept &= wanted_plies(lines, texts, [protocol.filters] * len(texts))
    asked, marks = questions(rows.x[kept], rows.y[kept, None]), marked(rows.x, lines, replayed.ids[chosen])
    return _Asked(replayed.tally, replayed.ids, identified(replayed), chosen, asked, labels[kept], marks)


def _nothing_to_score(tally: Tally, protocol: Protocol) -> str:
    if tally.games["trained"] and not protocol.keep_trained:
        return (
            f"The model was trained on {tally.games['trained']:,} of these {tally.games['chosen']:,} games, and no "
            f"other has a "
            "move to score. Name other games, or pass --keep-trained."
        )
    if tally.games["chosen"]:
        return (
            f"Every move is in the first {_OPENING_PLIES} plies or was made with under {_LEAST_SECONDS} seconds. "
            "Pass --all-moves to score such moves too, or loosen the filters."
        )
    if tally.used:
        return f"None of the {tally.used:,} games is one that the curriculum holds out. Drop --held-out or --test."
    return tally.explain_none_used()
