"""A mix's recipe, as its YAML file gives it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import yaml

from cm6.config.bounded import read_yaml
from cm6.errors import UserError

MOST_PARTS = 255
MOST_ENTRIES = 10**11


@dataclass(frozen=True)
class Stage:
    amounts: Mapping[Path, Fraction]  # passes, or with `entries`, shares of them
    entries: int | None = None


@dataclass(frozen=True)
class Recipe:
    stages: tuple[Stage, ...]
    seed: int = 0

    @property
    def parts(self) -> list[Path]:
        """In the order of first mention."""
        return list(dict.fromkeys(path for stage in self.stages for path in stage.amounts))


def read_recipe(path: Path) -> Recipe:
    def refuse(node: yaml.Node, why: str) -> UserError:
        return UserError(f"{path}, line {node.start_mark.line + 1}: {why}.")

    def fields(node: yaml.Node, *known: str) -> dict[str, yaml.Node]:
        if not isinstance(node, yaml.MappingNode) or not node.value:
            raise refuse(
                node, f"expected {' or '.join(known) or 'the folders of parts'}, each with a colon and a value"
            )
        found: dict[str, yaml.Node] = {}
        for key, value in node.value:
            if not isinstance(key.value, str) or (known and key.value not in known):
                raise refuse(key, f"unknown key {key.value!r:.40}. Here, expected {' or '.join(known) or 'a folder'}")
            if key.value in found:
                raise refuse(key, f"{key.value} is repeated")
            found[key.value] = value
        return found

    def number(node: yaml.Node, name: str, most: int, whole: bool = False) -> Fraction:
        """Such as 2, 0.5, 2e5, 200_000, 1/3 or 70%."""
        text = node.value.replace("_", "") if isinstance(node.value, str) else ""
        if re.fullmatch(r"(\d{1,20}\.?\d{0,20}|\.\d{1,20})([eE][-+]?\d\d?)? ?%?|\d{1,20}/[1-9]\d{0,19}", text):
            value = Fraction(text.rstrip(" %")) / (100 if text.endswith("%") else 1)
            if value <= most and not (whole and value.denominator > 1):
                return value
        form = "a whole number with no separators" if whole else "a number, with a decimal point if any,"
        raise refuse(node, f"{name} must be {form} from 0 to {most:,}")

    def stage(node: yaml.Node) -> Stage:
        given = fields(node, "parts", "entries")
        if "parts" not in given:
            raise refuse(node, "a stage needs parts")
        unit, amounts = "share" if "entries" in given else "passes", {}
        for folder, amount in fields(given["parts"]).items():
            if list(stated := fields(amount, "passes", "share")) != [unit]:
                raise refuse(amount, "a stage with entries takes a share for each part, and one without takes passes")
            if (part := Path(folder).expanduser().resolve()) in amounts:
                raise refuse(amount, f"{folder} is in this stage twice")
            amounts[part] = number(stated[unit], unit, 1 if unit == "share" else 255)
        if unit == "share" and abs((total := float(sum(amounts.values()))) - 1) > 1e-6:
            raise refuse(node, f"the shares add up to {total:g}, not 1. A third may be 1/3")
        return Stage(amounts, int(number(given["entries"], "entries", MOST_ENTRIES, True)) if unit == "share" else None)

    if (root := read_yaml(path)) is None:
        raise UserError(f"{path} is empty. A recipe has stages, each with its parts.")
    top = fields(root, "seed", "stages")
    if not isinstance(stages := top.get("stages"), yaml.SequenceNode) or not stages.value:
        raise refuse(stages or root, "expected stages: a list, each item after a dash")
    seed = int(number(top["seed"], "seed", 2**63 - 1, whole=True)) if "seed" in top else 0
    return Recipe(tuple(map(stage, stages.value)), seed)
