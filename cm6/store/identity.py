"""What makes two runs the same run."""

import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from cm6.config.settings import Config, ModelSettings, Shape
from cm6.config.values import first_mistake
from cm6.data.manifest import Manifest
from cm6.errors import UserError
from cm6.store.folder import RunFolder
from cm6.upgrades import upgraded_model

Identity = dict[str, Any]
Form = TypeVar("Form", bound=BaseModel)

# Options of `hf`. What the first two led to is in `loaded`, and the last changes no result.
_NOT_LISTED = "name", "revision", "gradient_checkpointing"
_UNSET = "not set"
_REACTS = "after_validation"


def run_identity(
    config: Config, manifest: Manifest, without: str | None, loaded: dict[str, Any] | None, task_reacts: bool = False
) -> Identity:
    """Contents and settings only. A path is replaced by the hash of what it held, so folders can move.

    `loaded` is what the task has brought from outside: its `weights_sha256`, and the `options` that it looked up.
    """
    settings = identified_settings(config, without, task_reacts)
    return {"curriculum": identified_rows(manifest)} | settings | ({"loaded": loaded} if loaded else {})


def with_parent(identity: Identity, sha256: str | None) -> Identity:
    return identity | {"train": identity["train"] | {"init_from": sha256}}


def identified_rows(manifest: Manifest) -> dict[str, Any]:
    return manifest.rows.model_dump(mode="json") | {"sha256": manifest.hashes()}


def identified_settings(config: Config, without: str | None, task_reacts: bool = False) -> Identity:
    train = config.train.listed() | {"init_from": None} | ({"without": without} if config.train.without else {})
    run = {"validate_every": config.run.validate_every} | ({_REACTS: True} if task_reacts else {})
    validations_act = task_reacts or config.train.patience
    return {"model": identified_model(config.model), "train": train} | ({"run": run} if validations_act else {})


def reacts(identity: Identity) -> bool:
    """Has the run's task an `after_validation`?"""
    return _REACTS in identity.get("run", {})


def identified_model(settings: ModelSettings) -> dict[str, Any]:
    """A user's task is named by its file or module alone, which is the same however it is reached."""
    if isinstance(settings, Shape):
        return settings.listed()
    options = settings.model_dump(mode="json")["options"]
    if settings.built_in:
        return {"kind": settings.kind, "options": {key: options[key] for key in options if key not in _NOT_LISTED}}
    place, _, name = settings.kind.rpartition(":")
    module = Path(place).stem if place.endswith(".py") else place.rpartition(".")[2]
    return {"kind": f"{module}:{name}", "options": options}


def with_defaults(identity: Identity) -> Identity:
    """With every setting named, and every field of a pretrained model's config."""
    defaults = Config.model_validate({"model": {"kind": identity["model"]["kind"]}}).model_dump(mode="json")
    model, train = defaults["model"] | upgraded_model(identity["model"]), defaults["train"] | identity["train"]
    named = identity | {"model": model, "train": train}
    options = identity.get("loaded", {}).get("options", {})
    if "published" in options:
        named["loaded"] = identity["loaded"] | {"options": options | {"published": json.loads(options["published"])}}
    return named


def stored_config(identity: Identity) -> Config:
    """Its `model` and `train`, without the paths that hashes stand for."""
    model, looked_up = upgraded_model(identity["model"]), identity.get("loaded", {}).get("options")
    model |= {"options": model["options"] | looked_up} if looked_up else {}
    return understood(Config, {"model": model, "train": identity["train"] | {"init_from": None, "without": None}})


def understood(form: type[Form], fields: dict[str, Any]) -> Form:
    """A part of a stored identity, which a later cm6 may have written."""
    try:
        return form.model_validate(fields)
    except ValidationError as error:
        field = ".".join(first_mistake(error)[0])
        raise UserError(f"This cm6 doesn't understand the run's {field}. Use the version that trained it.") from error


def differences(first: dict[str, Any], second: dict[str, Any], prefix: str = "") -> dict[str, tuple[Any, Any]]:
    """Each field that differs, by dotted name, with both values."""
    found: dict[str, tuple[Any, Any]] = {}
    for key in first | second:
        one, other = first.get(key, _UNSET), second.get(key, _UNSET)
        if isinstance(one, dict) and isinstance(other, dict):
            found |= differences(one, other, f"{prefix}{key}.")
        elif one != other:
            found[prefix + key] = (one, other)
    return found


def describe(changes: dict[str, tuple[Any, Any]], first: str, second: str, most: int = 3) -> str:
    """Such as `train.lr is 0.001 in the checkpoint and 0.002 now`, for the first few changes."""
    parts = [f"{name} is {one!s:.64} {first} and {other!s:.64} {second}" for name, (one, other) in changes.items()]
    return "; ".join(parts[:most]) + (f"; also {', '.join(list(changes)[most:])}" if parts[most:] else "")


def check_identity(saved: Identity, identity: Identity, folder: RunFolder) -> None:
    if changes := differences(with_defaults(saved), with_defaults(identity)):
        raise UserError(
            f"{folder.path} holds a different run. {describe(changes, 'in the run', 'now')}. Go back to the run's "
            "settings and data (a setting that you leave out keeps the run's value), or choose another --run-dir."
        )
