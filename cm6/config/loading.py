"""Reads a YAML file and KEY=VALUE overrides into a Config."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from cm6 import builtin, job
from cm6.config.settings import Config, model_class
from cm6.config.values import Dumper, entries, first_mistake, plain_value, read_yaml, value_from_text, value_of
from cm6.errors import UserError
from cm6.upgrades import RETIRED_SETTINGS

SHIPPED = Path(__file__).parent.parent / "configs"
OWN_SCHEDULE = "schedule"  # the folder in a run that holds the order of a dataset
PATHS = "run.data", "run.dir", "run.stage_dir", "train.init_from", "train.without"

_NAMES = *PATHS, "run.deadline"  # These keep their spelling: a folder may be named 007.
_OTHER_WORDS = {
    "batch_size": "A step has train.lanes times train.micro_batch samples.",
    "epoch": "The number of epochs is part of the schedule: give passes=N to cm6.fit, or --passes N to cm6 prepare.",
}
_DEFAULTS = Config().flat()
_OPTIONS = "model.options"
_SECTIONS = *Config.model_fields, _OPTIONS


@dataclass(frozen=True)
class _Setting:
    key: str
    value: Any
    where: str


@dataclass(frozen=True)
class Request:
    """The settings that a launch is asked for. A run that has begun has its own, which rank between these two."""

    shipped: Mapping[str, _Setting]
    given: Mapping[str, _Setting]

    def config(self, stored: Mapping[str, Any] = {}) -> Config:
        inherited = {key: _Setting(key, value, "the run's settings") for key, value in stored.items() if _is_known(key)}
        return _validate({**self.shipped, **inherited, **self.given})

    def with_values(self, values: Mapping[str, Any]) -> "Request":
        return Request(self.shipped, {**self.given, **{setting.key: setting for setting in _read_values(values)}})

    def in_a_sweep(self) -> "Request":
        """With the settings of this task of a sweep, in a folder of its own. Outside a sweep, as it is."""
        if not (swept := job.swept_settings()):
            return self
        overrides, name = swept
        own = {setting.key: setting for setting in (_read_override(one, "--sweep") for one in overrides)}
        request = Request(self.shipped, {**self.given, **own})
        run_dir = request.config().run.dir
        return request.with_values({"run.dir": run_dir / name}) if run_dir else request

    def unused(self, config: Config) -> list[str]:
        """Those that are not at their defaults, and are for another kind of model."""
        asked = {**self.shipped, **self.given}
        return [key for key, one in asked.items() if key not in config.flat() and one.value != _DEFAULTS[key]]


def read_request(name: str | Path | None, overrides: Sequence[str] = (), values: Mapping[str, Any] = {}) -> Request:
    """Read a file, or the shipped config of that name, then apply KEY=VALUE overrides in order, and `values`."""
    path = None if name is None else _locate(name)
    in_file: dict[str, _Setting] = {}
    for setting in _read_mapping(read_yaml(path), "", path) if path else ():
        if setting.key in in_file:
            raise UserError(f"{setting.where}: {setting.key} is repeated; {in_file[setting.key].where} sets it too.")
        in_file[setting.key] = setting
    if path and path.name == "config.yaml" and path.with_name("identity.json").is_file():
        in_file["run.dir"] = _Setting("run.dir", str(path.parent.absolute()), str(path))  # A run may have moved.
        if (own := path.parent.absolute() / OWN_SCHEDULE).is_dir():
            in_file["run.data"] = _Setting("run.data", str(own), str(path))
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


def _read_mapping(node: yaml.Node, prefix: str, path: Path) -> Iterator[_Setting]:
    for name, inner, where in entries(node, path) if node.value else ():
        if (key := prefix + name) in _SECTIONS:
            yield from _read_mapping(inner, f"{key}.", path)
        elif key not in RETIRED_SETTINGS:
            yield _spelled(_known(key, where), value_of(inner, path), inner.value, where)


def _read_override(override: str, flag: str = "--set") -> _Setting:
    key, equals, text = (part.strip() for part in override.partition("="))
    where = f"{flag} {override}"
    if not equals:
        raise UserError(f"{where}: expected KEY=VALUE, such as train.lr=1e-3.")
    if _known(key, where) == "run.keep_steps":
        text = f"[{', '.join(text.strip('[]').replace(',', ' ').split())}]"
    return _spelled(key, value_from_text(text, where), text, where)


def _spelled(key: str, value: Any, text: Any, where: str) -> _Setting:
    if isinstance(value, dict) and not key.startswith(_OPTIONS):
        raise UserError(f"{where}: {key} takes a value, not further keys. Check the indentation.")
    as_text = key in _NAMES or (isinstance(value, bool) and not isinstance(_DEFAULTS.get(key, True), bool))
    return _Setting(key, text if as_text and value is not None and isinstance(text, str) else value, where)


def _read_values(values: Mapping[str, Any], prefix: str = "") -> Iterator[_Setting]:
    for name, value in values.items():
        key = f"{prefix}{name}"
        if key in _SECTIONS and isinstance(value, Mapping):
            yield from _read_values(value, f"{key}.")
        else:
            yield _Setting(_known(key, "settings"), plain_value(value, key), "settings")


def _is_known(key: str) -> bool:
    return key in _DEFAULTS or bool(re.fullmatch(rf"{_OPTIONS}\.\w+", key))


def _known(key: str, where: str) -> str:
    if _is_known(key):
        return key
    if key.startswith(_OPTIONS):
        raise UserError(f"{where}: {key} names no option. Write {_OPTIONS}.NAME, with one word for the name.")
    if hint := next((hint for word, hint in _OTHER_WORDS.items() if word in key), None):
        raise UserError(f"{where}: unknown key {key}. {hint}")
    # The right name in the wrong section is a likelier slip than a similar name in the same one.
    moved = [known for known in _DEFAULTS if known.endswith("." + key.rpartition(".")[2])]
    nearest = moved or difflib.get_close_matches(key, [*_DEFAULTS, *_SECTIONS], n=1, cutoff=0)
    raise UserError(f"{where}: unknown key {key}. Did you mean {nearest[0]}?")


def _validate(settings: dict[str, _Setting]) -> Config:
    kind = str(settings["model.kind"].value) if "model.kind" in settings else _DEFAULTS["model.kind"]
    sections: dict[str, Any] = {}
    for key, setting in settings.items():
        *path, name = key.split(".")
        if path != ["model"] or name in model_class(kind).model_fields:
            reduce(lambda part, step: part.setdefault(step, {}), path, sections)[name] = setting.value
        elif kind in builtin.SHAPES and setting.value and not _DEFAULTS[key]:
            raise UserError(f"{setting.where}: model.kind: {kind} has no {key} to turn on. Leave it out.")
    try:
        return Config.model_validate(sections)
    except ValidationError as error:
        place, reason = first_mistake(error)
        if not (culprit := settings.get(".".join(place[: 3 if "options" in place[:2] else 2]))):
            raise UserError(f"{reason}.") from error
        shown = "empty" if culprit.value is None else repr(culprit.value)
        raise UserError(f"{culprit.where}: {culprit.key} can't be {shown}: {reason}.") from error
