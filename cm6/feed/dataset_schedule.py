"""The schedule that `cm6.fit` writes for a dataset."""

import math
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from torch.utils.data import DataLoader

from cm6.audit.review import pass_audit
from cm6.config.settings import TrainSettings
from cm6.data.arrays import check_alike, formats_of
from cm6.data.curriculum import showing_counts
from cm6.data.items import LAYOUT, TRAINING, VALIDATION, Datasets
from cm6.data.manifest import Manifest, RowFormat, read_manifest
from cm6.data.opening import open_curriculum
from cm6.data.passes import check_passes, shuffled
from cm6.data.writer import note_overlap, seal, seal_listed, shuffled_pass
from cm6.errors import UserError
from cm6.feed.data_loaders import Drawn, Sampler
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
    folder: RunFolder, datasets: Datasets, train: TrainSettings, workers: int = 0, resume: Path | None = None
) -> bool:
    """False if the run has begun, and keeps the schedule that it has."""
    check_passes(datasets.passes)
    with folder.locked():
        if stored := _stored(folder.schedule):
            if folder.is_run() and stored.hashes() == read_json(folder.identity)["curriculum"]["sha256"]:
                _require_sizes(stored, datasets, folder)
                if datasets.loader is not None:
                    _require_batches(datasets.loader, train.seed, folder)
                return False
            shutil.rmtree(folder.schedule)
        batched = fetches_batches(datasets.training) or fetches_batches(datasets.validation)
        steps = _where_steps_end(datasets, train)
        if resume:  # The run goes on in the way that it began.
            began = read_checkpoint(resume)["identity"]["curriculum"]
            batched, steps = bool(began.get("batched")), began.get("steps")
        rows = RowFormat(
            layout=LAYOUT,
            length=len(datasets.training),
            collated=bool(datasets.collate) or None,
            batched=batched or None,
            steps=steps,
            validation_batch=getattr(datasets.validation_loader, "batch_size", None),
        )
        _write(folder.schedule, Loader(rows, CPU, datasets, train.seed, workers), datasets, train)
    return True


def _where_steps_end(datasets: Datasets, train: TrainSettings) -> Literal["by pass", "listed"] | None:
    if datasets.loader is not None or (datasets.passes > 1 and train.tail == "drop"):
        return "listed"
    return "by pass" if datasets.passes > 1 else None


def _write(path: Path, loader: Loader, datasets: Datasets, train: TrainSettings) -> None:
    if (training := datasets.arrays(TRAINING)) and (validation := datasets.arrays(VALIDATION)):
        check_alike(formats_of(training), formats_of(validation), "validation")
    samples, length = take_samples(loader), len(datasets.training)
    require_repeatable(loader, samples)
    surveys = take_surveys(loader, samples, needs_each_item(datasets))
    rows = loader.form.model_copy(update={"sample": hash_of_samples(samples)})
    report = {"states": length, "validation_states": len(datasets.validation)}
    fields = {"origin_files": ["(dataset)"], "seed": train.seed, "item_names": [one.name for one in surveys]}
    with atomic_folder(path) as new:
        if rows.steps == "listed":
            seal_listed(new, rows, _drawn(datasets, train), report, datasets.passes, shuffle="sampler", **fields)
        else:
            seal(new, rows, shuffled_pass(length, train.seed), report, datasets.passes, shuffle="full", **fields)
        write_surveys(new, surveys)
        pass_audit(new)
        drawn = np.ones(length, bool) if datasets.loader is None else showing_counts(open_curriculum(new)) > 0
        note_overlap(new, in_training(datasets, drawn, *(survey.each_item for survey in surveys)))


def _drawn(datasets: Datasets, train: TrainSettings) -> list[Drawn]:
    """Each pass. A fraction of one is that share of its steps."""
    if datasets.loader is not None:
        draw = Sampler(datasets.loader, train.seed).draw
    else:
        draw = partial(_full_steps, len(datasets.training), train)
    *passes, (ids, sizes) = (draw(number) for number in range(math.ceil(datasets.passes)))
    sizes = sizes[: max(1, round((datasets.passes - len(passes)) * len(sizes)))]
    return [*passes, (ids[: sizes.sum()], sizes)]


def _full_steps(length: int, train: TrainSettings, number: int) -> Drawn:
    """A shuffled pass without its short last step."""
    if length < (size := train.lanes * train.micro_batch):
        raise UserError(
            f"The dataset's {length:,} samples don't fill one step of {size:,}, and train.tail is drop. Lower "
            "train.micro_batch, or leave train.tail at its default to keep a smaller step."
        )
    ids = shuffled(np.arange(length - length % size), length, f"{train.seed}:{number}")
    return ids, np.full((length // size, 1), size)


def _require_batches(loader: DataLoader[Any], seed: int, folder: RunFolder) -> None:
    """A sampler that doesn't repeat itself can't be compared. The run's order is on disk in any case."""
    stored, (ids, sizes) = open_curriculum(folder.schedule), Sampler(loader, seed).draw(0)
    if (steps := stored.listed_steps()) is not None:
        first = steps[steps[:, 0] == 0, 1:]
        sizes = sizes if (stored.manifest.passes or 1) >= 1 else sizes[: len(first)]
        same_ids = np.array_equal(stored.schedule["record"][: sizes.sum()], ids[: sizes.sum()])
        if (same_ids and np.array_equal(first, sizes)) or not np.array_equal(ids, Sampler(loader, seed).draw(0)[0]):
            return
    raise UserError(
        f"{folder.path} holds a different run: the DataLoader gives other batches than the run began with. Go back "
        "to its batch size and sampler, or choose another run_dir. To go on with the batches that the run has "
        "stored, give fit the loader's dataset and collate function in its place."
    )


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
