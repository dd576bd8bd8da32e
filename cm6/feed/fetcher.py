"""Asks a user's Dataset for the items that some tickets name and collates them, as a DataLoader's worker does."""

import multiprocessing
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, StackDataset, Subset, TensorDataset, default_collate, get_worker_info

from cm6.data.curriculum import take
from cm6.data.items import VALIDATION, Datasets
from cm6.errors import RunFailure, explain
from cm6.feed.batches import batch_hash, leaves_of
from cm6.feed.own_generators import Generator, kept_states, own_generators, seed_generators
from cm6.hashing import hash_words, mix
from cm6.types import Array

Fetched = tuple[Any, str]  # a batch on the host, and its hash
Result = TypeVar("Result")

_LISTED = 16  # items that a message names


class Fetcher:
    """Every random generator is seeded by the ticket, so an item is the same in any process and in any order.

    Whatever the user's code raises becomes a RunFailure that names the items.
    """

    def __init__(self, datasets: Datasets, seed: int, batched: bool, workers: int) -> None:
        """With `batched`, a dataset that has `__getitems__` is asked for a whole batch at once."""
        self._datasets, self._salt, self._batched = datasets, mix(np.array([seed])), batched
        self._generators: dict[int, list[Generator]] = {}  # by side
        # The side and the index at which each worker is, in shared memory, so that a crash can be traced to an item.
        self._at = np.frombuffer(multiprocessing.RawArray("q", 2 * max(workers, 1)), np.int64).reshape(-1, 2)

    def batch(self, tickets: Array) -> Fetched:
        """For a task, which must get a row for each ticket."""
        return self._batch(tickets, self._with_every_row)

    def sampled_batch(self, tickets: Array) -> Fetched:
        """For comparing. Its items may be withheld ones, so the collate function may drop them."""
        return self._batch(tickets, self.collated)

    def _batch(self, tickets: Array, collate: Callable[[Array, Any], Fetched]) -> Fetched:
        if not len(tickets):
            return None, ""
        if (arrays := self._datasets.arrays(tickets[0, 0])) is not None:
            batch = rows_of_arrays(arrays, tickets[:, 1])
            return batch, batch_hash(batch)
        return self.using_items(tickets, collate)

    def using_items(self, tickets: Array, use: Callable[[Array, Any], Result], seed_once: bool = False) -> Result:
        """Call `use` with the tickets and their items. `seed_once` is faster, but gives other random transforms."""
        side = int(tickets[0, 0])
        holders = self._datasets.side(side), self._datasets.collate_of(side)

        def fetch() -> Result:
            with _as_in_a_worker(holders[0]), kept_states(self._generators[side]):
                return use(tickets, self._items(side, tickets, seed_once))

        if side in self._generators:
            return fetch()
        known = self._generators[side] = own_generators(*holders)
        result = fetch()
        self._generators[side] = own_generators(*holders)  # A dataset may make one when it is first used.
        return result if self._generators[side] == known else fetch()

    def _items(self, side: int, tickets: Array, seed_once: bool) -> Any:
        dataset, generators, indexes = self._datasets.side(side), self._generators[side], tickets[:, 1].tolist()
        at_once = fetches_batches(dataset) and (self._batched or not _fetches_items(dataset))
        seeds = mix(hash_words(tickets[: 1 if at_once or seed_once else None].T), self._salt).tolist()
        at = self._at[getattr(get_worker_info(), "id", 0)]
        at[:] = side, indexes[0]
        try:
            if at_once:
                seed_generators(generators, seeds[0])
                return dataset.__getitems__(indexes)
            if _only_looks_up(dataset):  # The collate function finds the generators as the last item would leave them.
                seed_generators(generators, seeds[-1])
                seeds = []
            items = []
            for number, index in enumerate(indexes):
                at[1] = index
                if number < len(seeds):
                    seed_generators(generators, seeds[number])
                items.append(dataset[index])
            return items
        except Exception as error:
            raise _failure(f"Loading {_names(tickets) if at_once else _name(*at)}", error) from None

    def collated(self, tickets: Array, items: Any) -> Fetched:
        try:
            batch = (self._datasets.collate_of(tickets[0, 0]) or default_collate)(items)
            return batch, batch_hash(batch)
        except Exception as error:
            raise _failure(f"Collating {_names(tickets)}", error) from None

    def _with_every_row(self, tickets: Array, items: Any) -> Fetched:
        missing = [number for number, item in enumerate(items) if item is None] if isinstance(items, list) else []
        others = [item for item in items if item is not None] if missing else []
        fetched = self.collated(tickets, items)
        if others and _shapes(fetched[0]) == _shapes(self.collated(tickets, others)[0]):
            raise RunFailure(
                f"The dataset gives None for {_names(tickets[missing])}, and the collate function drops it, so cm6 "
                "can't tell which loss belongs to which sample. Leave that item out of the dataset, or put the index "
                "of a training item in a file and name the file in train.without."
            )
        return fetched

    def start_worker(self, number: int) -> None:
        """Call each DataLoader's `worker_init_fn`, which may open its dataset's files."""
        for loader in (self._datasets.loader, self._datasets.validation_loader):
            if loader is not None and loader.worker_init_fn:
                with _as_in_a_worker(loader.dataset):
                    loader.worker_init_fn(number)

    def last_item_of(self, worker: int) -> str:
        return _name(*self._at[worker])


def _shapes(batch: Any) -> list[Any]:
    return [getattr(leaf, "shape", None) for leaf in leaves_of(batch)]


def rows_of_arrays(arrays: dict[str, Array], indexes: Array) -> dict[str, Tensor]:
    rows = {name: take(array, indexes) for name, array in arrays.items()}
    return {name: torch.from_numpy(one.astype(one.dtype.name, copy=False)) for name, one in rows.items()}


def fetches_batches(dataset: Any) -> bool:
    """Does it have `__getitems__`? Those of Subset and StackDataset only ask the datasets inside them."""
    method = getattr(type(dataset), "__getitems__", None)
    if method is Subset.__getitems__:
        return fetches_batches(dataset.dataset)
    if method is StackDataset.__getitems__:
        parts = dataset.datasets
        return any(map(fetches_batches, parts.values() if isinstance(parts, dict) else parts))
    return callable(method)


def _only_looks_up(dataset: Any) -> bool:
    """Then its items draw no random numbers."""
    if type(dataset) is Subset:
        return _only_looks_up(dataset.dataset)
    if type(dataset) is TensorDataset:
        return all(map(_only_looks_up, dataset.tensors))
    return type(dataset) in (list, Tensor, np.ndarray)


def _fetches_items(dataset: Any) -> bool:
    if isinstance(dataset, Subset):
        return _fetches_items(dataset.dataset)
    return getattr(type(dataset), "__getitem__", Dataset.__getitem__) is not Dataset.__getitem__


@contextmanager
def _as_in_a_worker(dataset: Any) -> Iterator[None]:
    """On one thread, and with the user's own dataset in `get_worker_info()`."""
    if info := get_worker_info():
        object.__setattr__(info, "dataset", dataset)
    threads = torch.get_num_threads()
    if threads > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)


def _failure(what: str, error: Exception) -> RunFailure:
    return RunFailure(f"{what} failed: {explain(error)}\n{traceback.format_exc().rstrip()}")


def _name(side: int, index: int) -> str:
    return f"validation item {index}" if side == VALIDATION else f"sample {index}"


def _names(tickets: Array) -> str:
    listed = ", ".join([_name(*tickets[0, :2]), *map(str, tickets[1:_LISTED, 1])])
    return listed + " and more" * (len(tickets) > _LISTED)
