"""Opens a curriculum as read-only memory maps, and is the gate that the trainer's data must pass."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cm6.chess.rows import Array
from cm6.data.manifest import READY, SCHEDULE, Manifest, read_manifest
from cm6.data.schedule import ENTRY
from cm6.errors import UserError
from cm6.files import sha256_file
from cm6.text import windows

_ARRAYS = (
    *("x", "y", "source", "phase", "kind", "offsets", "ties", "origin", "position"),
    *("val_x", "val_y", "val_source", "val_phase", "val_unseen"),
)
_REMEDY = "Restore the folder from a copy, or prepare it again."


@dataclass(frozen=True)
class Curriculum:
    """docs/formats.md describes each array."""

    folder: Path
    manifest: Manifest
    schedule: Array
    x: Array
    y: Array
    source: Array
    phase: Array
    kind: Array
    offsets: Array
    ties: Array
    origin: Array
    position: Array
    val_x: Array
    val_y: Array
    val_source: Array
    val_phase: Array
    val_unseen: Array

    def ties_of(self, state: int) -> Array:
        return self.ties[self.offsets[state] : self.offsets[state + 1]]


def open_curriculum(folder: Path) -> Curriculum:
    """Open a curriculum without checking it, for reports."""
    manifest = read_manifest(folder)
    try:
        # Plain arrays over the maps: indexing an np.memmap costs a Python call each time.
        arrays = {name: np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r")) for name in _stored(manifest)}
        if manifest.rows.block_size and manifest.stride:
            arrays = windows.window_arrays(**arrays, block_size=manifest.rows.block_size, stride=manifest.stride)
        schedule = np.asarray(np.memmap(folder / SCHEDULE, ENTRY, mode="r"))
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"{folder} has a missing or damaged file ({error}). {_REMEDY}") from error
    return Curriculum(folder, manifest, schedule, **arrays)


def _stored(manifest: Manifest) -> tuple[str, ...]:
    return windows.FILES if manifest.rows.block_size else _ARRAYS


def ready_manifest(folder: Path) -> Manifest:
    manifest = read_manifest(folder)
    if manifest.readiness != READY:
        raise UserError(f"{folder} is not ready: its readiness is {manifest.readiness!r}. Run `cm6 audit {folder}`.")
    return manifest


def open_verified(folder: Path) -> Curriculum:
    """Open a curriculum for training: it has passed the audit, and no byte of it has changed since."""
    manifest = ready_manifest(folder)
    hashes = manifest.hashes()
    for name in (SCHEDULE, *(f"{array}.npy" for array in _stored(manifest)), *hashes):
        if name not in hashes or not (folder / name).is_file():
            raise UserError(f"{folder / name} is missing from the folder or from its manifest. {_REMEDY}")
    size, expected = (folder / SCHEDULE).stat().st_size, manifest.schedule_entries * ENTRY.itemsize
    if size != expected:
        raise UserError(f"{folder / SCHEDULE} has {size:,} bytes, but schedule_entries means {expected:,}. {_REMEDY}")
    with ThreadPoolExecutor(4) as threads:
        found = threads.map(sha256_file, [folder / name for name in hashes])
    for name, digest in zip(hashes, found, strict=True):
        if digest != hashes[name]:
            raise UserError(f"{folder / name} has changed: its sha256 differs from the manifest's. {_REMEDY}")
    return open_curriculum(folder)
