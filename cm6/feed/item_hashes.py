"""Knows a dataset again at a later launch, by hashes of its items as the task gets them.

A small sample is in the run's identity, and so must be the same on every machine. The survey covers all the items, or
as many as this machine can read in reasonable time, and lies beside the schedule.
"""

import itertools
import sys
import time
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from tqdm import tqdm

from cm6.data.arrays import chunks_of
from cm6.data.gather import digest
from cm6.data.items import TRAINING, VALIDATION, item_names, tickets
from cm6.data.manifest import TICKET, Manifest
from cm6.data.passes import shuffled
from cm6.errors import RunFailure, UserError
from cm6.feed.batches import batch_hash, leaves_of
from cm6.feed.fetcher import Fetcher
from cm6.feed.in_memory import in_memory
from cm6.feed.loader import Loader
from cm6.feed.overlap import UNKNOWN, hash_each
from cm6.files import writing
from cm6.hardware.randomness import CPU
from cm6.store.nested import quick_hash
from cm6.types import Array

SIDES = TRAINING, VALIDATION

_FILE = "item_hashes.npz"
_SAMPLED_ITEMS, _SAMPLED_BYTES, _SAMPLED_TOGETHER = 2048, 1 << 24, 8
_LARGE_ITEM = 1 << 14  # bytes
_BLOCK, _BLOCK_OF_LARGE_ITEMS = 256, 8  # items that share a hash
_LEAST_BLOCKS, _LEAST_SECONDS = 8, 10  # of a survey that can't be finished
_FIRST_SECONDS, _LATER_SECONDS = 90, 270  # for a whole survey. A later launch may be on a slower machine

_UNREPEATABLE = (
    "Seed any random split or list of files. If a transform has a random generator that cm6 can't find, seed it at "
    "the start of __getitem__ with random.getrandbits(32)"
)


@dataclass(frozen=True)
class Sample:
    """Of one side of the data."""

    hashes: list[str]
    jobs: list[Array]  # the tickets of each hash. Plain arrays need none
    items: int
    bytes: int


def take_samples(loader: Loader) -> list[Sample]:
    return [_sample(replace(loader, device=CPU), side) for side in SIDES]


def hash_of_samples(samples: Sequence[Sample]) -> str:
    return quick_hash([sample.hashes for sample in samples])


def _sample(loader: Loader, side: int) -> Sample:
    """All of some plain arrays, or else so many items or bytes."""
    assert loader.datasets
    length = len(loader.datasets.side(side))
    if arrays := loader.datasets.arrays(side):
        hashes = [f"{name} {array.shape} {digest(chunks_of(array))}" for name, array in arrays.items()]
        return Sample(hashes, [], length, sum(array.nbytes for array in arrays.values()))
    if not length:
        return Sample([""], [], 0, 0)
    chosen = tickets(side, shuffled(np.arange(min(length, _SAMPLED_ITEMS)), length, "sample"))[TICKET]
    jobs, hashes, size = np.array_split(chosen, max(1, len(chosen) // _SAMPLED_TOGETHER)), [], 0
    with loader.reading(_hash_and_size, jobs) as results:
        for one, own_size in results:
            hashes.append(one)
            if (size := size + own_size) > _SAMPLED_BYTES:
                break
    return Sample(hashes, jobs[: len(hashes)], sum(map(len, jobs[: len(hashes)])), size)


def _hash_and_size(fetcher: Fetcher, job: Array) -> tuple[str, int]:
    batch, one = fetcher.sampled_batch(job)
    dense = (leaf for leaf in leaves_of(batch) if isinstance(leaf, np.ndarray | Tensor))
    return one, sum(leaf.nbytes for leaf in dense if not getattr(leaf, "is_sparse", False))


def require_repeatable(loader: Loader, samples: Sequence[Sample]) -> None:
    """New workers would repeat themselves, so one of them is asked in the opposite order, and for one batch twice."""
    asked = [pair for sample in samples for pair in zip(sample.jobs, sample.hashes, strict=False)]
    asked = asked[::-1] + asked[:1]
    with loader.on_one_worker().reading(_hash_and_size, [job for job, _ in asked]) as results:
        if any(again != first for (again, _), (_, first) in zip(results, asked, strict=True)):
            raise UserError(
                "Asked twice for the same items, the dataset or its collate function gives different ones, so the "
                f"run could not be repeated. {_UNREPEATABLE}."
            )


@dataclass(frozen=True)
class Survey:
    """Of one side: a hash for each block of consecutive items. The blocks come in a fixed, shuffled order."""

    length: int
    block_size: int
    hashes: Array  # of the first blocks in that order. UNKNOWN where an item failed to load
    each_item: dict[int, Array] = field(default_factory=dict)  # `hash_each` of a block, by its first index

    @property
    def blocks(self) -> int:
        return -(-self.length // self.block_size)

    def starts(self, count: int) -> Array:
        """The first index of each of the first so many blocks."""
        return shuffled(np.arange(count), self.blocks, "survey") * self.block_size

    def indexes(self, start: int) -> Array:
        return np.arange(start, min(start + self.block_size, self.length))

    def items_in(self, flags: Array) -> int:
        """In those of the first blocks that are flagged."""
        return int(np.minimum(self.length - self.starts(len(flags))[flags], self.block_size).sum())

    @property
    def name(self) -> str:
        """A hash of the blocks that any machine reads, and if all were read, a hash of all."""
        first = digest([np.array([self.length]), self.hashes[:_LEAST_BLOCKS]])
        is_whole = len(self.hashes) == self.blocks and (self.hashes != UNKNOWN).all()
        return f"{first:.12}-{digest([self.hashes]):.12}" if is_whole else f"{first:.12}"


def take_surveys(loader: Loader, samples: Sequence[Sample], each_item: bool) -> list[Survey]:
    surveys = []
    for side, sample in zip(SIDES, samples, strict=True):
        assert loader.datasets
        size = _BLOCK_OF_LARGE_ITEMS if sample.bytes > _LARGE_ITEM * sample.items else _BLOCK
        empty = Survey(len(loader.datasets.side(side)), size, np.empty(0, np.uint64))
        surveys.append(_surveyed(loader, side, empty, empty.blocks, _FIRST_SECONDS, each_item))
    return surveys


def _surveyed(loader: Loader, side: int, like: Survey, blocks: int, seconds: float, each_item: bool = False) -> Survey:
    """The seed is fixed, so that two runs on one dataset have the same survey whatever their seeds are."""
    assert loader.datasets
    if not blocks:
        return like
    starts, rows = like.starts(blocks).tolist(), in_memory(loader.datasets, side)
    if rows and not each_item:
        hashes = [_as_number(batch_hash(rows.batch(like.indexes(start)))) for start in starts]
        return replace(like, hashes=np.array(hashes, np.uint64))
    jobs = (tickets(side, like.indexes(start))[TICKET] for start in starts)
    with replace(loader, seed=0, device=CPU).reading(partial(_read_block, each_item=each_item), jobs) as results:
        read = list(_in_time(results, blocks, seconds))
    if failure := next((block.failure for block in read if block.failure), None):
        print(f"cm6: WARNING: the run will stop if it needs this item. {failure}", file=sys.stderr)
    by_start = {
        start: block.each_item for start, block in zip(starts, read, strict=False) if block.each_item is not None
    }
    return replace(like, hashes=np.array([block.hash for block in read], np.uint64), each_item=by_start)


@dataclass(frozen=True)
class _Block:
    hash: int
    each_item: Array | None = None
    failure: str | None = None


def _read_block(fetcher: Fetcher, job: Array, each_item: bool) -> _Block:
    def hashed(job: Array, items: Any) -> _Block:
        own = hash_each(items, len(job)) if each_item else None  # first, since a collate function may change them
        return _Block(_as_number(fetcher.collated(job, items)[1]), own)

    try:
        return fetcher.using_items(job, hashed, seed_once=True)
    except RunFailure as failure:  # The run may withhold that item, or end before it.
        return _Block(UNKNOWN, failure=str(failure).partition("\n")[0])


def _as_number(hex_hash: str) -> int:
    return int(hex_hash[:16], 16)


def _in_time(blocks: Iterator[_Block], count: int, seconds: float) -> Iterable[_Block]:
    """All of them, unless at their pace that would take longer than `seconds`."""
    yield from itertools.islice(blocks, 1)  # It may have waited for the dataset to open its files.
    started = time.monotonic()
    for done, block in enumerate(tqdm(blocks, "comparing items", count, initial=1, disable=None, delay=3), 2):
        yield block
        elapsed = time.monotonic() - started
        if done >= _LEAST_BLOCKS and elapsed > _LEAST_SECONDS and elapsed * count / done > seconds:
            return


def write_surveys(schedule: Path, surveys: Sequence[Survey]) -> None:
    training, validation = surveys
    sizes = np.array([survey.block_size for survey in surveys])
    with writing(schedule / _FILE) as file:
        np.savez(file, block_sizes=sizes, training=training.hashes, validation=validation.hashes)


def _read_surveys(schedule: Path, lengths: Sequence[int]) -> list[Survey]:
    try:
        with np.load(schedule / _FILE) as file:
            sides = zip(lengths, file["block_sizes"].tolist(), (file["training"], file["validation"]), strict=True)
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(
            f"{schedule / _FILE} is missing or damaged, so cm6 can't tell whether the dataset has changed. Restore it "
            "from a copy, or from another run on the same dataset."
        ) from error
    return [Survey(*side) for side in sides]


@dataclass(frozen=True)
class ItemComparison:
    """Of a dataset with the one that a run began on."""

    change: str | None = None  # a sentence without its full stop
    share: float = 1  # of the items that were compared
    sampled_share: float = 1  # and of those that the identity alone vouches for


def compare_items(loader: Loader, schedule: Path, manifest: Manifest, just_surveyed: bool = False) -> ItemComparison:
    """`schedule` is the run's own folder of that name."""
    loader = replace(loader, seed=manifest.seed)
    samples, lengths = take_samples(loader), (manifest.unique_states, manifest.validation_states)
    sampled = compared = sum(sample.items for sample in samples)
    changed: list[str] = []
    if item_names(manifest):
        compared = 0
        for side, then in zip(SIDES, _read_surveys(schedule, lengths), strict=True):
            now = then if just_surveyed else _surveyed(loader, side, then, len(then.hashes), _LATER_SECONDS)
            before = then.hashes[: len(now.hashes)]
            known = (before != UNKNOWN) & (now.hashes != UNKNOWN)
            compared += then.items_in(known)
            if len(starts := then.starts(len(known))[known & (before != now.hashes)]):
                first, last = then.indexes(starts.min())[[0, -1]]
                changed.append(f"{'validation' if side == VALIDATION else 'data'}[{first}:{last + 1}]")
    change = None
    if changed or hash_of_samples(samples) != manifest.rows.sample:
        where = f", first somewhere in {changed[0]}" if changed else ""
        change = (
            f"gives other items than it did before{where}. To train on a changed dataset, choose another run_dir. "
            f"If you haven't changed it, something in it is random. {_UNREPEATABLE}"
        )
    return ItemComparison(change, max(compared, sampled) / sum(lengths), sampled / sum(lengths))
