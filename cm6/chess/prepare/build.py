"""`cm6 prepare chess`: games, books and tablebases in, an audited curriculum out."""

import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cm6.audit.review import pass_audit
from cm6.chess import context, packed
from cm6.chess.context import ORDINARY, SHOWINGS, SOURCES, TARGET_CLASSES
from cm6.chess.prepare import dealing
from cm6.chess.prepare.played import Reading, play
from cm6.chess.prepare.recipe import Recipe, within_limit
from cm6.chess.prepare.scan import Sifter, scan_games
from cm6.chess.prepare.shards import shard_record
from cm6.chess.prepare.states import Handles, Scratch, inputs_of, sort_hashes
from cm6.chess.prepare.theory import POOLS, Theory, gather_theory
from cm6.chess.readers import books
from cm6.chess.readers.batches import find_games, game_batches
from cm6.chess.readers.encoder import decode_boards
from cm6.chess.readers.moves import legal_moves
from cm6.chess.readers.tablebases import Tablebases
from cm6.chess.readers.tally import Tally
from cm6.chess.schedule import Order, paired_entries, stored_labels, summary
from cm6.data.manifest import RowFormat
from cm6.data.writer import seal, write_arrays
from cm6.errors import UserError
from cm6.files import atomic_folder
from cm6.hashing import among, mix
from cm6.parallel import worker_processes
from cm6.reading import STANDARD_INPUT, Inputs
from cm6.types import Array

_RANDOM_ENDGAMES = "(random endgames)"  # stands for a file in their origins
_BASELINE_STATES = 200_000

_SHAPE = 64, 64, TARGET_CLASSES
_BASELINE_CHUNK = 1024


@dataclass(frozen=True)
class _Choice:
    """What goes into the curriculum. The states are places in the scratch file, ordered by a hash of the context."""

    training: Array
    validation: Array
    ties: dict[int, Array]
    origin_files: list[str]
    report: dict[str, Any]
    dealt: Path | None  # where the games of all the shards are


def prepare_chess(
    recipe: Recipe, out: Path | None, workers: int | None = None, sampled: float | None = None
) -> dict[str, Any]:
    """Make the curriculum `out` and return the report. With no `out`, only report what it would hold.

    `sampled` is the share of the input that a trial reads.
    """
    workers = None if workers is None else within_limit("workers", workers)
    if out is None:
        with tempfile.TemporaryDirectory() as temporary:
            return _choose(recipe, Scratch(Path(temporary, "states")), workers, sampled or 1, None).report
    with atomic_folder(out := out.resolve()) as folder:
        with tempfile.TemporaryDirectory(dir=folder) as temporary:
            scratch = Scratch(Path(temporary, "states"))
            choice = _choose(recipe, scratch, workers, sampled or 1, None if sampled else out.parent)
            write_arrays(folder, _chunks(choice, scratch, recipe.layout))
        rows = packed.ROWS if recipe.layout == "v2" else RowFormat(layout=context.LAYOUT, vocabulary=context.VOCABULARY)
        labels, order = stored_labels(folder, recipe.sources), Order(recipe.seed, recipe.theory_layout, recipe.shuffle)
        fields = summary(labels, order) | {"origin_files": choice.origin_files}
        seal(folder, rows, paired_entries(labels, order), choice.report, recipe.passes, **fields)
        pass_audit(folder, workers=workers)
    if choice.dealt:
        dealing.clear_up(choice.dealt, out)
    return choice.report


def _choose(recipe: Recipe, scratch: Scratch, worker_count: int | None, sampled: float, home: Path | None) -> _Choice:
    """`home` is the folder that a shard shares with the others."""
    inputs = Inputs()
    sources = [find_games(paths, inputs) for paths in (recipe.source0, recipe.source1)]
    games, given_as = sources[0] + sources[1], [0] * len(sources[0]) + [1] * len(sources[1])
    book_files = list(inputs.find(recipe.book, books.SUFFIXES))
    if (games + book_files).count(STANDARD_INPUT) > 1:
        raise UserError("Standard input can be read only once. Give - to one flag, and files to the others.")
    table_pieces = 0 if recipe.syzygy is None else Tablebases(recipe.syzygy).max_pieces
    files = games + book_files
    before_games = Tally(passed_over=inputs.passed_over)
    book = books.read_books(book_files, recipe.encoding, before_games)
    batches = game_batches(games, encoding=recipe.encoding, share=sampled)
    playing = partial(play, recipe=recipe, given_as=given_as)
    dealt = dealing.shared_folder(recipe, games, home) if home and recipe.part[1] > 1 else None
    with worker_processes(worker_count) as workers:
        readings: Iterable[Reading] = (partial(playing, batch) for batch in batches)
        if recipe.shard:
            dealer = partial(dealing.deal, batches, playing, recipe, workers)
            readings = dealing.own_games(*recipe.shard, dealer, dealt, scratch.path.parent)
        scan = scan_games(readings, Sifter(recipe, table_pieces, scratch), workers)
        scan.tally.add(before_games)
        ordinary = {source: scan.ordinary[source] for source in recipe.sources}
        _require_every_source(ordinary, scan.tally, sources)
        budget = recipe.theory_limit(min(map(len, ordinary.values())))
        theory = gather_theory(scan, book, files, budget, recipe, scratch, workers)

    ordinary = {source: handles[~among(handles.key, theory.states.key)] for source, handles in ordinary.items()}
    pairs = min(recipe.pair_limit(len(theory.states)), *map(len, ordinary.values()))
    ordinary = {source: handles[:pairs] for source, handles in ordinary.items()}
    _require_every_source(ordinary, scan.tally, sources)
    theory = replace(theory, states=theory.states[: recipe.theory_limit(pairs)])
    held_out, most = [], recipe.own_share(recipe.validation_states) // len(ordinary)
    for source, own in ordinary.items():
        handles = scan.validation[source]
        held_out.append(handles[~among(handles.key, own.key) & ~among(handles.key, theory.states.key)][:most])
    training, validation = _in_storage_order([theory.states, *ordinary.values()]), _in_storage_order(held_out)

    report = _report(scan.tally, theory, [len(ordinary.get(source, ())) for source in range(SOURCES)])
    report |= {"book_positions": len(book), "validation_states": len(validation)}
    if recipe.test_share:
        report |= {"test_share": recipe.test_share, "test_games": scan.tally.games["for_testing"]}
    if recipe.shard:
        report["shard"] = shard_record(recipe, scan.tally, len(book))
        report["games_in_other_shards"] = scan.tally.games["in_other_shards"]
    report["validation_share"] = scan.validation_share
    report["too_few_to_hold_out"] = scan.validation_share != recipe.validation_share
    report["dealt_by_move"] = scan.dealt_by_move
    report["filters"] = [own.in_use() for own in recipe.filters[: 1 + bool(recipe.source1)]]
    spread = training[:: 1 + len(training) // _BASELINE_STATES]
    report["baselines"] = baselines(scratch.read(spread)["y"], scratch.read(validation))
    return _Choice(training, validation, theory.ties, [*(file.name for file in files), _RANDOM_ENDGAMES], report, dealt)


def _require_every_source(ordinary: dict[int, Handles], tally: Tally, sources: list[list[Path]]) -> None:
    for source, handles in ordinary.items():
        if len(handles) == 0:
            names, counts = ", ".join(map(str, sources[source] or sources[0])), tally.games
            left_out = counts["plies"] - counts["wanted_plies"]
            raise UserError(
                f"Source {source} has no usable training game in {names}. "
                "Give it more games of standard chess that pass any filters. "
                + (f"The filters on moves left out {left_out:,} of {counts['plies']:,} plies. " if left_out else "")
                + f"Of {tally.used + tally.skipped.total():,} games in all, {counts['held_out']:,} went to validation "
                f"and {tally.skipped.total():,} were skipped.{tally.explain_skips()}"
            )


def _in_storage_order(parts: list[Handles]) -> Array:
    """Their places. The keys are hashed again, since each part was cut at a key of its own."""
    places = np.concatenate([handles.place for handles in parts])
    return places.take(sort_hashes(np.concatenate([mix(handles.key) for handles in parts]), places)[0])


def _report(tally: Tally, theory: Theory, kept: list[int]) -> dict[str, Any]:
    offered = [tally.games[f"plies{source}"] for source in range(SOURCES)]
    return {
        "games_read": tally.games["read"],
        "games_used": tally.used,
        "games_cut_at_null_move": tally.games["cut_at_null_move"],
        "validation_games": tally.games["held_out"],
        "plies": tally.games["plies"],
        "plies_filtered_out": tally.games["plies"] - tally.games["wanted_plies"],
        **tally.losses(),
        "sources": [
            {"plies": plies, "kept": own, "cut": plies - own} for plies, own in zip(offered, kept, strict=True)
        ],
        "theory": {name: int((theory.states.precedence == index).sum()) for index, name in enumerate(POOLS)},
        "states": sum(kept) + len(theory.states),
        "schedule_entries": sum(kept) + SHOWINGS * len(theory.states),
    }


def _chunks(choice: _Choice, scratch: Scratch, layout: str) -> Iterator[dict[str, Array]]:
    yield {"offsets": np.zeros(1, np.uint64)}
    held_out, positions = scratch.read(choice.validation), np.empty(len(choice.training), np.uint64)
    target_type, hash_type = ("u1", "<u4") if layout == "v2" else ("<u2", "<u8")
    written = tie_total = 0
    for states in scratch.chunks(choice.training):
        theory = np.flatnonzero(states["kind"] != ORDINARY)
        theory_ties = [choice.ties[place] for place in choice.training[written + theory].tolist()]
        counts = np.ones(len(states), np.int64)
        counts[theory] = [len(ties) for ties in theory_ties]
        ties = np.repeat(states["y"].astype(target_type), counts, axis=0)
        if theory_ties:
            ties[np.repeat(states["kind"] != ORDINARY, counts)] = np.concatenate(theory_ties)
        positions[written : written + len(states)] = states["position"]
        columns = _stored_rows(states, layout) | {name: states[name] for name in ("kind", "origin")}
        offsets = (tie_total + np.cumsum(counts)).astype(np.uint64)
        yield columns | {"position": states["position"].astype(hash_type), "ties": ties, "offsets": offsets}
        written, tie_total = written + len(states), tie_total + len(ties)

    columns = _stored_rows(held_out, layout) | {"y": held_out["y"].astype(target_type)}
    yield {f"val_{name}": column for name, column in columns.items()}
    yield {"val_unseen": ~among(held_out["position"], positions)}


def _stored_rows(states: Array, layout: str) -> dict[str, Array]:
    labels = {name: states[name] for name in ("source", "phase")}
    if layout == "v2":
        return labels | {name: states[name] for name in ("context", "outcome")}
    return labels | {"x": inputs_of(states), "y": states["y"].astype("<u2")}


def baselines(training_targets: Array, validation: Array) -> dict[str, float]:
    """Top-1 of a random legal move, and of always playing the legal move that is most frequent in training."""
    if len(validation) == 0:
        return {}
    frequency = np.bincount(np.ravel_multi_index(tuple(training_targets.T), _SHAPE), minlength=int(np.prod(_SHAPE)))
    by_chance = by_frequency = 0.0
    for start in range(0, len(validation), _BASELINE_CHUNK):
        states = validation[start : start + _BASELINE_CHUNK]
        legal = legal_moves(decode_boards(inputs_of(states)))
        moves, best = np.ravel_multi_index(legal[1:], _SHAPE), np.zeros(len(states), np.int64)
        np.maximum.at(best, legal.position, frequency[moves] * len(frequency) + moves)
        by_chance += float((1 / np.bincount(legal.position)).sum())
        by_frequency += int((best % len(frequency) == np.ravel_multi_index(tuple(states["y"].T), _SHAPE)).sum())
    return {
        "random_legal_move": round(by_chance / len(validation), 6),
        "most_frequent_legal_move": round(by_frequency / len(validation), 6),
    }
