"""`cm6 prepare chess`: games, books and tablebases in, an audited curriculum out."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cm6 import context
from cm6.curriculum.manifest import RowFormat
from cm6.curriculum.schedule import Order, paired_entries
from cm6.curriculum.writer import seal, stored_labels, write_arrays
from cm6.errors import UserError
from cm6.files import atomic_folder
from cm6.hashing import among
from cm6.parallel import worker_processes
from cm6.prepare.baselines import baselines
from cm6.prepare.finishing import pass_audit
from cm6.prepare.recipe import Recipe
from cm6.prepare.scan import GameFile, Scan, scan_games
from cm6.prepare.states import Scratch
from cm6.prepare.theory import POOLS, Theory, gather_theory
from cm6.readers import books
from cm6.readers.streams import find_files
from cm6.readers.tablebases import Tablebases
from cm6.rows import ORDINARY, SHOWINGS, SOURCES, Array

_RANDOM_ENDGAMES = "(random endgames)"  # stands for a file in their origins
_BASELINE_STATES = 200_000


@dataclass(frozen=True)
class _Choice:
    """What goes into the curriculum. The states are places in the scratch file, in the order of their context hash."""

    training: Array
    validation: Array
    ties: dict[int, Array]
    origin_files: list[str]
    report: dict[str, Any]


def prepare_chess(recipe: Recipe, out: Path | None, workers: int | None = None) -> dict[str, Any]:
    """Make the curriculum `out` and return the report. With no `out`, only report what it would hold."""
    if out is None:
        with tempfile.TemporaryDirectory() as temporary:
            return _choose(recipe, Scratch(Path(temporary, "scratch")), workers).report
    with atomic_folder(out) as folder:
        scratch = Scratch(folder / "scratch")
        choice = _choose(recipe, scratch, workers)
        write_arrays(folder, _chunks(choice, scratch))
        (folder / "scratch").unlink()
        rows = RowFormat(layout=context.LAYOUT, vocabulary=context.VOCABULARY)
        labels, order = stored_labels(folder), Order(recipe.seed, recipe.theory_layout, recipe.shuffle)
        seal(folder, rows, labels, order, paired_entries(labels, order), choice.origin_files, choice.report)
        pass_audit(folder)
    return choice.report


def _choose(recipe: Recipe, scratch: Scratch, worker_count: int | None) -> _Choice:
    games = _game_files(recipe)
    book_files = find_files(recipe.book, books.SUFFIXES)
    table_pieces = 0 if recipe.syzygy is None else Tablebases(recipe.syzygy).max_pieces
    book = books.read_books(book_files)
    files = [file.path for file in games] + book_files
    with worker_processes(worker_count) as workers:
        scan = scan_games(games, recipe, table_pieces, scratch, workers)
        ordinary = [sample.places() for sample in scan.ordinary]
        _require_both_sources(ordinary, scan, games)
        theory = gather_theory(
            scan, book, files, recipe.theory_limit(min(map(len, ordinary))), recipe, scratch, workers
        )

    ordinary = [_without_contexts(places, theory.places, scratch) for places in ordinary]
    pairs = min(recipe.pair_limit(len(theory.places)), *map(len, ordinary))
    _require_both_sources([places[:pairs] for places in ordinary], scan, games)
    room = recipe.theory_limit(pairs)
    theory = Theory(theory.places[:room], theory.pools[:room], theory.ties)
    training = np.concatenate([theory.places, *(places[:pairs] for places in ordinary)])
    held_out = [_without_contexts(sample.places(), training, scratch) for sample in scan.validation]
    validation = np.concatenate([places[: recipe.validation_states // SOURCES] for places in held_out])

    training, validation = (places[np.argsort(scratch.column("context", places))] for places in (training, validation))
    report = _report(scan, theory, pairs) | {"book_positions": len(book), "validation_states": len(validation)}
    report["validation_share"] = recipe.validation_share
    spread = training[:: 1 + len(training) // _BASELINE_STATES]
    report["baselines"] = baselines(scratch.column("y", spread), scratch.read(validation))
    return _Choice(training, validation, theory.ties, [*(file.name for file in files), _RANDOM_ENDGAMES], report)


def _game_files(recipe: Recipe) -> list[GameFile]:
    first, second = (find_files(paths, [".pgn"]) for paths in (recipe.source0, recipe.source1))
    return [GameFile(path, 0 if second else None) for path in first] + [GameFile(path, 1) for path in second]


def _require_both_sources(ordinary: list[Array], scan: Scan, games: list[GameFile]) -> None:
    for source, places in enumerate(ordinary):
        if len(places) == 0:
            names = ", ".join(str(file.path) for file in games if file.source in (source, None))
            counts, tally = scan.tally.games, scan.tally
            raise UserError(
                f"Source {source} has no usable training game in {names}. Give it more games of standard chess. "
                f"Of {counts['read']:,} games in all, {counts['validation']:,} went to validation "
                f"and {tally.skipped.total():,} were skipped.{tally.explain_skips()}"
            )


def _without_contexts(places: Array, others: Array, scratch: Scratch) -> Array:
    return places[~among(scratch.column("context", places), scratch.column("context", others))]


def _report(scan: Scan, theory: Theory, pairs: int) -> dict[str, Any]:
    tally = scan.tally
    return {
        "games_read": tally.games["read"],
        "games_used": tally.games["used"],
        "games_cut_at_null_move": tally.games["cut_at_null_move"],
        "validation_games": tally.games["validation"],
        "plies": tally.plies,
        "skipped": dict(tally.skipped),
        "first_skipped": tally.first_skipped,
        "sources": [
            {"plies": sample.offered, "kept": pairs, "cut": sample.offered - pairs} for sample in scan.ordinary
        ],
        "theory": {name: int((theory.pools == index).sum()) for index, name in enumerate(POOLS)},
        "states": SOURCES * pairs + len(theory.places),
        "schedule_entries": SOURCES * pairs + SHOWINGS * len(theory.places),
    }


def _chunks(choice: _Choice, scratch: Scratch) -> Iterator[dict[str, Array]]:
    yield {"offsets": np.zeros(1, np.uint64)}
    written = tie_total = 0
    for states in scratch.chunks(choice.training):
        theory = np.flatnonzero(states["kind"] != ORDINARY)
        theory_ties = [choice.ties[place] for place in choice.training[written + theory].tolist()]
        counts = np.ones(len(states), np.int64)
        counts[theory] = [len(ties) for ties in theory_ties]
        ties = np.repeat(states["y"], counts, axis=0)
        if theory_ties:
            ties[np.repeat(states["kind"] != ORDINARY, counts)] = np.concatenate(theory_ties)
        columns = {name: states[name] for name in ("x", "y", "source", "phase", "kind", "origin", "position")}
        yield columns | {"ties": ties, "offsets": (tie_total + np.cumsum(counts)).astype(np.uint64)}
        written, tie_total = written + len(states), tie_total + len(ties)

    states = scratch.read(choice.validation)
    yield {f"val_{name}": states[name] for name in ("x", "y", "source", "phase")}
    yield {"val_unseen": ~among(states["position"], scratch.column("position", choice.training))}
