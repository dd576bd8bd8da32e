"""The checkpoint file, and what it holds and has beside it for the proof. docs/formats.md lists the keys."""

import hashlib
import io
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import xxhash
from torch import Tensor

from cm6.data.gather import Chains
from cm6.errors import RunFailure, UserError
from cm6.files import Guard, atomic_write, read_json, unguarded, write_json
from cm6.upgrades import upgraded_checkpoint

FORMAT = "cm6-curriculum-checkpoint-v1"

Checkpoint = dict[str, Any]

_KEYS = (
    *("format", "identity", "environment", "inexact", "step", "terminal", "ended", "deadline", "deadline_setting"),
    *("model", "optimizer", "rank_rng", "exposures", "breakdown", "metrics"),
)
_PLAIN = bool, int, float, complex, str, torch.dtype, torch.device
# What it takes to load NumPy's numbers, which an optimizer's settings may be.
_NUMPY: list[Any] = [np.float32().__reduce__()[0], np.dtype, *{type(np.dtype(code)) for code in "?bhilqBHILQefdFD"}]

# What the step after a checkpoint gave in the process that saved it: a hash for the losses and for each part of the
# state, by what a message calls it.
Note = dict[str, str]


class DamagedCheckpoint(UserError):
    """Not the bytes that were written. An earlier checkpoint may stand in for it."""


def snapshot(value: Any) -> Any:
    """A copy in host memory that later steps can't change."""
    if isinstance(value, Tensor | np.ndarray):
        return torch.as_tensor(value).detach().to("cpu", copy=True)
    if isinstance(value, dict):
        return {key: snapshot(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(snapshot, value))
    return value


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Every tensor and plain value in nested containers, with its dotted name."""
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, f"{name}.{key}" if name else str(key))
    else:
        yield name, value


def content_hash(value: Any) -> str:
    """A SHA-256 of names, types, shapes and values. Unlike one of the file, it doesn't depend on pickling."""
    return _hashed(value, hashlib.sha256())


def quick_hash(value: Any) -> str:
    """The same by XXH3, for where training waits."""
    return _hashed(value, xxhash.xxh3_128())


def _hashed(value: Any, digest: Any) -> str:
    for name, leaf in sorted(leaves(value), key=lambda pair: pair[0]):
        if isinstance(leaf, Tensor):
            digest.update(f"{name} {leaf.dtype} {tuple(leaf.shape)}\n".encode())
            digest.update(_bytes_of(leaf))
        else:
            digest.update(f"{name} {leaf!r}\n".encode())
    return digest.hexdigest()


def _bytes_of(tensor: Tensor) -> memoryview:
    plain = tensor.detach().view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor.detach()  # NumPy has none.
    return np.ascontiguousarray(plain.cpu().numpy()).reshape(-1).view(np.uint8).data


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
        if isinstance(leaf, Tensor) and not leaf.isfinite().all():
            raise RunFailure(f"{name} is not finite after step {checkpoint['step']}. Try a lower learning rate.")


def write_checkpoint(path: Path, checkpoint: Checkpoint, guard: Guard = unguarded) -> None:
    checksums = {key: content_hash(value) for key, value in checkpoint.items() if key != "checksum"}
    # Through memory, because torch.save reports a full disk as "unexpected pos" and hides the cause.
    content = io.BytesIO()
    torch.save(checkpoint | {"checksum": checksums}, content)
    with atomic_write(path, guard) as file:
        file.write(content.getbuffer())


def read_checkpoint(path: Path) -> Checkpoint:
    """Load and verify a checkpoint. torch.load alone accepts a flipped bit."""
    content = path.read_bytes()  # A file that can't be read just now is not a damaged one.
    try:
        with torch.serialization.safe_globals(_NUMPY):
            checkpoint = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        found = checkpoint if isinstance(checkpoint, dict) else {}
        hashes = {key: content_hash(value) for key, value in found.items() if key != "checksum"}
    except Exception as error:  # Damage can surface as nearly any type.
        raise DamagedCheckpoint(f"{path} can't be loaded: it is cut off, damaged or no checkpoint.") from error
    checksums = found["checksum"] if isinstance(found.get("checksum"), dict) else {}
    if found.get("format") != FORMAT and checksums.get("format") != content_hash(FORMAT):
        raise UserError(f"{path}: format is {found.get('format')!r}, not {FORMAT!r}. Move the file away.")
    for key in (*_KEYS, *hashes):
        if key not in hashes or hashes[key] != checksums.get(key):
            raise DamagedCheckpoint(f"{path} is damaged: {key} is missing or does not match its checksum.")
    return upgraded_checkpoint(found)


@dataclass
class Proof:
    content: Chains  # of the bytes fed, by lane
    losses: Chains
    circumstances: dict[str, str] | None = None  # These only explain a difference, and never make one.
    not_measured: tuple[str, ...] = ()  # by the cm6 that began the run
    seams: tuple[tuple[int, bool], ...] = ()  # each checkpoint that a launch took over from, and whether it had a note
    gained: dict[str, str] = field(default_factory=dict)  # fingerprints of what the task has come to hold
    constants: dict[str, str] = field(default_factory=dict)  # and of those that it was built with
    answer: str | None = None  # what the task gave in the trial

    @classmethod
    def begun(cls, step: int, lanes: int) -> Self:
        return cls(Chains.begun(step, lanes), Chains.begun(step, 1))

    @classmethod
    def of(cls, checkpoint: dict[str, Any]) -> Self:
        stored = checkpoint["proof"]
        return cls(**stored | {name: Chains(**stored[name]) for name in ("content", "losses")})

    def unmeasured_seams(self) -> list[str]:
        return [f"the seam after step {step}" for step, noted in self.seams if not noted]


def note_of(checkpoint: Path) -> Path:
    return checkpoint.resolve().with_suffix(".next.json")


def write_note(checkpoint: Path, note: Note, guard: Guard = unguarded) -> None:
    write_json(note_of(checkpoint), {"next": note, "checksum": content_hash(note)}, guard)


def read_note(checkpoint: Path) -> Note | None:
    """None if a kill came first, or if it is damaged."""
    if not (path := note_of(checkpoint)).exists():
        return None
    try:
        stored = read_json(path)
    except UserError:
        stored = {}
    if stored.get("checksum") != content_hash(stored.get("next")):
        print(f"cm6: WARNING: {path} is damaged, and is passed over.", file=sys.stderr)
        return None
    return stored["next"]
