"""The weights that `train.init_from` starts a new run with."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from cm6.errors import UserError
from cm6.files import read_json, sha256_file
from cm6.run.checkpoint import read_checkpoint
from cm6.run.folder import RunFolder
from cm6.run.identity import Identity, describe, differences
from cm6.run.results import final_state_bytes

# What may differ between a parent and its child.
_FREE = ("model.dropout", "model.attention", "model.geometry_bias", "curriculum.sha256", "train.")


@dataclass(frozen=True)
class Parent:
    weights: dict[str, torch.Tensor]
    identity: Identity
    sha256: str  # of the weights as a final_state.npz, whichever way they were named

    def check_fits(self, child: Identity) -> None:
        changes = {name: pair for name, pair in differences(self.identity, child).items() if not name.startswith(_FREE)}
        if changes:
            raise UserError(f"train.init_from: {describe(changes, 'in the parent', 'here')}. Use the parent's.")


def load_parent(path: Path) -> Parent:
    """`path` is a run that has ended, or one checkpoint."""
    if path.is_file():
        checkpoint = read_checkpoint(path)
        sha256 = hashlib.sha256(final_state_bytes(checkpoint["model"])).hexdigest()
        return Parent(checkpoint["model"], checkpoint["identity"], sha256)
    folder = RunFolder(path)
    if not (folder.results.is_file() and folder.final_state.is_file()):
        raise UserError(f"train.init_from: {path} is not a run that has ended. Name one, or a checkpoint file.")
    results, sha256 = read_json(folder.results), sha256_file(folder.final_state)
    if sha256 != results["final_state_sha256"]:
        raise UserError(f"train.init_from: {folder.final_state} has changed. Name one of the run's checkpoints.")
    with np.load(folder.final_state) as arrays:
        return Parent({name: torch.from_numpy(arrays[name]) for name in arrays}, results["identity"], sha256)
