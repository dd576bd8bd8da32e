"""From a recipe to a curriculum that holds only a schedule and a manifest."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from cm6.audit.finishing import pass_audit
from cm6.data.curriculum import Curriculum, showing_counts
from cm6.data.gate import open_verified
from cm6.data.manifest import Part, read_manifest, write_manifest
from cm6.data.overlap import among_states, note_overlap
from cm6.data.passes import MOST_SHOWINGS, entry_count
from cm6.data.writer import seal
from cm6.errors import UserError
from cm6.files import atomic_folder
from cm6.mix.order import Stream, interleaved
from cm6.mix.recipe import MOST_ENTRIES, MOST_PARTS, Recipe, Stage
from cm6.report.curricula import STAGE_HEADER, stage_rows
from cm6.store.identity import describe, differences
from cm6.tables import table
from cm6.types import Array


def mix(recipe: Recipe, out: Path | None) -> dict[str, Any]:
    """Without `out`, only report."""
    if out is None:
        return _planned(recipe, _names(recipe.parts))[2]
    with atomic_folder(out) as folder:
        return _write(recipe, folder, _names(recipe.parts))


def with_passes(prepare: Callable[[Path], dict[str, Any]], out: Path, passes: float, seed: int) -> dict[str, Any]:
    """A mix of one part, which `prepare` makes inside it."""
    entry_count(2**40, passes)
    with atomic_folder(out) as folder:
        report = prepare(folder / "part")
        mixed = _write(Recipe((Stage({folder / "part": Fraction(str(passes))}),), seed), folder, ["part"])
    return report | {"schedule_entries": mixed["schedule_entries"]}


def _names(paths: Sequence[Path]) -> list[str]:
    """Their folders', which are also parts of TensorBoard's tags."""
    names = [re.sub(r"[^\w.-]", "_", path.name) for path in paths]
    return [name if names.index(name) == index else f"{name}#{index}" for index, name in enumerate(names)]


def _planned(recipe: Recipe, names: list[str]) -> tuple[dict[str, Curriculum], Array, dict[str, Any]]:
    """The parts, flags for the validation rows that are states too, and the report."""
    if len(names) > MOST_PARTS:
        raise UserError(f"The recipe has {len(names):,} parts, and the limit is {MOST_PARTS}.")
    _check_alike(recipe.parts)
    parts = dict(zip(names, map(open_verified, recipe.parts), strict=True))
    lengths = [len(part.schedule) for part in parts.values()]
    stages = [_counts(stage, dict(zip(recipe.parts, lengths, strict=True))) for stage in recipe.stages]
    if empty := [number for number, counts in enumerate(stages, 1) if not any(counts)]:
        raise UserError(f"Stage {empty[0]} has no entries. Give it more, or leave it out.")
    for (name, part), length, total in zip(parts.items(), lengths, map(sum, zip(*stages, strict=True)), strict=True):
        if (most := -(-total // length) * int(showing_counts(part).max())) > MOST_SHOWINGS:
            raise UserError(
                f"{total / length:,.2f} passes over {name} would show a state {most:,} times, "
                f"and the limit is {MOST_SHOWINGS}. Give it less."
            )
    if (entries := sum(map(sum, stages))) > MOST_ENTRIES:
        raise UserError(f"The mix would have {entries:,} entries, and the limit is {MOST_ENTRIES:,}.")
    shared = _in_other_parts(parts)
    seen = np.concatenate([shared[name] | part.in_training()[0] for name, part in parts.items()])
    return (
        parts,
        seen,
        {
            "states": sum(part.states for part in parts.values()),
            "validation_states": sum(part.manifest.validation_states for part in parts.values()),
            "schedule_entries": entries,
            "stages": [
                {
                    name: {"entries": count, "passes": count / length, "share": count / sum(counts)}
                    for name, count, length in zip(names, counts, lengths, strict=True)
                }
                for counts in stages
            ],
            "validation_in_other_parts": {name: int(flags.sum()) for name, flags in shared.items()},
        },
    )


def _check_alike(paths: Sequence[Path]) -> None:
    first, *others = (read_manifest(path).rows.model_dump(mode="json") for path in paths)
    for path, rows in zip(paths[1:], others, strict=True):
        changes = differences(first, rows)
        if not first["block_size"]:
            changes.pop("vocabulary", None)  # Of ready-made rows, it is only the largest token that they have.
        if changes:
            hint = " If their tokenizer is one, prepare both with one --vocabulary." * (list(changes) == ["vocabulary"])
            raise UserError(
                f"A mix's parts need one kind of rows, one shape and one tokenizer, but "
                f"{describe(changes, f'in {paths[0]}', f'in {path}', most=1)}.{hint}"
            )


def _counts(stage: Stage, lengths: Mapping[Path, int]) -> list[int]:
    """The entries left over by shares go to the largest remainders."""
    amounts = [stage.amounts.get(path, Fraction(0)) for path in lengths]
    if stage.entries is None:
        return [round(amount * length) for amount, length in zip(amounts, lengths.values(), strict=True)]
    exact = [amount / sum(amounts) * stage.entries for amount in amounts]
    favoured = sorted(range(len(exact)), key=lambda index: -(exact[index] % 1))[: stage.entries - sum(map(int, exact))]
    return [int(count) + (index in favoured) for index, count in enumerate(exact)]


def _in_other_parts(parts: Mapping[str, Curriculum]) -> dict[str, Array]:
    """For each part, flags for its validation rows that another has among its states."""
    held_out = [part.fingerprints(part.validation()) for part in parts.values()]
    wanted, owners = np.concatenate(held_out), np.arange(len(parts)).repeat(list(map(len, held_out)))
    found = np.zeros(len(wanted), bool)
    for index, part in enumerate(parts.values()):
        found[owners != index] |= among_states(wanted[owners != index], part)
    return {name: found[owners == index] for index, name in enumerate(parts)}


def _write(recipe: Recipe, folder: Path, names: list[str]) -> dict[str, Any]:
    parts, seen, report = _planned(recipe, names)
    first_ids = np.cumsum([0, *(part.states for part in parts.values())]).tolist()
    streams = [Stream(*named, first, recipe.seed) for named, first in zip(parts.items(), first_ids, strict=False)]
    stages = [[part["entries"] for part in stage.values()] for stage in report["stages"]]
    manifests = [part.manifest for part in parts.values()]
    bound = [
        Part(name=name, path=os.path.relpath(part.folder, folder), sha256=part.manifest.hashes())
        for name, part in parts.items()
    ]
    rows = max((manifest.rows for manifest in manifests), key=lambda rows: rows.vocabulary or 0)
    summary = {"unique_states": report["states"], "seed": recipe.seed, "shuffle": "mix", "parts": bound}
    baselines = {} if manifests[1:] else {"baselines": manifests[0].preparation.get("baselines", {})}
    manifest = seal(folder, rows, _schedule(streams, stages), [], report | baselines, summary | {"stages": stages})
    write_manifest(folder, manifest.model_copy(update={"most_showings": max(int(one.seen.max()) for one in streams)}))
    pass_audit(folder)
    return report | note_overlap(folder, seen)


def _schedule(streams: Sequence[Stream], stages: Sequence[Sequence[int]]) -> Iterator[Array]:
    with tqdm(desc="mix", total=sum(map(sum, stages)), unit=" entries", unit_scale=True, disable=None, delay=2) as bar:
        for counts in stages:
            for entries in interleaved(streams, counts):
                bar.update(len(entries))
                yield entries


def render_mix(report: dict[str, Any]) -> str:
    shared = [
        f"{count:,} validation rows of {name} are states of another part."
        for name, count in report["validation_in_other_parts"].items()
        if count
    ]
    totals = f"{report['schedule_entries']:,} entries over {report['states']:,} states."
    return "\n".join([table(stage_rows(report), STAGE_HEADER), "", totals, *shared])
