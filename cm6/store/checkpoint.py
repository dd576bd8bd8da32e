"""The checkpoint file: what it holds, and how it is written and read. docs/formats.md describes the keys."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from cm6.errors import DIAGNOSE, RunFailure, UserError, is_out_of_memory
from cm6.files import Guard, atomic_write, is_whole_archive, sha256_file, unguarded
from cm6.store.identity import Identity
from cm6.store.nested import content_hash, leaves, with_leaves
from cm6.store.tensor_files import write_files
from cm6.types import Scores
from cm6.upgrades import upgraded_checkpoint

FORMAT = "cm6-curriculum-checkpoint-v1"


class TaskState(TypedDict):
    """What only a task's own code changes."""

    frozen: list[str]  # the parameters that don't require a gradient
    in_eval_mode: list[str]  # modules
    groups: dict[str, list[dict[str, Any]]]  # for each optimizer's groups, the `weights` by name and the `peak` rate
    objects: dict[str, Any]  # each one's state_dict, by the name of its attribute


class ModelParts(TypedDict):
    """What a step changes, other than the random states."""

    model: dict[str, Tensor]
    buffers: dict[str, Tensor] | None  # those that aren't in the state_dict
    optimizer: dict[str, Any]  # each one's state_dict, by name
    schedulers: dict[str, Any]
    task_state: NotRequired[TaskState]  # if the task has optimizers or hooks of its own
    apart: NotRequired[
        dict[str, tuple[str, str]]
    ]  # for a tensor in a file beside it, that file's kind and its name there


class StoredTraits(TypedDict):
    """None is what an earlier release didn't record."""

    weighted: bool | None
    rows_interact: bool | None
    reseeds: NotRequired[bool]
    coasts: NotRequired[bool]
    knows_rows: NotRequired[bool]  # False if the run's files hold no loss for any sample


class Metrics(TypedDict):
    steps: dict[str, Tensor]  # each measure's mean in each step
    validations: dict[int, Scores]
    probes: dict[int, Scores]


class Checkpoint(ModelParts):
    format: str
    identity: Identity
    environment: dict[str, str]  # the device and the versions of the launch that wrote it
    begun_by: str  # the version of cm6 that began the run
    inexact: list[str]  # what has ever changed under the run
    step: int
    terminal: bool  # Is it the run's last?
    ended: str | None  # and why
    deadline: float | None
    deadline_setting: str | None
    traits: StoredTraits
    rank_rng: list[dict[str, Any]]  # by lane
    exposures: dict[str, Any]  # of the ledger
    breakdown: dict[str, Any]
    metrics: Metrics
    proof: dict[str, Any]  # `Proof.of` gives it its type
    checksum: dict[str, str]  # of each other key. It is empty until the checkpoint is written


_KEYS = (
    *("format", "identity", "environment", "inexact", "step", "terminal", "ended", "deadline", "deadline_setting"),
    *("model", "optimizer", "rank_rng", "exposures", "breakdown", "metrics"),
)
_PLAIN = bool, int, float, complex, str, torch.dtype, torch.device
# What it takes to load NumPy's numbers, which an optimizer's settings may be.
NUMPY_TYPES: list[Any] = [
    np.float32().__reduce__()[0],
    np.dtype,
    *{type(np.dtype(code)) for code in "?bhilqBHILQefdFD"},
]


class DamagedCheckpoint(UserError):
    """Not the bytes that were written. An earlier checkpoint may stand in for it."""


class DamagedFrozenWeights(DamagedCheckpoint):
    """The damage is, or may be, in the file that all of a run's checkpoints share."""


def check_storable(state: Any) -> None:
    """Refuse a value that would not load again, or not as what it was."""
    for name, leaf in leaves(state):
        if not (leaf is None or type(leaf) in _PLAIN or isinstance(leaf, Tensor | np.number | np.bool)):
            raise UserError(
                f"The task's {name} is a {type(leaf).__name__}, which no checkpoint can hold. "
                "Keep tensors, numbers and text there, alone or in lists and dicts."
            )


def check_finite(checkpoint: Checkpoint, trained: Collection[str]) -> None:
    """Of the model, only the weights that are trained: a buffer may well be a mask of infinities."""
    weights = {name: weight for name, weight in checkpoint["model"].items() if name in trained}
    for name, leaf in leaves({"model": weights, "optimizer": checkpoint["optimizer"]}):
        if isinstance(leaf, Tensor) and not all(part.isfinite().all() for part in leaf.flatten().split(1 << 20)):
            raise RunFailure(f"{name} is not finite after step {checkpoint['step']}. {DIAGNOSE}")


def file_beside(checkpoint: Path, kind: str) -> Path:
    """That holds some of its tensors: its own `step`, or the `frozen` one that a run's checkpoints share."""
    checkpoint = checkpoint.resolve()
    return checkpoint.with_name(f"{checkpoint.name.partition('.pt')[0] if kind == 'step' else kind}.safetensors")


def write_apart(path: Path, checkpoint: ModelParts, guard: Guard = unguarded, leader: bool = True) -> None:
    """The tensors that its `apart` lists, each with a kind of file and its name there."""
    found, files = dict(leaves(checkpoint)), dict[Path, dict[str, Any]]()
    for name, (kind, stored) in checkpoint.get("apart", {}).items():
        files.setdefault(file_beside(path, kind), {})[stored] = found[name]
    write_files(files, guard, leader)


def _with_those_apart(path: Path, checkpoint: Mapping[str, Any]) -> Any:
    """They are mapped, and so take no memory of the process's own."""
    if not (apart := checkpoint.get("apart")):
        return checkpoint
    kinds = {kind for kind, _ in apart.values()} & {"step", "frozen"}
    files = {kind: safetensors.torch.load_file(file_beside(path, kind)) for kind in kinds}
    found = {name: files[kind][stored] for name, (kind, stored) in apart.items()}
    return with_leaves(checkpoint, found.get)


def write_checkpoint(
    path: Path, checkpoint: Checkpoint, guard: Guard = unguarded, approve: Callable[[Checkpoint], None] | None = None
) -> None:
    """`approve` may raise. The file at `path` comes last, and without it there is no checkpoint."""
    write_apart(path, checkpoint, guard)
    whole, apart = _with_those_apart(path, checkpoint), checkpoint.get("apart", {})
    if approve:
        approve(whole)
    checksums = {key: content_hash(value) for key, value in whole.items() if key != "checksum"}
    rest = with_leaves(checkpoint, lambda name, leaf: None if name in apart else leaf) if apart else checkpoint
    with atomic_write(path, guard) as file:
        try:
            torch.save(rest | {"checksum": checksums}, file)
        except RuntimeError as error:  # It reports a full disk as "unexpected pos".
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def read_checkpoint(path: Path, verified: dict[str, str] | None = None) -> Checkpoint:
    """Map and verify a checkpoint. torch.load alone accepts a flipped bit.

    `verified` are the checksums that another process has found this very file to have.
    """
    checkpoint = None
    try:
        with torch.serialization.safe_globals(NUMPY_TYPES):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        found = _with_those_apart(path, checkpoint) if isinstance(checkpoint, dict) else {}
        hashes = verified or {key: content_hash(value) for key, value in found.items() if key != "checksum"}
    except Exception as error:  # Damage can surface as nearly any type.
        _require_readable(path, error)
        _refuse_frozen_weights(path, checkpoint)
        raise DamagedCheckpoint(
            f"{path} can't be loaded: it is cut off, damaged or not a checkpoint, or lacks a .safetensors beside it."
        ) from error
    checksums = found["checksum"] if isinstance(found.get("checksum"), dict) else {}
    if found.get("format") != FORMAT and checksums.get("format") != content_hash(FORMAT):
        raise UserError(f"{path}: format is {found.get('format')!r}, not {FORMAT!r}. Move the file away.")
    for key in (*_KEYS, *hashes):
        if key not in hashes or hashes[key] != checksums.get(key):
            if key == "model":
                _refuse_frozen_weights(path, checkpoint)
            raise DamagedCheckpoint(f"{path} is damaged: {key} is missing or does not match its checksum.")
    return cast(Checkpoint, upgraded_checkpoint(found))


def _refuse_frozen_weights(path: Path, checkpoint: Any) -> None:
    """The weights of this checkpoint are wrong. If its own file is whole, the fault is in a file beside it."""
    if not (isinstance(checkpoint, dict) and is_whole_archive(path)):
        return
    kinds = {kind for kind, _ in checkpoint.get("apart", {}).values()}
    if "frozen" in kinds:
        files = " or ".join(str(file_beside(path, kind)) for kind in sorted(kinds))
        raise DamagedFrozenWeights(
            f"{files} is missing or damaged. frozen.safetensors holds the frozen weights that all of the run's "
            "checkpoints share, and nothing that was trained. Restore it from a copy. If there is none, launch the "
            "same command in a new run folder with run.stop_after_step=1, and copy the frozen.safetensors from there."
        )


def _require_readable(path: Path, error: Exception) -> None:
    """A file that can't be read or mapped just now is not a damaged one."""
    if is_out_of_memory(error) or "unable to mmap" in str(error):
        raise error
    for file in (path, *filter(Path.exists, (file_beside(path, kind) for kind in ("step", "frozen")))):
        sha256_file(file)
