"""A trained model's weights, from a run, a checkpoint or an export."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from cm6 import builtin
from cm6.config.loading import load_config
from cm6.config.settings import Config, Shape
from cm6.data.manifest import RowFormat
from cm6.errors import UserError
from cm6.files import sha256_file
from cm6.store.checkpoint import NUMPY_TYPES, Checkpoint, DamagedCheckpoint, read_checkpoint
from cm6.store.checkpoint_folder import newest_sound
from cm6.store.folder import (
    EXPORT_CONFIG,
    EXPORT_WEIGHTS,
    RunFolder,
    export_record,
    home_of,
)
from cm6.store.identity import Identity, describe, differences, stored_config, understood
from cm6.store.results import final_state_sha256, widened

EXPORT_FORMAT, CONVERTED_FORMAT = "cm6-export-v1", "cm6-hf-export-v1"
EXPORT_OBJECTS = "objects.pt"

# What a fine-tune must share with its parent. The config of an hf model decides the rest, such as the block size.
_OF_ANY_MODEL = re.compile(r"curriculum\.tokenizer\.pieces|loaded\.reloaded")
_OF_A_BUILT_IN = re.compile(r"model\.|curriculum\.(?!extras|sha256|tokenizer\.(?!pieces|end))")
_OF_AN_HF_MODEL = re.compile(
    rf"{_OF_ANY_MODEL.pattern}|curriculum\.alphabet|model\.options\.(config\.|lora)(?!\S*drop)"
)
# Fields of a config of transformers that act only on training, or on how text is generated.
LEAVES_THE_LOGITS = re.compile(
    r"(dropout|pdrop|layerdrop|jitter|aux_loss_coef)\w*$|(^|\.)(output_(router_logits|attentions|hidden_states)|use_cache|(bos|eos|pad)_token_id)$"
    r"|(architectures|initializer_range)$"
)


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
        fields = {key: item for key, item in self.identity["curriculum"].items() if key != "sha256"}
        return understood(RowFormat, fields)

    @property
    def config(self) -> Config:
        return stored_config(self.identity)

    @property
    def base(self) -> dict[str, Any]:
        """The options that say where its pretrained model is, as far as that is known. An identity doesn't."""
        home = RunFolder(home_of(self.path))
        options = (load_config(home.config) if home.config.is_file() else self.config).model.options
        exported = export_record(home.path).get("base", {}) if (home.path / EXPORT_WEIGHTS).is_file() else {}
        return {name: options[name] for name in ("name", "revision") if options.get(name)} | exported

    @cached_property
    def objects(self) -> dict[str, Any] | None:
        """The state_dict of each of the task's objects. None if that was in a checkpoint which has gone."""
        if (self.path / EXPORT_WEIGHTS).is_file():
            return _exported_objects(self.path)
        file = self.path if self.path.is_file() else RunFolder(self.path).checkpoint(self.step)
        if not file.is_file():
            return None
        return task_state["objects"] if (task_state := read_checkpoint(file).get("task_state")) else {}

    def check_fits(self, child: Identity) -> None:
        """Of a user's task, only the names and shapes of its weights can tell, when they are loaded."""
        kinds = {self.identity["model"]["kind"], child["model"]["kind"]}
        built_in = _OF_AN_HF_MODEL if kinds == {"hf"} else _OF_A_BUILT_IN
        shared = built_in if kinds <= set(builtin.TASKS) else _OF_ANY_MODEL
        found = differences(self.identity | {"model": _anatomy(self.identity)}, child | {"model": _anatomy(child)})
        if changes := {name: pair for name, pair in found.items() if shared.match(name) and not _are_alike(*pair)}:
            raise UserError(
                f"train.init_from: {describe(changes, 'in the parent', 'here')}. Use the same as the parent, the "
                "model that train.init_from names."
            )
        if edited := _edits_of_the_base(self.identity, child):
            changes_text = describe(edited, "in the parent", "here")
            raise UserError(
                f"train.init_from: the pretrained model's config.json has changed: {changes_text}. Restore it."
            )


def _edits_of_the_base(parent: Identity, child: Identity) -> dict[str, tuple[Any, Any]]:
    """How the config of the same pretrained weights differs, where that could change what the model computes."""
    first, second = (dict(identity.get("loaded", {})) for identity in (parent, child))
    configs = [json.loads(loaded.pop("options", {}).get("published", "{}")) for loaded in (first, second)]
    if not first or first != second:
        return {}
    return {name: pair for name, pair in differences(*configs).items() if not LEAVES_THE_LOGITS.search(name)}


def _anatomy(identity: Identity) -> dict[str, Any]:
    return model.anatomy() if isinstance(model := stored_config(identity).model, Shape) else identity["model"]


def _are_alike(first: Any, second: Any) -> bool:
    return {str(first), str(second)} in builtin.ALIKE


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
    if results["identity"]["train"].get("shard"):  # They may not fit in memory, and a checkpoint's are mapped.
        with suppress(FileNotFoundError, DamagedCheckpoint):
            last = _from_checkpoint(read_checkpoint(folder.checkpoint(results["steps"])), folder.path)
            if last.sha256 == results["final_state_sha256"]:
                return last
    with np.load(folder.final_state) as arrays:
        tensors = {name: torch.from_numpy(arrays[name]) for name in arrays}
    return Weights(tensors, results["identity"], results["steps"], folder.path)


def _from_export(path: Path) -> Weights:
    config = export_record(path)
    if config.get("format") == CONVERTED_FORMAT:
        raise UserError(f"{path} is an export for transformers. Name its run, or train it further with model.kind=hf.")
    if config.get("format") != EXPORT_FORMAT:
        raise UserError(f"{path / EXPORT_CONFIG}: format is not {EXPORT_FORMAT!r}. Name a folder from `cm6 export`.")
    if sha256_file(path / EXPORT_WEIGHTS) != config["safetensors_sha256"]:
        raise UserError(f"{path / EXPORT_WEIGHTS} has changed since it was exported. Export it again.")
    return Weights(safetensors.torch.load_file(path / EXPORT_WEIGHTS), config["identity"], config["step"], path)


def _exported_objects(path: Path) -> dict[str, Any]:
    if not (sha256 := export_record(path).get("files_sha256", {}).get(EXPORT_OBJECTS)):
        return {}
    if sha256_file(path / EXPORT_OBJECTS) != sha256:
        raise UserError(f"{path / EXPORT_OBJECTS} has changed since it was exported. Export it again.")
    with torch.serialization.safe_globals(NUMPY_TYPES):
        return torch.load(path / EXPORT_OBJECTS, "cpu", weights_only=True)
