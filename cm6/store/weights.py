"""A trained model's weights, from a run, a checkpoint or an export."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from cm6 import builtin
from cm6.config.settings import ModelSettings
from cm6.data.manifest import RowFormat
from cm6.errors import UserError
from cm6.files import sha256_file
from cm6.store.checkpoint import Checkpoint, read_checkpoint
from cm6.store.folder import EXPORT_CONFIG, EXPORT_WEIGHTS, RunFolder, export_record
from cm6.store.identity import Identity, describe, differences, understood
from cm6.store.results import final_state_sha256, widened
from cm6.store.resume import newest_sound

EXPORT_FORMAT, CONVERTED_FORMAT = "cm6-export-v1", "cm6-hf-export-v1"

# What may differ between a parent and its child.
_FREE = (
    "model.dropout",
    "model.attention",
    "model.geometry_bias",
    "curriculum.extras",
    "curriculum.sha256",
    "curriculum.tokenizer.sha256",
    "train.",
)
# What may not, for models of transformers. Their config decides the rest, such as the block size.
_OF_AN_HF_MODEL = re.compile(r"curriculum\.(alphabet|tokenizer\.pieces)|model\.options\.config\.(?!\w*drop)")


@dataclass(frozen=True)
class Weights:
    tensors: dict[str, torch.Tensor]
    identity: Identity
    step: int
    path: Path = Path()  # that they were loaded from

    @property
    def sha256(self) -> str:
        """Of the weights as a final_state.npz, wherever they came from."""
        return final_state_sha256(self.tensors)

    @property
    def rows(self) -> RowFormat:
        return understood(
            RowFormat, {key: item for key, item in self.identity["curriculum"].items() if key != "sha256"}
        )

    @property
    def model_settings(self) -> ModelSettings:
        model = self.identity["model"]
        if looked_up := self.identity.get("loaded", {}).get("options"):
            model = model | {"options": model["options"] | looked_up}
        return understood(ModelSettings, model)

    def check_fits(self, child: Identity) -> None:
        """Of a user's task, only the names and shapes of its weights can tell, when they are loaded."""
        changes = {name: pair for name, pair in differences(self.identity, child).items() if not name.startswith(_FREE)}
        if self.identity["model"].get("value_weight") and child["model"].get("value_weight"):
            changes.pop("model.value_weight", None)  # Both have the head.
        if set(changes.get("curriculum.layout", ())) == builtin.ALIKE:
            del changes["curriculum.layout"]
        kinds = {self.identity["model"]["kind"], child["model"]["kind"]}
        if not kinds <= set(builtin.TASKS):
            changes = {name: pair for name, pair in changes.items() if name == "curriculum.tokenizer.pieces_sha256"}
        elif kinds == {"hf"}:
            changes = {name: pair for name, pair in changes.items() if _OF_AN_HF_MODEL.match(name)}
        if changes:
            raise UserError(f"train.init_from: {describe(changes, 'in the parent', 'here')}. Use the parent's.")


def load_weights(path: Path) -> Weights:
    """A run gives its final state, or until it has ended, its newest sound checkpoint."""
    if path.name in (EXPORT_WEIGHTS, RunFolder(path).final_state.name):
        path = path.parent
    folder = RunFolder(path)
    if path.is_file():
        return _from_checkpoint(read_checkpoint(path), path)
    if (path / EXPORT_WEIGHTS).is_file():
        return _from_export(path)
    if folder.results.is_file() and folder.final_state.is_file():
        return _from_results(folder)
    if checkpoint := newest_sound(folder):
        return _from_checkpoint(checkpoint, path)
    if path.name == folder.best.name:
        raise UserError(f"There is no {path}. A run keeps it with run.keep_best=true, once it has validated.")
    raise UserError(f"{path} holds no weights. Name a run, one of its checkpoints, or the folder of an export.")


def load_parent(path: Path) -> Weights:
    """The weights for train.init_from. They must be the same at each of the child's launches."""
    if RunFolder(path).status.exists() and not RunFolder(path).results.exists():
        raise UserError(f"train.init_from: the run {path} has not ended. Name one of its checkpoints.")
    return load_weights(path)


def _from_checkpoint(checkpoint: Checkpoint, path: Path) -> Weights:
    return Weights(widened(checkpoint["model"]), checkpoint["identity"], checkpoint["step"], path)


def _from_results(folder: RunFolder) -> Weights:
    results = folder.read_results()
    if sha256_file(folder.final_state) != results["final_state_sha256"]:
        raise UserError(f"{folder.final_state} has changed since its run wrote it. Name one of the run's checkpoints.")
    with np.load(folder.final_state) as arrays:
        tensors = {name: torch.from_numpy(arrays[name]) for name in arrays}
    return Weights(tensors, results["identity"], results["steps"], folder.path)


def _from_export(path: Path) -> Weights:
    config = export_record(path)
    if config.get("format") == CONVERTED_FORMAT:
        raise UserError(f"{path} is for transformers. Name its run, or train on from it with model.kind=hf.")
    if config.get("format") != EXPORT_FORMAT:
        raise UserError(f"{path / EXPORT_CONFIG}: format is not {EXPORT_FORMAT!r}. Name a folder from `cm6 export`.")
    if sha256_file(path / EXPORT_WEIGHTS) != config["safetensors_sha256"]:
        raise UserError(f"{path / EXPORT_WEIGHTS} has changed since it was exported. Export it again.")
    return Weights(safetensors.torch.load_file(path / EXPORT_WEIGHTS), config["identity"], config["step"], path)
