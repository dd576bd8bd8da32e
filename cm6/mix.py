"""`cm6 mix`: from a recipe of stages to a curriculum that holds only a schedule and a manifest."""

import os
import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import yaml
from pydantic import Field, PlainValidator, ValidationError, model_validator

from cm6.audit.review import pass_audit
from cm6.config.settings import Natural, Section
from cm6.config.values import entries, first_mistake, read_yaml, value_of
from cm6.data.curriculum import Curriculum
from cm6.data.gate import open_verified
from cm6.data.manifest import Part, read_manifest, write_manifest
from cm6.data.passes import MOST_ENTRIES, Stream, interleaved
from cm6.data.writer import among_states, note_overlap, seal
from cm6.errors import UserError
from cm6.files import atomic_folder
from cm6.report.overview import stage_table
from cm6.store.identity import describe, differences
from cm6.types import Array

MOST_PARTS = 255


def _amount(value: Any) -> Fraction:
    text = str(value).replace("_", "")
    if not re.fullmatch(r"(\d{1,20}\.?\d{0,20}|\.\d{1,20})([eE][-+]?\d\d?)? ?%?|\d{1,20}/[1-9]\d{0,19}", text):
        raise ValueError("expected a number that isn't negative, such as 2, 0.5, 1/3 or 70%")
    return Fraction(text.rstrip(" %")) / (100 if text.endswith("%") else 1)


class Portion(Section):
    passes: Annotated[Fraction, PlainValidator(_amount)] | None = None
    share: Annotated[Fraction, PlainValidator(_amount)] | None = None


class Stage(Section):
    parts: Annotated[dict[str, Portion], Field(min_length=1)]  # by folder
    entries: Annotated[int, Field(ge=0, le=MOST_ENTRIES)] | None = None

    @property
    def amounts(self) -> dict[Path, Fraction]:
        """Passes, or with `entries`, shares of them."""
        parts = self.parts.items()
        return {Path(folder).expanduser().resolve(): one.passes or one.share or Fraction(0) for folder, one in parts}

    @model_validator(mode="after")
    def _adds_up(self) -> Self:
        unit = "passes" if self.entries is None else "share"
        if any(portion.model_fields_set != {unit} for portion in self.parts.values()):
            raise ValueError(
                "a stage with `entries` (its length) takes a share for each part, and a stage without takes `passes` "
                "(epochs)"
            )
        if len(self.amounts) < len(self.parts):
            raise ValueError("a folder is in this stage twice")
        if unit == "share" and abs((total := float(sum(self.amounts.values()))) - 1) > 1e-6:
            raise ValueError(f"the shares add up to {total:g}, not 1. Write a third as 1/3")
        return self


class Recipe(Section):
    stages: Annotated[list[Stage], Field(min_length=1)]
    seed: Natural = 0

    @property
    def parts(self) -> list[Path]:
        """In the order of first mention."""
        return list(dict.fromkeys(path for stage in self.stages for path in stage.amounts))


def read_recipe(path: Path) -> Recipe:
    node = read_yaml(path)
    try:
        return Recipe.model_validate({name: value_of(item, path) for name, item, _ in entries(node, path)})
    except ValidationError as error:
        place, reason = first_mistake(error)
        for step in place:
            if isinstance(node, yaml.SequenceNode):
                node, name = node.value[int(step)], ""
            else:
                node, name = next((item for key, item, _ in entries(node, path) if key == step), node), f"{step}: "
        raise UserError(f"{path}, line {node.start_mark.line + 1}: {name}{reason}.") from error


def mix(recipe: Recipe, out: Path | None) -> dict[str, Any]:
    """Without `out`, only report."""
    if len(recipe.parts) > MOST_PARTS:
        raise UserError(f"The recipe has {len(recipe.parts):,} parts, and the limit is {MOST_PARTS}.")
    _check_alike(recipe.parts)
    parts = dict(zip(_names(recipe.parts), map(open_verified, recipe.parts), strict=True))
    lengths = {path: len(part.schedule) for path, part in zip(recipe.parts, parts.values(), strict=True)}
    stages = [_counts(stage, lengths) for stage in recipe.stages]
    streams, shared = _streams(parts, stages, recipe.seed), _in_other_parts(parts)
    report = {
        "states": sum(part.states for part in parts.values()),
        "validation_states": sum(part.manifest.validation_states for part in parts.values()),
        "schedule_entries": sum(map(sum, stages)),
        "stages": [
            {
                name: {"entries": count, "passes": count / length, "share": count / sum(counts)}
                for name, count, length in zip(parts, counts, lengths.values(), strict=True)
            }
            for counts in stages
        ],
        "validation_in_other_parts": {name: int(flags.sum()) for name, flags in shared.items()},
    }
    if len(dates := _template_dates(parts)) > 1:
        report["template_dates"] = dates
    if out is None:
        return report
    with atomic_folder(out) as folder:
        _write(folder, parts, streams, stages, recipe.seed, report)
        seen = np.concatenate([shared[name] | part.in_training()[0] for name, part in parts.items()])
        return report | note_overlap(folder, seen)


def _streams(parts: Mapping[str, Curriculum], stages: list[list[int]], seed: int) -> list[Stream]:
    if empty := [number for number, counts in enumerate(stages, 1) if not any(counts)]:
        raise UserError(f"Stage {empty[0]} has no samples. Raise its `entries` or `passes`, or leave it out.")
    if sum(totals := list(map(sum, zip(*stages, strict=True)))) > MOST_ENTRIES:
        raise UserError(f"The mix's schedule would have {sum(totals):,} places, and the limit is {MOST_ENTRIES:,}.")
    first_ids = np.cumsum([0, *(part.states for part in parts.values())]).tolist()
    each = zip(parts.items(), totals, first_ids, strict=False)
    return [Stream(name, part, total, seed, first_id) for (name, part), total, first_id in each]


def _names(paths: Sequence[Path]) -> list[str]:
    """Their folders', which are also parts of TensorBoard's tags."""
    names = [re.sub(r"[^\w.-]", "_", path.name) for path in paths]
    return [name if names.index(name) == index else f"{name}#{index}" for index, name in enumerate(names)]


def _check_alike(paths: Sequence[Path]) -> None:
    first, *others = (read_manifest(path).rows.essentials() for path in paths)
    for path, rows in zip(paths[1:], others, strict=True):
        if changes := differences(first, rows):
            hint = " If both use the same tokenizer, prepare both with the same --vocabulary." * (
                list(changes) == ["vocabulary"]
            )
            raise UserError(
                "A mix's parts need the same kind of samples, the same shape and the same tokenizer, but "
                f"{describe(changes, f'in {paths[0]}', f'in {path}', most=1)}.{hint}"
            )


def _template_dates(parts: Mapping[str, Curriculum]) -> list[str]:
    """The days that their chat templates wrote."""
    forms = (leaf.manifest.rows.tokenizer for part in parts.values() for _, leaf in part.leaves())
    return sorted({form.template_date for form in forms if form and form.template_date})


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


def _write(
    folder: Path,
    parts: Mapping[str, Curriculum],
    streams: list[Stream],
    stages: list[list[int]],
    seed: int,
    report: dict[str, Any],
) -> None:
    manifests = [part.manifest for part in parts.values()]
    bound = [
        Part(name=name, path=os.path.relpath(part.folder, folder), sha256=part.manifest.hashes())
        for name, part in parts.items()
    ]
    rows = max((manifest.rows for manifest in manifests), key=lambda rows: rows.vocabulary or 0)
    if rows.tokenizer:
        used = [manifest.rows.tokenizer.largest_token for manifest in manifests if manifest.rows.tokenizer]
        largest = None if None in used else max(filter(None, used), default=0)
        own = {"largest_token": largest, "template_date": max(_template_dates(parts), default=None)}
        rows = rows.model_copy(update={"tokenizer": rows.tokenizer.model_copy(update=own)})
    baselines = {} if manifests[1:] else {"baselines": manifests[0].preparation.get("baselines", {})}
    entries = (chunk for counts in stages for chunk in interleaved(streams, counts))
    fields = {"origin_files": [], "seed": seed, "shuffle": "mix", "parts": bound, "stages": stages}
    seal(folder, rows, entries, report | baselines, 1, **fields)
    most = max(int(stream.seen.max()) for stream in streams)
    write_manifest(folder, read_manifest(folder).model_copy(update={"most_showings": most}))
    pass_audit(folder)


def render_mix(report: dict[str, Any]) -> str:
    shared = [
        f"{count:,} validation samples of {name} are training samples of another part."
        for name, count in report["validation_in_other_parts"].items()
        if count
    ]
    if dates := report.get("template_dates"):
        shared.append(
            f"The parts' chat templates wrote the dates {', '.join(dates)}, so a conversation that two parts share "
            "may not be noticed. To compare them, prepare them with the same --date."
        )
    totals = f"The schedule has {report['schedule_entries']:,} places, for {report['states']:,} distinct samples."
    return "\n".join([str(stage_table(report)), "", totals, *shared])
