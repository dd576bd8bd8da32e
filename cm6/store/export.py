"""Writes a trained model's weights as an export."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from cm6.data.manifest import TOKENIZER
from cm6.files import atomic_folder, sha256_file, write_bytes, write_json, writing
from cm6.store.folder import ADAPTER_WEIGHTS, CONVERTED_RECORD, EXPORT_CONFIG, EXPORT_WEIGHTS, home_of
from cm6.store.lineage import lineage, stored
from cm6.store.record import find_curriculum
from cm6.store.tensor_files import safetensors_pieces
from cm6.store.weights import CONVERTED_FORMAT, EXPORT_FORMAT, Weights


def beside(model: Path, name: str) -> Path:
    return model.with_suffix(f".{name}") if model.is_file() else model / name


@dataclass(frozen=True)
class Comparison:
    """Of an export, loaded as its user would load it, with the trained model."""

    of: str = "logits"
    largest_difference: float | None = None
    not_made_because: str | None = None


def render_export(report: dict[str, Any]) -> str:
    wrote = f"Wrote {', '.join(report['files'])} in {report['folder']}, with the weights after step {report['step']:,}."
    found = Comparison(**report["comparison"])
    if found.not_made_because:
        return f"{wrote}\nIts {found.of} were NOT compared with the trained model's. {found.not_made_because}"
    return f"{wrote}\nLoaded again, it gives the trained model's {found.of}, to within {found.largest_difference:.1g}."


def write_export(
    weights: Weights,
    out: Path,
    more_files: Mapping[str, bytes],
    converted: Mapping[str, Tensor] | None = None,
    adapter: bool = False,
    compare: Callable[[Path], Comparison] | None = None,
) -> dict[str, Any]:
    """`converted` is the weights in the form of `transformers`, to be written in their place.

    `compare` gets the whole folder before that has its name. If it raises, nothing is left.
    """
    own = ADAPTER_WEIGHTS if adapter else EXPORT_WEIGHTS
    with atomic_folder(out) as folder:
        with writing(folder / own) as file:
            file.writelines(safetensors_pieces(converted or weights.tensors, {"format": "pt"} if converted else None))
        for name, content in more_files.items():
            write_bytes(folder / name, content)
        config: dict[str, Any] = {
            "format": CONVERTED_FORMAT if converted else EXPORT_FORMAT,
            "identity": weights.identity,
            "step": weights.step,
            "final_state_sha256": weights.sha256,
            "safetensors_sha256": sha256_file(folder / own),
        } | ({"adapter": True} if adapter else {})
        if not converted and "reloaded_sha256" in weights.identity.get("loaded", {}):
            config["base"] = weights.base
        if more_files:
            config["files_sha256"] = {name: sha256_file(folder / name) for name in more_files}
        if ancestors := lineage(weights.path, weights.identity):
            config["lineage"] = stored(ancestors, out)
        write_json(folder / (CONVERTED_RECORD if converted else EXPORT_CONFIG), config)
        compared = {"comparison": asdict(compare(folder))} if compare else {}
    return {"step": weights.step, "folder": str(out), "files": sorted(file.name for file in out.iterdir())} | compared


def tokenizer_home(weights: Weights, data: Path | None) -> Path:
    """An export has its own copy, and a run that of its curriculum. Without a tokenizer, any folder will do."""
    home = home_of(weights.path)
    if weights.rows.tokenizer is None or (home / TOKENIZER).is_file():
        return home
    return find_curriculum(weights.path, weights.identity, data).leaves()[0][1].folder
