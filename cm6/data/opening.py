"""Opens a curriculum as read-only memory maps."""

import errno
from pathlib import Path
from typing import Any

import numpy as np

from cm6 import builtin
from cm6.data.curriculum import Curriculum
from cm6.data.manifest import READY, SCHEDULE, Manifest, TokenizerFormat, parts_of, read_manifest
from cm6.data.mixed import Mixed
from cm6.errors import UserError
from cm6.files import allow_open_files, sha256_file

REMEDY = "Restore the folder from a copy, or prepare it again."


def open_curriculum(folder: Path) -> Curriculum:
    """Open a curriculum without checking it, as a report does."""
    manifest = read_manifest(folder)
    kind = kind_of(manifest)
    allow_open_files()
    parts = {name: open_curriculum(path) for name, (path, _) in parts_of(folder, manifest).items()}
    try:
        # Plain arrays over the maps: indexing an np.memmap costs a Python call each time.
        stored: dict[str, Any] = {"parts": parts} if parts else {}
        stored |= {name: np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r")) for name in kind.stored(manifest)}
        schedule = np.asarray(np.memmap(folder / SCHEDULE, manifest.entry_type, mode="r"))
        return kind.of(folder, manifest, schedule, stored)
    except (OSError, ValueError, EOFError) as error:
        if isinstance(error, OSError) and error.errno == errno.EMFILE:
            raise UserError(f"{folder} needs more open files than this system allows. Raise `ulimit -Hn`.") from error
        raise UserError(f"{folder} has a missing or damaged file ({error}). {REMEDY}") from error


def kind_of(manifest: Manifest) -> type[Curriculum]:
    return Mixed if manifest.parts else curriculum_class(manifest.rows.layout)


def curriculum_class(layout: str) -> type[Curriculum]:
    return builtin.load(builtin.LAYOUTS[layout].curriculum)


def ready_manifest(folder: Path) -> Manifest:
    manifest = read_manifest(folder)
    if manifest.readiness != READY:
        raise UserError(f"{folder} is not ready: its readiness is {manifest.readiness!r}. Run `cm6 audit {folder}`.")
    return manifest


def sound_tokenizer(folder: Path, stored: TokenizerFormat) -> list[Path]:
    """Its files."""
    for name, sha256 in stored.hashes().items():
        if sha256_file(folder / name) != sha256:
            raise UserError(f"{folder / name} has changed since cm6 stored it. Restore it from a copy.")
    return [folder / name for name in stored.hashes()]
