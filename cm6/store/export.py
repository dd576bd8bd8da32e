"""`cm6 export`: the weights as safetensors with their config."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch

from cm6.files import atomic_folder, json_text, sha256_file
from cm6.store.folder import EXPORT_CONFIG, EXPORT_WEIGHTS
from cm6.store.lineage import lineage, stored
from cm6.store.weights import EXPORT_FORMAT, Weights


def write_export(weights: Weights, out: Path, more_files: Mapping[str, bytes]) -> dict[str, Any]:
    with atomic_folder(out) as folder:
        tensors = {name: tensor.contiguous() for name, tensor in weights.tensors.items()}
        for name, content in {EXPORT_WEIGHTS: safetensors.torch.save(tensors), **more_files}.items():
            (folder / name).write_bytes(content)
        config: dict[str, Any] = {
            "format": EXPORT_FORMAT,
            "identity": weights.identity,
            "step": weights.step,
            "final_state_sha256": weights.sha256,
            "safetensors_sha256": sha256_file(folder / EXPORT_WEIGHTS),
        }
        if more_files:
            config["files_sha256"] = {name: sha256_file(folder / name) for name in more_files}
        if ancestors := lineage(weights.path, weights.identity):
            config["lineage"] = stored(ancestors, out)
        (folder / EXPORT_CONFIG).write_text(json_text(config))
    return {"step": weights.step, "files": sorted(file.name for file in out.iterdir())}
