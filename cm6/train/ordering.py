"""The schedule that `cm6.fit` writes for a dataset, and the sample of its items by which it is known again."""

import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
from torch import Tensor

from cm6.audit.review import pass_audit
from cm6.data.arrays import check_alike, chunks_of, formats_of
from cm6.data.gather import digest
from cm6.data.items import LAYOUT, TRAINING, VALIDATION, Datasets, tickets
from cm6.data.manifest import TICKET, Manifest, RowFormat, read_manifest
from cm6.data.passes import check_passes, shuffled
from cm6.data.writer import note_overlap, seal, shuffled_pass
from cm6.errors import UserError
from cm6.files import atomic_folder, read_json
from cm6.hashing import among, hash_rows
from cm6.store.checkpoint import quick_hash
from cm6.store.folder import RunFolder
from cm6.store.identity import describe, differences
from cm6.train.batches import leaves_of
from cm6.train.loader import Loader
from cm6.train.randomness import CPU
from cm6.types import Array

_SAMPLED_ITEMS, _SAMPLED_BYTES, _TOGETHER = 2048, 1 << 24, 8

OTHER_ITEMS = (
    "gives other items than it did. Seed any random split or list of files, and let transforms draw only from torch's, "
    "NumPy's or Python's global generator, with no seed of their own"
)


def write_schedule(folder: RunFolder, datasets: Datasets, seed: int) -> None:
    """A run that has begun keeps the one that it has."""
    check_passes(datasets.passes)
    with folder.locked():
        if stored := _stored(folder.schedule):
            if folder.is_run() and stored.hashes() == read_json(folder.identity)["curriculum"]["sha256"]:
                return _require_sizes(stored, datasets, folder)
            shutil.rmtree(folder.schedule)
        if (sample := sample_of(datasets, seed)) != sample_of(datasets, seed):
            raise UserError(f"Asked twice, the dataset or its collate {OTHER_ITEMS}.")
        rows = RowFormat(
            layout=LAYOUT, length=len(datasets.training), sample=sample, collated=bool(datasets.collate) or None
        )
        report = {"states": len(datasets.training), "validation_states": len(datasets.validation)}
        with atomic_folder(folder.schedule) as new:
            entries = shuffled_pass(len(datasets.training), seed)
            seal(new, rows, entries, report, datasets.passes, origin_files=["(dataset)"], seed=seed, shuffle="full")
            pass_audit(new)
            note_overlap(new, _in_training(datasets))


def _stored(path: Path) -> Manifest | None:
    with suppress(UserError):
        return manifest if (manifest := read_manifest(path)).rows.length else None
    return None


def _require_sizes(manifest: Manifest, datasets: Datasets, folder: RunFolder) -> None:
    names = "len(data)", "len(validation)", "passes"
    then = dict(zip(names, (manifest.unique_states, manifest.validation_states, manifest.passes or 1), strict=True))
    now = dict(zip(names, (len(datasets.training), len(datasets.validation), datasets.passes), strict=True))
    if changes := differences(then, now):
        raise UserError(f"{folder.path} is another run: {describe(changes, 'there', 'now')}. Choose another run_dir.")


def _in_training(datasets: Datasets) -> Array:
    """Flags for the validation items that are states too, as far as that is quick to tell."""
    training, validation = datasets.arrays(TRAINING), datasets.arrays(VALIDATION)
    if not (training and validation):
        return np.full(len(datasets.validation), datasets.validation is datasets.training)
    check_alike(formats_of(training), formats_of(validation), "validation")
    found, wanted = np.zeros(len(datasets.validation), bool), hash_rows(validation)
    for start in range(0, len(datasets.training), 4096):
        found |= among(wanted, hash_rows({name: array[start : start + 4096] for name, array in training.items()}))
    return found


def sample_of(datasets: Datasets, seed: int) -> str:
    return quick_hash([_sample(datasets, side, seed) for side in (TRAINING, VALIDATION)])


def _sample(datasets: Datasets, side: int, seed: int) -> list[str]:
    """Of all of some arrays, or of so many items or bytes."""
    if arrays := datasets.arrays(side):
        return [f"{name} {array.shape} {digest(chunks_of(array))}" for name, array in arrays.items()]
    length, hashes, size = len(datasets.side(side)), [], 0
    chosen = tickets(side, shuffled(np.arange(min(length, _SAMPLED_ITEMS)), length, "sample"))[TICKET]
    jobs = np.array_split(chosen, max(1, len(chosen) // _TOGETHER))
    with Loader(RowFormat(layout=LAYOUT), CPU, datasets, seed).fetching(jobs) as fetched:
        for batch, one in fetched:
            hashes.append(one)
            if (size := size + sum(leaf.nbytes for leaf in leaves_of(batch) if _is_dense(leaf))) > _SAMPLED_BYTES:
                break
    return hashes


def _is_dense(leaf: object) -> bool:
    return isinstance(leaf, np.ndarray) or (isinstance(leaf, Tensor) and not leaf.is_sparse)
