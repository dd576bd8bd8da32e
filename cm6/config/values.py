"""Values from YAML, the command line and Python. Their spelling decides their type, the same way everywhere.

YAML is read within limits: a few hundred bytes of aliases can stand for more values than any machine holds.
"""

import json
import re
import reprlib
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path, PurePath
from typing import Any

import yaml
from pydantic import ValidationError

from cm6.errors import UserError

_DEEPEST, _MOST_VALUES, _MOST_BYTES = 16, 100_000, 1 << 20

_CLOCK = re.compile(r"(?:(\d{1,4})-)?(\d{1,6}):([0-5]\d):([0-5]\d)")
_UNITS = re.compile("".join(rf"(?:(\d{{1,8}}(?:\.\d+)?) ?{unit} ?)?" for unit in "dhms"))
_SECONDS = (86400, 3600, 60, 1)
_REASONS = {"extra_forbidden": "unknown key", "int_parsing_size": "too large", "model_type": "expected `key: value`"}


class _Loader(yaml.BaseLoader):
    """The parser's time grows with the square of the depth, so that is refused as it goes."""

    depth = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        self.depth += 1
        if self.depth > _DEEPEST:
            raise RecursionError
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


def _composed(source: str | bytes, where: object) -> yaml.Node | None:
    """It may raise yaml.YAMLError."""
    too_much = UserError(
        f"{where} is nested more than {_DEEPEST} deep, or has more than {_MOST_VALUES:,} values with its aliases "
        "written out. Simplify it."
    )
    try:
        root = yaml.compose(source, Loader=_Loader)
    except RecursionError:
        raise too_much from None
    level, count = [root] if root else [], 0
    for _ in range(_DEEPEST):
        inner = [node for node in level if isinstance(node, yaml.CollectionNode)]
        if (count := count + sum(len(node.value) for node in inner)) > _MOST_VALUES:
            raise too_much
        items = (item for node in inner for item in node.value)
        level = [part for item in items for part in (item if isinstance(item, tuple) else [item])]
    if level:
        raise too_much
    return root


def read_yaml(path: Path) -> yaml.Node:
    with path.open("rb") as file:
        if len(content := file.read(_MOST_BYTES + 1)) > _MOST_BYTES:
            raise UserError(
                f"{path} has more than {_MOST_BYTES:,} bytes, which is too large for a file of settings. Check the "
                "path."
            )
    try:
        root = _composed(content, path)
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML. Indent with spaces and save it as UTF-8.\n{error}") from error
    if root is None:
        raise UserError(f"{path} is empty. Fill it in, or name another file.")
    return root


def entries(node: yaml.Node, source: object) -> Iterator[tuple[str, yaml.Node, str]]:
    """A mapping's keys, each with its value and its place."""
    if not isinstance(node, yaml.MappingNode):
        raise UserError(f"{source}, line {node.start_mark.line + 1}: expected indented `key: value` lines.")
    seen = set()
    for key, value in node.value:
        name, where = str(key.value), f"{source}, line {key.start_mark.line + 1}"
        if name in seen:
            raise UserError(f"{where}: {name} is repeated. Merge the two.")
        seen.add(name)
        yield name, value, where


def _typed(text: str) -> Any:
    """As in YAML 1.2, so that 1e-3 is a number, and `no` and 1:30 are text.

    >>> [_typed(text) for text in ("128", "1e-3", "True", "none", "no", "1:30", "nan")]
    [128, 0.001, True, None, 'no', '1:30', 'nan']
    """
    if re.fullmatch(r"[-+]?\d{1,100}", text):
        return int(text)
    if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text):
        return float(text)
    words: dict[str, bool | None] = {"true": True, "false": False, **dict.fromkeys(("", "~", "null", "none"))}
    return words.get(text.lower(), text)


def value_of(node: yaml.Node, source: object) -> Any:
    """Text in quotes stays text."""
    if isinstance(node, yaml.ScalarNode):
        return node.value if node.style else _typed(node.value)
    if isinstance(node, yaml.SequenceNode):
        return [value_of(item, source) for item in node.value]
    return {name: value_of(item, source) for name, item, _ in entries(node, source)}


def value_from_text(text: str, where: str) -> Any:
    try:
        node = _composed(text, f"{where:.80}") if text.startswith(("[", "{", '"', "'")) else None
    except yaml.YAMLError as error:
        raise UserError(f"{where}: a bracket or a quote is not closed.") from error
    return value_of(node, f"{where:.80}") if node else _typed(text)


def plain_value(value: Any, key: str) -> Any:
    """A value from Python, as config.yaml will hold it."""

    def simpler(other: Any) -> Any:
        return str(other) if isinstance(other, PurePath) else other.tolist()  # NumPy's numbers and arrays

    try:
        return json.loads(json.dumps(value, default=simpler, allow_nan=False))
    except (AttributeError, RecursionError, TypeError, ValueError) as error:
        shown = reprlib.repr(value)
        raise UserError(f"settings: {key} can't be {shown}. Give finite numbers, text, or lists of them.") from error


def first_mistake(error: ValidationError) -> tuple[list[str], str]:
    """Where pydantic has met it, and what it is."""
    first = error.errors()[0]
    return list(map(str, first["loc"])), _REASONS.get(first["type"], first["msg"].removeprefix("Value error, "))


class Dumper(yaml.SafeDumper):
    """Puts quotes round text that would read back as something else."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if _typed(text) == text else "'")


Dumper.add_representer(str, Dumper.represent_text)


def duration_seconds(text: str) -> float | None:
    """The length of a duration, or None if `text` isn't one.

    A bare number and `1:30` are not durations: SLURM reads them as minutes, and other programs as seconds or hours.

    >>> [duration_seconds(text) for text in ("1:30:00", "2-00:00:00", "1h30m", "45s", "90", "1:30")]
    [5400.0, 172800.0, 5400.0, 45.0, None, None]
    """
    match = _CLOCK.fullmatch(text) or _UNITS.fullmatch(text)
    if not text or match is None:
        return None
    return sum(float(amount or 0) * seconds for amount, seconds in zip(match.groups(), _SECONDS, strict=True))


def deadline_time(text: str, now: float) -> float:
    """The Unix time that a deadline setting means for a run that starts `now`."""
    seconds = duration_seconds(text)
    if seconds is not None:
        return now + seconds
    if re.match(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d", text):
        return datetime.fromisoformat(text).timestamp()
    raise ValueError("expected a duration, such as 1:30:00, 2-00:00:00 or 90m, or a time, such as 2027-01-31T18:00")


def same_deadline(first: str | None, second: str | None) -> bool:
    """Do two settings mean the same, as 1:30:00 and 90m do?"""
    if first is None or second is None:
        return first == second
    return deadline_time(first, now=0) == deadline_time(second, now=0)
