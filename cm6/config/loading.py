"""Reads a YAML file and KEY=VALUE overrides into a Config.

YAML only supplies the structure. Every value reaches pydantic as text, so the setting's type decides what it means:
YAML 1.1 alone would take 1e-3 for a string and 1:30:00 for the number 5400.
"""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from cm6.config.bounded import read_yaml
from cm6.config.options import NOTHING, Dumper, option_from_text, option_value, plain_value
from cm6.config.settings import Config
from cm6.errors import UserError
from cm6.upgrades import RETIRED_SETTINGS

SHIPPED = Path(__file__).parent.parent / "configs"

_DEFAULTS = Config().flat()
_OPTIONS = "model.options"
_KEYS = tuple(_DEFAULTS)
_SECTIONS = tuple(Config.model_fields)


@dataclass(frozen=True)
class _Setting:
    key: str
    value: Any  # text, except for a task's option and a value from Python
    where: str


@dataclass(frozen=True)
class Request:
    """The settings that a launch is asked for. A run that has begun has its own, which rank between these two."""

    shipped: Mapping[str, _Setting]
    given: Mapping[str, _Setting]

    def config(self, stored: Mapping[str, Any] = {}) -> Config:
        inherited = {key: _Setting(key, value, "the run's settings") for key, value in stored.items() if _is_known(key)}
        return _validate({**self.shipped, **inherited, **self.given})


def read_request(name: str | Path | None, overrides: Sequence[str] = (), values: Mapping[str, Any] = {}) -> Request:
    """Read a file, or the shipped config of that name, then apply KEY=VALUE overrides in order, and `values`."""
    path = None if name is None else _locate(name)
    in_file: dict[str, _Setting] = {}
    for setting in _read_file(path) if path else ():
        if setting.key in in_file:
            raise UserError(f"{setting.where}: {setting.key} is repeated; {in_file[setting.key].where} sets it too.")
        in_file[setting.key] = setting
    if path and path.name == "config.yaml" and path.with_name("identity.json").is_file():
        in_file["run.dir"] = _Setting("run.dir", str(path.parent.absolute()), str(path))  # A run may have moved.
    given = {setting.key: setting for setting in (*map(_read_override, overrides), *_read_values(values))}
    return Request(in_file, given) if path and _is_shipped(path) else Request({}, in_file | given)


def load_config(name: str | Path | None, overrides: Sequence[str] = (), values: Mapping[str, Any] = {}) -> Config:
    return read_request(name, overrides, values).config()


def _is_shipped(path: Path) -> bool:
    """By content, since a checkout has the same files as the package that was installed from it."""
    return (SHIPPED / path.name).is_file() and (SHIPPED / path.name).read_bytes() == path.read_bytes()


def config_text(config: Config) -> str:
    """YAML that `load_config` reads back to the same Config."""
    return yaml.dump(config.model_dump(mode="json"), Dumper=Dumper, sort_keys=False, allow_unicode=True)


def _locate(name: str | Path) -> Path:
    shipped = {path.stem: path for path in sorted(SHIPPED.glob("*.yaml"))}
    path = Path(name)
    if path.exists() and not path.is_dir():
        return path
    if str(name) in shipped:
        return shipped[str(name)]
    raise UserError(f"There is no config file {name}. Give a YAML file, or a shipped config: {', '.join(shipped)}.")


def _read_file(path: Path) -> Iterator[_Setting]:
    root = read_yaml(path)
    if root is None:
        raise UserError(f"{path} is empty. Add settings under {', '.join(_SECTIONS)}, or leave out --config.")
    yield from _read_mapping(root, "", path)


def _read_mapping(node: yaml.Node, prefix: str, path: Path) -> Iterator[_Setting]:
    if prefix and node.value == "":
        return
    if not isinstance(node, yaml.MappingNode):
        raise UserError(f"{path}, line {node.start_mark.line + 1}: expected indented `key: value` lines.")
    sections = set()
    for key_node, value_node in node.value:
        key, where = f"{prefix}{key_node.value}", f"{path}, line {key_node.start_mark.line + 1}"
        if key in sections:
            raise UserError(f"{where}: the section {key} is repeated. Merge the two.")
        if key.startswith(f"{_OPTIONS}."):
            yield _Setting(_known(key, where), option_value(value_node), where)
        elif key in (*_SECTIONS, _OPTIONS):
            sections.add(key)
            yield from _read_mapping(value_node, f"{key}.", path)
        elif key not in RETIRED_SETTINGS:
            yield _Setting(_known(key, where), _value(value_node, key, where), where)


def _read_override(text: str) -> _Setting:
    key, equals, value = (part.strip() for part in text.partition("="))
    where = f"--set {text}"
    if not equals:
        raise UserError(f"{where}: expected KEY=VALUE, such as train.lr=1e-3.")
    if _known(key, where).startswith(_OPTIONS):
        return _Setting(key, option_from_text(value, where), where)
    if isinstance(_DEFAULTS[key], list):
        return _Setting(key, value.strip("[]").replace(",", " ").split(), where)
    return _Setting(key, None if value.lower() in NOTHING else value, where)


def _read_values(values: Mapping[str, Any], prefix: str = "") -> Iterator[_Setting]:
    for name, value in values.items():
        key = f"{prefix}{name}"
        if key in (*_SECTIONS, _OPTIONS) and isinstance(value, Mapping):
            yield from _read_values(value, f"{key}.")
        else:
            yield _Setting(_known(key, "settings"), plain_value(value, key), "settings")


def _is_known(key: str) -> bool:
    return key in _KEYS or bool(re.fullmatch(rf"{_OPTIONS}\.\w+", key))


def _known(key: str, where: str) -> str:
    if _is_known(key):
        return key
    if key.startswith(_OPTIONS):
        raise UserError(f"{where}: {key} names no option. Write {_OPTIONS}.NAME, with one word for the name.")
    # The right name in the wrong section is a likelier slip than a similar name in the same one.
    moved = [known for known in _KEYS if known.endswith("." + key.rpartition(".")[2])]
    nearest = moved or difflib.get_close_matches(key, _KEYS + _SECTIONS, n=1, cutoff=0)
    raise UserError(f"{where}: unknown key {key}. Did you mean {nearest[0]}?")


def _value(node: yaml.Node, key: str, where: str) -> str | list[str] | None:
    if isinstance(node, yaml.ScalarNode):
        return None if not node.style and node.value.lower() in NOTHING else node.value
    if isinstance(node, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return [item.value for item in node.value]
    raise UserError(f"{where}: {key} takes a value, not further keys. Check the indentation.")


def _validate(settings: dict[str, _Setting]) -> Config:
    sections: dict[str, Any] = {}
    for key, setting in settings.items():
        *path, name = key.split(".")
        reduce(lambda part, step: part.setdefault(step, {}), path, sections)[name] = setting.value
    try:
        return Config.model_validate(sections)
    except ValidationError as error:
        first = error.errors()[0]
        reason = first["msg"].removeprefix("Value error, ")
        culprit = settings.get(".".join(map(str, first["loc"][: 3 if "options" in first["loc"][:2] else 2])))
        if culprit is None:
            raise UserError(f"{reason}.") from error
        shown = "empty" if culprit.value is None else repr(culprit.value)
        raise UserError(f"{culprit.where}: {culprit.key} can't be {shown}: {reason}.") from error
