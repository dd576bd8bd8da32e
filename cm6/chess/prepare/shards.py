"""Shards: curricula that each hold their own share of one input's games, and the mix that joins them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from cm6 import mix as mixing
from cm6.chess.prepare.recipe import Recipe
from cm6.chess.readers.tally import Tally
from cm6.data.manifest import read_manifest
from cm6.data.passes import check_passes
from cm6.errors import UserError
from cm6.store.identity import describe, differences

_NOT_COMPARED = "source0", "source1", "book", "syzygy", "reader", "shard", "passes"


def shard_flags(recipe: Recipe) -> dict[str, Any]:
    """Those that all the shards of one input share."""
    flags = {name: value for name, value in asdict(recipe).items() if name not in _NOT_COMPARED}
    flags["filters"] = [own.in_use() for own in recipe.filters]
    return flags | {"paths_by_source": [len(recipe.source0), len(recipe.source1)], "shards": recipe.part[1]}


def shard_record(recipe: Recipe, tally: Tally, book_positions: int) -> dict[str, Any]:
    """For the report. All the shards of one input have the same `made_from`."""
    made_from = shard_flags(recipe) | {"games": tally.games["read"], "games_hash": tally.games["input_hash"]}
    return {"number": recipe.part[0], "made_from": made_from | {"book": book_positions, "syzygy": bool(recipe.syzygy)}}


def made_beside(shard: Path) -> Iterator[int]:
    """The numbers of this shard, and of the others of its input that are in the same folder."""
    made_from = read_manifest(shard).preparation["shard"]["made_from"]
    for folder in (folder for folder in shard.parent.iterdir() if folder == shard or not folder.name.startswith(".")):
        with suppress(UserError, OSError):
            if (other := read_manifest(folder).preparation.get("shard")) and other["made_from"] == made_from:
                yield other["number"]


def join_shards(folders: Sequence[Path], out: Path, passes: float = 1) -> dict[str, Any]:
    """Make the mix `out` of all the shards of one input, and return its report."""
    check_passes(passes)
    by_number: dict[int, Path] = {}
    made_from = None
    for folder in folders:
        if not (shard := read_manifest(folder).preparation.get("shard")):
            raise UserError(
                f"{folder} is not a shard. Name folders from `cm6 prepare chess --shard`, or use `cm6 mix`."
            )
        made_from = made_from or shard["made_from"]
        if changes := differences(made_from, shard["made_from"]):
            cause = describe(changes, f"in {folders[0]}", f"in {folder}", most=2)
            raise UserError(f"The shards need the same input and flags, but {cause}. Prepare one of them again.")
        if by_number.setdefault(shard["number"], folder.resolve()) != folder.resolve():
            raise UserError(
                f"{by_number[shard['number']]} and {folder} are both shard {shard['number']}. Name only one of them."
            )
    if made_from is None:
        raise UserError("There are no shards to join. Name their folders.")
    if missing := [str(number) for number in range(1, made_from["shards"] + 1) if number not in by_number]:
        raise UserError(f"Of {made_from['shards']} shards, these are missing: {','.join(missing)}. Prepare them.")
    parts = {str(by_number[number]): {"passes": passes} for number in sorted(by_number)}
    return mixing.mix(mixing.Recipe.model_validate({"stages": [{"parts": parts}], "seed": made_from["seed"]}), out)
