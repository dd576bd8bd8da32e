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

from cm6.config.options import NOTHING, Dumper, option_from_text, option_value, plain_value
from cm6.config.settings import Config, flattened
from cm6.errors import UserError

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


def load_config(name: str | Path | None, overrides: Sequence[str] = (), values: Mapping[str, Any] = {}) -> Config:
    """Read a file, or the shipped config of that name, then apply KEY=VALUE overrides in order, and `values`."""
    settings: dict[str, _Setting] = {}
    for setting in _read_file(_locate(name)) if name is not None else ():
        if setting.key in settings:
            raise UserError(f"{setting.where}: {setting.key} is repeated; {settings[setting.key].where} sets it too.")
        settings[setting.key] = setting
    given = {setting.key: setting for setting in (*map(_read_override, overrides), *_read_values(values))}
    config = _validate(settings | given)
    # What the command line asks for is no change of the file's, so a run that began otherwise is refused.
    former = tuple(text for text, setting in _former(config).items() if setting.key not in given)
    return _keeping(config, former)


def with_former_values(config: Config, identity: Mapping[str, Any]) -> Config:
    """Take those of `run.former_values` that the run with this identity has, and drop the others."""
    former = {setting.key: setting for setting in _former(config).values()}
    present = {key: _Setting(key, value, "the config") for key, value in config.flat().items()}
    values = _validate(present | former).flat()
    began = flattened(identity)
    kept = {key: setting for key, setting in former.items() if key in began and began[key] == values[key]}
    return _keeping(_validate(present | kept), ())


def _former(config: Config) -> dict[str, _Setting]:
    return {text: _read_override(text, "run.former_values:") for text in config.run.former_values}


def _keeping(config: Config, former_values: tuple[str, ...]) -> Config:
    return config.model_copy(update={"run": config.run.model_copy(update={"former_values": former_values})})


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


def read_yaml(path: Path) -> yaml.Node | None:
    try:
        with path.open("rb") as file:
            return yaml.compose(file, Loader=yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML. Indent with spaces and save it as UTF-8.\n{error}") from error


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
            yield _Setting(_known(key, where), option_value(value_node, where), where)
        elif key in (*_SECTIONS, _OPTIONS):
            sections.add(key)
            yield from _read_mapping(value_node, f"{key}.", path)
        else:
            yield _Setting(_known(key, where), _value(value_node, key, where), where)


def _read_override(text: str, source: str = "--set") -> _Setting:
    key, equals, value = (part.strip() for part in text.partition("="))
    where = f"{source} {text}"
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


def _known(key: str, where: str) -> str:
    if key in _KEYS or re.fullmatch(rf"{_OPTIONS}\.\w+", key):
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
