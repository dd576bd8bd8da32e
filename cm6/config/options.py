"""The values of `model.options`. A task's code may not be at hand to say their types, so their spelling decides."""

import json
import re
import reprlib
from pathlib import PurePath
from typing import Any

import yaml

from cm6.config.bounded import composed
from cm6.errors import UserError

NOTHING = ("", "~", "null", "none")


def _typed(text: str) -> Any:
    """As in YAML 1.2, so that 1e-3 is a number, and `no` and 1:30 are text.

    >>> [_typed(text) for text in ("128", "1e-3", "True", "none", "no", "1:30", "nan")]
    [128, 0.001, True, None, 'no', '1:30', 'nan']
    """
    if re.fullmatch(r"[-+]?\d{1,100}", text):
        return int(text)
    if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text):
        return float(text)
    words: dict[str, bool | None] = {"true": True, "false": False, **dict.fromkeys(NOTHING)}
    return words.get(text.lower(), text)


def option_value(node: yaml.Node | None) -> Any:
    """Text in quotes stays text."""
    if isinstance(node, yaml.SequenceNode):
        return [option_value(item) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return {str(key.value): option_value(item) for key, item in node.value}
    return node and (node.value if isinstance(node, yaml.ScalarNode) and node.style else _typed(node.value))


def option_from_text(text: str, where: str) -> Any:
    if not text.startswith(("[", "{", '"', "'")):
        return _typed(text)
    try:
        return option_value(composed(text, f"{where:.80}"))
    except yaml.YAMLError as error:
        raise UserError(f"{where}: a bracket or a quote is not closed.") from error


def plain_value(value: Any, key: str) -> Any:
    """A value from Python, as config.yaml will hold it."""

    def simpler(other: Any) -> Any:
        return str(other) if isinstance(other, PurePath) else other.tolist()  # NumPy's numbers and arrays

    try:
        return json.loads(json.dumps(value, default=simpler, allow_nan=False))
    except (AttributeError, RecursionError, TypeError, ValueError) as error:
        raise UserError(
            f"settings: {key} can't be {reprlib.repr(value)}. Give finite numbers, text, or lists of them."
        ) from error


class Dumper(yaml.SafeDumper):
    """Puts quotes round text that would read back as something else."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if _typed(text) == text else "'")


Dumper.add_representer(str, Dumper.represent_text)
