"""`cm6 prepare chess --dry-run`: prepares a sample of the games, and works out what all of them would take."""

import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from cm6.chess.context import SOURCES
from cm6.chess.prepare.build import prepare_chess
from cm6.chess.prepare.recipe import Recipe
from cm6.chess.readers import books
from cm6.chess.readers.batches import find_games
from cm6.chess.readers.streams import read_pgn
from cm6.chess.readers.tablebases import Tablebases
from cm6.errors import UserError
from cm6.reading import Inputs

SAMPLE = 24 << 20  # characters of PGN, or a twentieth of it for python-chess
_SMALL = 8  # A sample that is so many times smaller shows how much of the cost is fixed.
_COUNTS = (
    *("games_read", "games_used", "games_cut_at_null_move", "validation_games", "plies", "plies_filtered_out"),
    *("skipped", "unread", "sources", "theory", "states", "schedule_entries", "test_games", "games_in_other_shards"),
)


class _Trial(NamedTuple):
    report: dict[str, Any]
    seconds: float
    disk_bytes: int


def estimate(recipe: Recipe, workers: int | None = None) -> dict[str, Any]:
    """The report of `prepare_chess` with an `estimate`. A pipe has no size, so it is read whole and gets none."""
    recipe = replace(recipe, passes=1)
    files = find_games([*recipe.source0, *recipe.source1])
    if not all(file.is_file() for file in files):
        return prepare_chess(recipe, None, workers)
    share = SAMPLE / (1 if recipe.compiled else 20) / max(1, _characters(files, recipe.encoding))
    if share >= 1:
        whole = _trial(recipe, 1, workers)
        return whole.report | _estimate(1, whole.seconds, whole.disk_bytes)

    Inputs().find(recipe.book, books.SUFFIXES)
    if recipe.syzygy:
        Tablebases(recipe.syzygy)
    first, second = (replace(own, since=None, before=None) for own in recipe.filters)  # A dump is in order of time.
    games_alone = replace(recipe, book=(), syzygy=None, validation_states=0, filters=(first, second))
    try:
        large = _trial(games_alone, share, workers)  # The first may have to compile.
    except UserError as error:
        cause = f"A dry run reads the first {100 * share:.2g}% of the input, while `--dry-run exact` reads all of it"
        raise UserError(f"{cause}. In the part that was read: {error}") from error
    seconds = _fastest(games_alone, share, workers, large.seconds)
    small = _fastest(games_alone, share / _SMALL, workers, seconds)
    fixed = min(max(0.0, (_SMALL * small - seconds) / (_SMALL - 1)), seconds / 2)
    report = large.report | {name: _scaled(large.report[name], 1 / share) for name in _COUNTS if name in large.report}
    offered = report["plies"] * report["validation_games"] // report["games_used"]
    report["validation_states"] = min(offered, recipe.own_share(recipe.validation_states))
    report["states"] = min(report["states"], recipe.state_limit)
    return report | _estimate(share, fixed + (seconds - fixed) / share, large.disk_bytes / share)


def _characters(files: Sequence[Path], encoding: str) -> float:
    """In all the files. For each ending, the start of the largest shows how tightly they are packed."""
    total = 0.0
    for suffix in {file.suffix for file in files}:
        sizes = {file: file.stat().st_size for file in files if file.suffix == suffix}
        read, characters = list[int](), 0
        texts = read_pgn(max(sizes, key=sizes.__getitem__), read.append, encoding)
        for block in (block for _, blocks in texts for block in blocks):
            if (characters := characters + len(block)) > 8 << 20:
                break
        total += sum(sizes.values()) * characters / max(1, sum(read))
    return total


def _fastest(recipe: Recipe, share: float, workers: int | None, so_far: float) -> float:
    """A sample that gives no curriculum says nothing of the time."""
    try:
        return min(so_far, _trial(recipe, share, workers).seconds)
    except UserError:
        return so_far


def _trial(recipe: Recipe, share: float, workers: int | None) -> _Trial:
    if share < 1:
        states = max(SOURCES, min(round(share * recipe.state_limit), SAMPLE))
        recipe = replace(recipe, max_states=states * recipe.part[1])
    with tempfile.TemporaryDirectory() as temporary:
        out, started = Path(temporary, "sample"), time.perf_counter()
        report = prepare_chess(recipe, out, workers, share)
        return _Trial(report, time.perf_counter() - started, sum(file.stat().st_size for file in out.iterdir()))


def _scaled(counts: Any, factor: float) -> Any:
    if isinstance(counts, dict):
        return {name: _scaled(count, factor) for name, count in counts.items()}
    return [_scaled(count, factor) for count in counts] if isinstance(counts, list) else round(counts * factor)


def _estimate(share: float, seconds: float, disk_bytes: float) -> dict[str, Any]:
    return {"estimate": {"sampled_share": share, "seconds": round(seconds, 1), "disk_bytes": round(disk_bytes)}}
