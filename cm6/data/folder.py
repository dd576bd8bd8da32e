"""Opens a curriculum as read-only memory maps, and is the gate that the trainer's data must pass."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from cm6 import builtin
from cm6.data.curriculum import Curriculum
from cm6.data.manifest import READY, SCHEDULE, Manifest, read_manifest
from cm6.data.schedule import ENTRY
from cm6.errors import UserError
from cm6.files import sha256_file

_REMEDY = "Restore the folder from a copy, or prepare it again."


def open_curriculum(folder: Path) -> Curriculum:
    """Open a curriculum without checking it, for reports."""
    manifest = read_manifest(folder)
    kind = curriculum_class(manifest.rows.layout)
    try:
        # Plain arrays over the maps: indexing an np.memmap costs a Python call each time.
        stored = {name: np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r")) for name in kind.stored(manifest)}
        return kind.of(folder, manifest, np.asarray(np.memmap(folder / SCHEDULE, ENTRY, mode="r")), stored)
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"{folder} has a missing or damaged file ({error}). {_REMEDY}") from error


def curriculum_class(layout: str) -> type[Curriculum]:
    return builtin.load(builtin.LAYOUTS[layout][0])


def ready_manifest(folder: Path) -> Manifest:
    manifest = read_manifest(folder)
    if manifest.readiness != READY:
        raise UserError(f"{folder} is not ready: its readiness is {manifest.readiness!r}. Run `cm6 audit {folder}`.")
    return manifest


def open_verified(folder: Path) -> Curriculum:
    """Open a curriculum for training: it has passed the audit, and no byte of it has changed since."""
    manifest = ready_manifest(folder)
    hashes = manifest.hashes()
    for name in (
        SCHEDULE,
        *(f"{array}.npy" for array in curriculum_class(manifest.rows.layout).stored(manifest)),
        *hashes,
    ):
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
