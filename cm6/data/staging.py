"""Copies a curriculum to a node's own disk."""

import fcntl
import hashlib
import shutil
from pathlib import Path

from cm6.data.folder import ready_manifest
from cm6.data.gate import Verified
from cm6.data.manifest import SCHEDULE, Manifest, parts_of, write_manifest
from cm6.errors import UserError
from cm6.files import atomic_folder, json_text, lock


def open_staged(source: Path, stage_dir: Path) -> Verified:
    """Open a verified copy. Whichever process on the node comes first makes it, and later launches reuse it."""
    manifest = ready_manifest(source)
    copy = stage_dir / f"cm6-{hashlib.sha256(json_text(manifest.model_dump()).encode()).hexdigest()[:16]}"
    stage_dir.mkdir(parents=True, exist_ok=True)
    with copy.with_suffix(".lock").open("ab") as file:
        lock(file, fcntl.LOCK_EX)
        try:
            return Verified(copy)
        except UserError:
            shutil.rmtree(copy, ignore_errors=True)  # There is none yet, or a cleaner has taken part of it.
        with atomic_folder(copy) as partial:
            _copy(source, manifest, partial)
        try:
            return Verified(copy)
        except UserError:
            Verified(source)  # If the original is at fault, name that.
            raise


def _copy(source: Path, manifest: Manifest, copy: Path) -> None:
    """A mix's parts go inside it."""
    for name in (SCHEDULE, *(file.path for file in manifest.dependencies)):
        shutil.copyfile(source / name, copy / name)
    for index, part in enumerate(parts_of(source, manifest).values()):
        (copy / str(index)).mkdir()
        _copy(*part, copy / str(index))
    inside = [part.model_copy(update={"path": str(index)}) for index, part in enumerate(manifest.parts or ())]
    write_manifest(copy, manifest.model_copy(update={"parts": inside or None}))
