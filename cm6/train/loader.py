"""Turns rows into a task's batches. A dataset's items are fetched for their tickets, here or by workers."""

import gc
import multiprocessing
import random
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate, get_worker_info

from cm6.data.curriculum import take
from cm6.data.items import VALIDATION, Datasets
from cm6.data.manifest import TICKET, RowFormat
from cm6.errors import RunFailure, UserError, explain
from cm6.hashing import hash_words, mix
from cm6.parallel import die_with_parent
from cm6.torch_private import dead_workers, running_workers
from cm6.train.batches import batch_hash, host_tensor, mapped, moved
from cm6.train.signals import Signals
from cm6.types import Array, Rows

Fetched = tuple[Any, str]  # a batch on the host, and its hash

NEEDS_DATASET = "The run's rows are a dataset, which no folder can name. Give it to cm6.fit or cm6.Run, in Python."


@dataclass(frozen=True)
class Loader:
    form: RowFormat
    device: torch.device
    datasets: Datasets | None = None
    seed: int = 0
    workers: int = 0

    def __post_init__(self) -> None:
        if self.form.length and not self.datasets:
            raise UserError(NEEDS_DATASET)
        if self.form.collated and self.datasets and not self.datasets.collate:
            raise UserError("The run has a collate function. Give it to cm6.fit or cm6.Run too, as collate.")

    def on_host(self, rows: Rows) -> dict[str, Tensor]:
        return {name: host_tensor(rows[name], dtype, self.device) for name, dtype in self.form.dtypes.items()}

    def batch(self, rows: Rows) -> Any:
        with replace(self, workers=0).batches([rows]) as batches:
            return next(batches)

    @contextmanager
    def batches(self, jobs: Iterable[Rows]) -> Iterator[Iterator[Any]]:
        """On the device. Taking one may seed the global generators."""
        if not self.datasets:
            yield (moved(self.on_host(rows), self.device) for rows in jobs)
            return
        with self.fetching(rows[TICKET] for rows in jobs) as fetched:
            yield (moved(batch, self.device) for batch, _ in fetched)

    @contextmanager
    def fetching(self, jobs: Iterable[Array], at_once: int = 1) -> Iterator[Iterator[Fetched]]:
        """For each array of tickets, in order. So many are needed `at_once`."""
        assert self.datasets
        fetcher, cuda = _Fetcher(self.datasets, self.seed, self.workers), self.device.type == "cuda"
        if not self.workers:
            found = (_unless_failed(fetcher[tickets]) for tickets in jobs)
            yield (mapped(_pinned, one) for one in found) if cuda else found
            return
        options: dict[str, Any] = {
            "collate_fn": lambda fetched: fetched,
            "worker_init_fn": _start_worker,
            "prefetch_factor": 2 * -(-at_once // self.workers),
            "multiprocessing_context": "fork",
            "generator": torch.Generator(),
        }
        loader = DataLoader(fetcher, None, sampler=jobs, num_workers=self.workers, pin_memory=cuda, **options)
        gc.collect()  # A fork that collects a process group of its parent's waits for threads that it lacks.
        with running_workers(loader) as workers:
            yield fetcher.received(workers)


class _Fetcher(Dataset[Fetched | str]):
    def __init__(self, datasets: Datasets, seed: int, workers: int) -> None:
        self._datasets, self._salt = datasets, mix(np.array([seed]))
        self._at = np.frombuffer(multiprocessing.RawArray("q", 2 * max(workers, 1)), np.int64).reshape(-1, 2)

    def __getitem__(self, tickets: Array) -> Fetched | str:
        """Or what went wrong."""
        at, threads = self._at[getattr(get_worker_info(), "id", 0)], torch.get_num_threads()
        if not len(tickets):
            return None, ""
        if (arrays := self._datasets.arrays(tickets[0, 0])) is not None:
            rows = {name: take(array, tickets[:, 1]) for name, array in arrays.items()}
            batch = {name: torch.from_numpy(one.astype(one.dtype.name, copy=False)) for name, one in rows.items()}
            return batch, batch_hash(batch)
        items, seeds = [], mix(hash_words(tickets.T), self._salt).tolist()
        try:
            if threads > 1:
                torch.set_num_threads(1)  # as in a worker
            for (side, index, _), seed in zip(tickets.tolist(), seeds, strict=True):
                at[:] = side, index
                _seed_all(seed)
                items.append(self._datasets.side(side)[index])
            batch = (self._datasets.collate or default_collate)(items)
            return batch, batch_hash(batch)
        except Exception as error:
            what = f"Loading {_name(*at)}" if len(items) < len(tickets) else f"Collating {_names(tickets)}"
            return f"{what} failed: {explain(error)}\n{traceback.format_exc().rstrip()}"
        finally:
            if threads > 1:
                torch.set_num_threads(threads)

    def received(self, workers: Iterator[Any]) -> Iterator[Fetched]:
        try:
            yield from map(_unless_failed, workers)
        except (RuntimeError, OSError, EOFError) as error:
            if not (dead := dead_workers(workers)):
                raise
            raise RunFailure(
                f"A worker died at {_name(*self._at[dead[0]])}, of a crash or for lack of memory. "
                "Mend that or lower run.workers, and the same command carries on."
            ) from error


def _seed_all(seed: int) -> None:
    """NumPy and torch would draw the same numbers from the same 32 bits."""
    random.seed(seed)
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed)


def _unless_failed(fetched: Fetched | str) -> Fetched:
    if isinstance(fetched, str):
        raise RunFailure(fetched)
    return fetched


def _name(side: int, index: int) -> str:
    return f"validation item {index}" if side == VALIDATION else f"state {index}"


def _names(tickets: Array) -> str:
    return ", ".join([_name(*tickets[0, :2]), *map(str, tickets[1:16, 1])]) + " and more" * (len(tickets) > 16)


def _pinned(leaf: Any) -> Any:
    return leaf.pin_memory() if isinstance(leaf, Tensor) else leaf


def _start_worker(number: int) -> None:
    die_with_parent()
    Signals().ignore()  # SLURM and terminals signal every process, and a pause still needs its workers.
