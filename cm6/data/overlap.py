"""Validation rows that are training rows too: the one check for them, which marks them in the manifest."""

import base64
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from cm6.data.curriculum import Curriculum
from cm6.data.folder import open_curriculum
from cm6.data.manifest import write_manifest
from cm6.hashing import among
from cm6.types import Array

_CHUNK_VALUES = 1 << 22


def among_states(fingerprints: Array, curriculum: Curriculum) -> Array:
    """For each row's fingerprint, is it that of one of the curriculum's states?"""
    size = max(1, _CHUNK_VALUES // max(1, sum(row.size for row in curriculum.blank().values())))
    order, found = np.argsort(fingerprints), np.zeros(len(fingerprints), bool)
    wanted = fingerprints[order]  # A search for sorted values stays in the CPU's cache.
    for start in range(0, curriculum.states if len(wanted) else 0, size):
        ids = np.arange(start, min(start + size, curriculum.states))
        found[order] |= among(wanted, curriculum.fingerprints(curriculum.rows(ids, np.zeros(len(ids), np.uint16))))
    return found


def note_overlap(folder: Path, seen: Array | None = None) -> dict[str, int]:
    """Mark the validation rows of a new curriculum that are states too, unless `seen` has them, and count them."""
    curriculum = open_curriculum(folder)
    if seen is None:
        seen = among_states(curriculum.fingerprints(curriculum.validation()), curriculum)
    if not seen.any():
        return {}
    bits = base64.b64encode(np.packbits(seen).data).decode()
    manifest = curriculum.manifest.model_copy(update={"validation_in_training": bits})
    write_manifest(folder, manifest)
    left_out = int(replace(curriculum, manifest=manifest).in_training()[1].sum())
    of_all = f"of the {len(seen):,} validation rows are training rows too"
    if left_out:
        print(f"cm6: note: {left_out:,} {of_all}, and are left out.", file=sys.stderr)
    if kept := int(seen.sum()) - left_out:
        apart = " The others are scored apart, as `unseen`." * (not seen.all())
        print(f"cm6: WARNING: {kept:,} {of_all}, which flatters their scores.{apart}", file=sys.stderr)
    return {"validation_in_training": int(seen.sum())}
