"""final_state.npz and training_results.json: functions of the terminal checkpoint, and of nothing else."""

import hashlib
import io
import math
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cm6.errors import UserError
from cm6.files import atomic_write, sha256_file, write_json
from cm6.store.checkpoint import Checkpoint
from cm6.store.checkpoint_folder import newest_sound
from cm6.store.folder import RECENT_STEPS, RESULTS_FORMAT, RunFolder
from cm6.store.losses import mean_over_steps
from cm6.upgrades import results_tell_of_proof

_UNIX = 3


def widened(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """NumPy has no bf16, and fp32 holds each of its values exactly."""
    return {name: weight.float() if weight.dtype == torch.bfloat16 else weight for name, weight in weights.items()}


class _Tail(io.BytesIO):
    """The end of a file whose earlier bytes have been taken. zipfile goes back only within a member."""

    _taken = 0

    def tell(self) -> int:
        return self._taken + super().tell()

    def seek(self, place: int, _: int = 0) -> int:
        return self._taken + super().seek(place - self._taken)

    def take(self) -> bytes:
        content = self.getvalue()
        self._taken += len(content)
        self.truncate(super().seek(0))
        return content


def _final_state(weights: dict[str, Tensor]) -> Iterator[bytes]:
    """An .npz with its members sorted by name and nothing in it that depends on the time or the machine."""
    with zipfile.ZipFile(tail := _Tail(), "w") as archive:
        for name in sorted(weights):
            member = zipfile.ZipInfo(f"{name}.npy", date_time=(1980, 1, 1, 0, 0, 0))
            member.create_system = _UNIX
            with archive.open(member, "w", force_zip64=True) as file:
                array = widened({name: weights[name]})[name].cpu().contiguous().numpy()
                np.lib.format.write_array(file, array, allow_pickle=False)
            yield tail.take()
    yield tail.take()


def final_state_sha256(weights: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for piece in _final_state(weights):
        digest.update(piece)
    return digest.hexdigest()


def summary(checkpoint: Checkpoint) -> dict[str, Any]:
    """A checkpoint in plain values, without anything that depends on when or where it was written."""
    metrics = checkpoint["metrics"]
    recent = {name: mean_over_steps(row[-RECENT_STEPS:].tolist()) for name, row in metrics["steps"].items()}
    not_measured = list(checkpoint["proof"]["not_measured"]) if results_tell_of_proof(checkpoint) else []
    return ({"not_measured": not_measured} if not_measured else {}) | {
        "identity": checkpoint["identity"],
        "ended": checkpoint["ended"],
        "steps": checkpoint["step"],
        "exact": not checkpoint["inexact"],
        "inexact": checkpoint["inexact"],
        "metrics": {
            "train": {name: mean for name, mean in recent.items() if name != "gradient_norm" and not math.isnan(mean)},
            "validation": metrics["validations"].get(checkpoint["step"]),
        },
        "exposures": {name: value for name, value in checkpoint["exposures"].items() if name != "counts"},
        "breakdown": checkpoint["breakdown"],
    }


def results_of(terminal: Checkpoint, final_state_sha256: str) -> dict[str, Any]:
    return summary(terminal) | {"format": RESULTS_FORMAT, "final_state_sha256": final_state_sha256}


def write_results(folder: RunFolder, terminal: Checkpoint) -> None:
    """The run has ended once training_results.json exists, so that comes last and is never replaced."""
    with atomic_write(folder.final_state, folder.guard) as file:
        file.writelines(_final_state(terminal["model"]))
    if not folder.results.exists():
        write_json(folder.results, results_of(terminal, sha256_file(folder.final_state)), folder.guard)


def complete_results(folder: RunFolder) -> None:
    """Write whatever an ended run lacks, as after a kill that came right after its terminal checkpoint."""
    if not (folder.results.exists() and folder.final_state.exists()):
        terminal = newest_sound(folder)
        if not (terminal and terminal["terminal"]):
            raise UserError(
                f"{folder.path} has ended, but has lost {folder.final_state.name} and its last checkpoint. Restore "
                f"either, or delete {folder.results.name} to train on from an earlier checkpoint."
            )
        write_results(folder, terminal)
    results = folder.read_results()
    with suppress(UserError):
        if folder.read_status().get("state") == results["ended"]:
            return
    folder.write_status(results["ended"], results["steps"], results["exposures"]["cursor"], "the results are written")
