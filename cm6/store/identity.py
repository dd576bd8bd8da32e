"""What makes two runs the same run."""

from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from cm6.config.settings import Config, ModelSettings, Section
from cm6.data.manifest import Manifest
from cm6.errors import UserError

Identity = dict[str, Any]
Form = TypeVar("Form", bound=BaseModel)

# These are in every identity, so their defaults may change. Any other is there only when it is not at its default,
# which must stay what cm6 did before it. So adding a setting changes no run's identity, and no byte of its results.
_ALWAYS_LISTED = {
    *("kind", "width", "layers", "loops", "heads", "mlp_ratio", "dropout", "attention", "geometry_bias"),
    *("seed", "micro_batch", "lanes", "split", "tail", "max_steps", "optimizer", "lr", "muon_lr", "beta1", "beta2"),
    *("muon_momentum", "weight_decay", "warmup_steps", "decay", "decay_fraction", "final_lr_fraction", "clip_norm"),
    *("precision", "compile", "threads", "init_from"),
}
# Options of `hf`. What the first two led to is in `loaded`, and the last changes no result.
_NOT_LISTED = "name", "revision", "gradient_checkpointing"
_UNSET = "not set"
_DEFAULTS = Config().model_dump(mode="json")


def run_identity(
    config: Config,
    manifest: Manifest,
    parent_sha256: str | None,
    without_sha256: str | None = None,
    loaded: dict[str, Any] | None = None,
) -> Identity:
    """Contents and settings only. A path is replaced by the hash of what it held, so folders can move.

    `loaded` is what the task has brought from outside: its `weights_sha256`, and the `options` that it looked up.
    """
    settings = identified_settings(config, parent_sha256, without_sha256)
    return {"curriculum": identified_rows(manifest)} | settings | ({"loaded": loaded} if loaded else {})


def identified_rows(manifest: Manifest) -> dict[str, Any]:
    return manifest.rows.model_dump(mode="json") | {"sha256": manifest.hashes()}


def identified_settings(config: Config, parent_sha256: str | None, without_sha256: str | None) -> Identity:
    without = {"without": without_sha256} if config.train.without else {}
    return {
        "model": identified_model(config.model),
        "train": _listed(config.train) | {"init_from": parent_sha256} | without,
    }


def identified_model(settings: ModelSettings) -> dict[str, Any]:
    """A user's task is named by its file or module alone, which is the same however it is reached."""
    if settings.shaped:
        return _listed(settings)
    options = settings.model_dump(mode="json")["options"]
    if settings.built_in:
        return {"kind": settings.kind, "options": {key: options[key] for key in options if key not in _NOT_LISTED}}
    place, _, name = settings.kind.rpartition(":")
    module = Path(place).stem if place.endswith(".py") else place.rpartition(".")[2]
    return {"kind": f"{module}:{name}", "options": options}


def _listed(section: Section) -> dict[str, Any]:
    chosen = section.model_dump(mode="json", exclude_defaults=True)
    return section.model_dump(mode="json", include=_ALWAYS_LISTED | set(chosen))


def with_defaults(identity: Identity) -> Identity:
    """With every setting named."""
    return identity | {name: _DEFAULTS[name] | identity[name] for name in ("model", "train")}


def understood(form: type[Form], fields: dict[str, Any]) -> Form:
    """A part of a stored identity, which a later cm6 may have written."""
    try:
        return form.model_validate(fields)
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"]))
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
