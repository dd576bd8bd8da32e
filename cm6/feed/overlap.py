"""Finds the validation items that training has too: by where they come from, and by what they hold."""

import io
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xxhash
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from cm6.data.items import TRAINING, VALIDATION, Datasets
from cm6.feed.batches import leaves_of
from cm6.feed.in_memory import in_memory
from cm6.hashing import among, hash_rows
from cm6.store.tensor_files import bytes_of
from cm6.types import Array

UNKNOWN = 0  # in place of a hash

_CHUNK_BYTES = 1 << 24


def needs_each_item(datasets: Datasets) -> bool:
    """Must the items be hashed one by one to find the overlap?"""
    return bool(len(datasets.validation)) and not (in_memory(datasets, TRAINING) and in_memory(datasets, VALIDATION))


def in_training(
    datasets: Datasets, drawn: Array, training: Mapping[int, Array], validation: Mapping[int, Array]
) -> Array:
    """A flag for each validation item. `drawn` flags the training items that count: a sampler may take only some.

    The mappings hold `hash_each` of some items, by the index of the first.
    """
    if not len(datasets.validation):
        return np.zeros(0, bool)
    if needs_each_item(datasets):
        wanted = np.full(len(datasets.validation), UNKNOWN, np.uint64)
        for start, hashes in validation.items():
            wanted[start : start + len(hashes)] = hashes
        blocks = (hashes[drawn[start : start + len(hashes)]] for start, hashes in training.items())
        trained = np.concatenate([np.empty(0, np.uint64), *blocks])
    else:
        trained, wanted = _row_hashes(datasets, TRAINING)[drawn], _row_hashes(datasets, VALIDATION)
    return (among(wanted, trained) & (wanted != UNKNOWN)) | _from_the_same_place(datasets, np.flatnonzero(drawn))


def _from_the_same_place(datasets: Datasets, drawn: Array) -> Array:
    """This also holds under random transforms, and for items that there was no time to read."""
    found = np.zeros(len(datasets.validation), bool)
    for source, indexes, places in _sources(datasets.validation, np.arange(len(found)), np.arange(len(found))):
        for other, trained, _ in _sources(datasets.training, drawn, drawn):
            if other is source:
                found[places] |= np.isin(indexes, trained)
    return found


def _sources(dataset: Any, indexes: Array, places: Array) -> Iterator[tuple[Any, Array, Array]]:
    """Each dataset inside Subsets and ConcatDatasets, with the indexes that are taken from it and their places."""
    if isinstance(dataset, Subset):
        inner = np.asarray(dataset.indices, np.int64)[indexes] % max(1, len(dataset.dataset))  # type: ignore[arg-type]
        yield from _sources(dataset.dataset, inner, places)
    elif isinstance(dataset, ConcatDataset):
        ends = dataset.cumulative_sizes
        for part, start, end in zip(dataset.datasets, [0, *ends], ends, strict=False):
            inside = (start <= indexes) & (indexes < end)
            yield from _sources(part, indexes[inside] - start, places[inside])
    else:
        yield dataset, indexes, places


def _row_hashes(datasets: Datasets, side: int) -> Array:
    rows, length = in_memory(datasets, side), len(datasets.side(side))
    assert rows

    def hashes(indexes: Array) -> Array:
        columns = (np.frombuffer(bytes_of(leaf), np.uint8) for leaf in leaves_of(rows.batch(indexes)))
        return hash_rows({f"{number}": column.reshape(len(indexes), -1) for number, column in enumerate(columns)})

    size = max(1, _CHUNK_BYTES // max(1, sum(leaf.nbytes for leaf in leaves_of(rows.batch(np.arange(1))))))
    return np.concatenate([hashes(np.arange(start, min(start + size, length))) for start in range(0, length, size)])


def hash_each(items: Any, count: int) -> Array:
    """Of items of any type, before they are collated. It is UNKNOWN for one that can't be pickled."""
    hashes = np.full(count, UNKNOWN, np.uint64)
    if isinstance(items, list) and len(items) == count:  # `__getitems__` may give a whole batch.
        pickler = _ByValue()
        hashes[:] = [pickler.hash_of(item) for item in items]
    return hashes


class _ByValue(pickle.Pickler):
    """The usual pickle of a tensor holds all of the storage that it is a view of."""

    def __init__(self) -> None:
        super().__init__(file := io.BytesIO())
        self._file = file
        self.fast = True  # Otherwise the bytes would depend on which equal values are one object.

    def hash_of(self, item: Any) -> int:
        self._file.truncate(self._file.seek(0))
        try:
            self.dump(sorted(item.items()) if isinstance(item, dict) else item)
        except Exception:  # Pickling raises whatever the item's own code does.
            return UNKNOWN
        return UNKNOWN if item is None else xxhash.xxh3_64_intdigest(self._file.getvalue())

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return tuple, ((tuple(value.shape), bytes(bytes_of(value))),)
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            return tuple, ((value.shape, value.tobytes()),)
        return NotImplemented
