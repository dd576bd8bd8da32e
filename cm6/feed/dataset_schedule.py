"""The schedule that `cm6.fit` writes for a dataset."""

import shutil
from contextlib import suppress
from pathlib import Path

from cm6.audit.review import pass_audit
from cm6.data.arrays import check_alike, formats_of
from cm6.data.items import LAYOUT, TRAINING, VALIDATION, Datasets
from cm6.data.manifest import Manifest, RowFormat, read_manifest
from cm6.data.passes import check_passes
from cm6.data.writer import note_overlap, seal, shuffled_pass
from cm6.errors import UserError
from cm6.feed.fetcher import fetches_batches
from cm6.feed.item_hashes import hash_of_samples, require_repeatable, take_samples, take_surveys, write_surveys
from cm6.feed.loader import Loader
from cm6.feed.overlap import in_training, needs_each_item
from cm6.files import atomic_folder, read_json
from cm6.hardware.randomness import CPU
from cm6.store.checkpoint import read_checkpoint
from cm6.store.folder import RunFolder
from cm6.store.identity import describe, differences


def write_schedule(
    folder: RunFolder, datasets: Datasets, seed: int, workers: int = 0, resume: Path | None = None
) -> bool:
    """False if the run has begun, and keeps the schedule that it has."""
    check_passes(datasets.passes)
    with folder.locked():
        if stored := _stored(folder.schedule):
            if folder.is_run() and stored.hashes() == read_json(folder.identity)["curriculum"]["sha256"]:
                _require_sizes(stored, datasets, folder)
                return False
            shutil.rmtree(folder.schedule)
        batched = fetches_batches(datasets.training) or fetches_batches(datasets.validation)
        if resume:  # The run goes on fetching in the way that it began.
            batched = bool(read_checkpoint(resume)["identity"]["curriculum"].get("batched"))
        rows = RowFormat(
            layout=LAYOUT,
            length=len(datasets.training),
            collated=bool(datasets.collate) or None,
            batched=batched or None,
        )
        _write(folder.schedule, Loader(rows, CPU, datasets, seed, workers), datasets)
    return True


def _write(path: Path, loader: Loader, datasets: Datasets) -> None:
    if (training := datasets.arrays(TRAINING)) and (validation := datasets.arrays(VALIDATION)):
        check_alike(formats_of(training), formats_of(validation), "validation")
    samples = take_samples(loader)
    require_repeatable(loader, samples)
    surveys = take_surveys(loader, samples, needs_each_item(datasets))
    rows = loader.form.model_copy(update={"sample": hash_of_samples(samples)})
    report = {"states": len(datasets.training), "validation_states": len(datasets.validation)}
    fields = {"origin_files": ["(dataset)"], "seed": loader.seed, "shuffle": "full"}
    with atomic_folder(path) as new:
        entries = shuffled_pass(len(datasets.training), loader.seed)
        seal(new, rows, entries, report, datasets.passes, item_names=[one.name for one in surveys], **fields)
        write_surveys(new, surveys)
        pass_audit(new)
        note_overlap(new, in_training(datasets, *(survey.each_item for survey in surveys)))


def _stored(path: Path) -> Manifest | None:
    with suppress(UserError):
        return manifest if (manifest := read_manifest(path)).rows.length else None
    return None


def _require_sizes(manifest: Manifest, datasets: Datasets, folder: RunFolder) -> None:
    names = "len(data)", "len(validation)", "passes"
    then = dict(zip(names, (manifest.unique_states, manifest.validation_states, manifest.passes or 1), strict=True))
    now = dict(zip(names, (len(datasets.training), len(datasets.validation), datasets.passes), strict=True))
    if changes := differences(then, now):
        raise UserError(
            f"{folder.path} holds a different run: {describe(changes, 'there', 'now')}. Choose another run_dir."
        )
