"""What makes two runs the same run."""

from typing import Any

from cm6.config.settings import Config
from cm6.curriculum.manifest import Manifest

Identity = dict[str, Any]


def run_identity(config: Config, manifest: Manifest, parent_sha256: str | None) -> Identity:
    """Contents and settings only. A path is replaced by the hash of what it held, so folders can move."""
    return {
        "curriculum": manifest.rows.model_dump() | {"sha256": manifest.hashes()},
        "model": config.model.model_dump(mode="json"),
        "train": config.train.model_dump(mode="json") | {"init_from": parent_sha256},
    }


def differences(first: dict[str, Any], second: dict[str, Any], prefix: str = "") -> dict[str, tuple[Any, Any]]:
    """Each field that differs, by dotted name, with both values."""
    found: dict[str, tuple[Any, Any]] = {}
    for key in first | second:
        one, other = first.get(key), second.get(key)
        if isinstance(one, dict) and isinstance(other, dict):
            found |= differences(one, other, f"{prefix}{key}.")
        elif one != other:
            found[prefix + key] = (one, other)
    return found


def describe(changes: dict[str, tuple[Any, Any]], first: str, second: str) -> str:
    """Such as `train.lr is 0.001 in the checkpoint and 0.002 now`, for the first few changes."""
    parts = [f"{name} is {one!s:.64} {first} and {other!s:.64} {second}" for name, (one, other) in changes.items()]
    return "; ".join(parts[:3]) + (f"; also {', '.join(list(changes)[3:])}" if parts[3:] else "")
