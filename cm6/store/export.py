"""`cm6 export`: the weights as safetensors with their config."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from cm6.files import atomic_folder, sha256_file, write_bytes, write_json
from cm6.store.folder import CONVERTED_RECORD, EXPORT_CONFIG, EXPORT_WEIGHTS
from cm6.store.lineage import lineage, stored
from cm6.store.weights import CONVERTED_FORMAT, EXPORT_FORMAT, Weights


def write_export(
    weights: Weights, out: Path, more_files: Mapping[str, bytes], converted: Mapping[str, Tensor] | None = None
) -> dict[str, Any]:
    """`converted` is the weights in the form of `transformers`, to be written in their place."""
    with atomic_folder(out) as folder:
        tensors = {name: tensor.contiguous() for name, tensor in (converted or weights.tensors).items()}
        saved = safetensors.torch.save(tensors, {"format": "pt"} if converted else None)
        for name, content in {EXPORT_WEIGHTS: saved, **more_files}.items():
            write_bytes(folder / name, content)
        config: dict[str, Any] = {
            "format": CONVERTED_FORMAT if converted else EXPORT_FORMAT,
            "identity": weights.identity,
            "step": weights.step,
            "final_state_sha256": weights.sha256,
            "safetensors_sha256": sha256_file(folder / EXPORT_WEIGHTS),
        }
        if more_files:
            config["files_sha256"] = {name: sha256_file(folder / name) for name in more_files}
        if ancestors := lineage(weights.path, weights.identity):
            config["lineage"] = stored(ancestors, out)
        write_json(folder / (CONVERTED_RECORD if converted else EXPORT_CONFIG), config)
    return {"step": weights.step, "files": sorted(file.name for file in out.iterdir())}
