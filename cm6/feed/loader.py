"""Turns rows into a task's batches. A dataset's items are fetched for their tickets, here or by workers.

With workers, this process never asks the dataset for an item. As under a DataLoader, a dataset can therefore open its
files or connections on first use, once in each worker.
"""

import fcntl
import gc
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from cm6.data.items import Datasets
from cm6.data.manifest import TICKET, RowFormat
from cm6.errors import RunFailure, UserError
from cm6.feed.batches import host_tensor, mapped, moved
from cm6.feed.fetcher import Fetched, Fetcher
from cm6.parallel import die_with_parent
from cm6.signals import Signals
from cm6.torch_private import dead_workers, running_workers
from cm6.types import Array, Rows

Result = TypeVar("Result")

NEEDS_DATASET = (
    "The run was trained on a Dataset. A run doesn't store your Dataset, so this can only be done in Python: call "
    "blame, diagnose, effect, evaluate or verify on the run that cm6.fit returns, or on cm6.Run(path, dataset, Task, "
    "validation=..., collate=...)."
)


@dataclass(frozen=True)
class Loader:
    form: RowFormat
    device: torch.device
    datasets: Datasets | None = None
    seed: int = 0
    workers: int = 0
    _ask_worker: Callable[[Array], Fetched] | None = None  # within `with_waiting_worker`

    def __post_init__(self) -> None:
        if self.form.length and not self.datasets:
            raise UserError(NEEDS_DATASET)
        if self.form.collated and self.datasets and not self.datasets.collate:
            raise UserError("The run has a collate function. Give it to cm6.fit or cm6.Run too, as collate.")

    def on_host(self, rows: Rows) -> dict[str, Tensor]:
        return {name: host_tensor(rows[name], dtype, self.device) for name, dtype in self.form.dtypes.items()}

    def on_one_worker(self) -> Self:
        """If it has several."""
        return replace(self, workers=1) if self.workers > 1 else self

    def batch(self, rows: Rows) -> Any:
        """One batch on the device. To load several in this way, use `with_waiting_worker`."""
        with self.on_one_worker().batches([rows]) as batches:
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
        """A batch for each array of tickets, in order. So many are needed `at_once`."""
        if self._ask_worker:
            yield map(self._ask_worker, jobs)
            return
        with self.reading(Fetcher.batch, jobs, at_once) as fetched:
            yield fetched

    @contextmanager
    def reading(
        self, read: Callable[[Fetcher, Array], Result], jobs: Iterable[Array], at_once: int = 1
    ) -> Iterator[Iterator[Result]]:
        """What `read` gives for each array of tickets, in order. It runs in the workers, if there are any."""
        cuda = self.device.type == "cuda"
        if not self.workers:
            found = (read(self._fetcher, tickets) for tickets in jobs)
            yield (mapped(_pinned, one) for one in found) if cuda else found
            return
        ahead = 2 * -(-at_once // self.workers)
        loader = self._data_loader(read, jobs, num_workers=self.workers, prefetch_factor=ahead, pin_memory=cuda)
        with running_workers(loader) as workers:
            yield self._received(workers)

    @contextmanager
    def with_waiting_worker(self) -> Iterator[Self]:
        """A loader that fetches through one waiting worker, so that many small requests set the dataset up once."""
        if not (self.datasets and self.workers):
            yield self
            return
        jobs: list[Array] = []
        loader = self._data_loader(Fetcher.batch, jobs, num_workers=1, persistent_workers=True)

        def ask(tickets: Array) -> Fetched:
            jobs[:] = [tickets]
            return next(self._received(iter(loader)))

        with running_workers(loader):
            yield replace(self, _ask_worker=ask)

    @cached_property
    def _fetcher(self) -> Fetcher:
        assert self.datasets
        return Fetcher(self.datasets, self.seed, bool(self.form.batched), self.workers)

    def _data_loader(
        self, read: Callable[[Fetcher, Array], Any], jobs: Iterable[Array], **options: Any
    ) -> DataLoader[Any]:
        gc.collect()  # A fork that collects a process group of its parent's waits for threads that it lacks.
        return DataLoader(
            _Jobs(self._fetcher, read),
            batch_size=None,
            sampler=jobs,
            collate_fn=lambda result: result,
            worker_init_fn=partial(_start_worker, self._fetcher),
            multiprocessing_context="fork",
            generator=torch.Generator(),
            **options,
        )

    def _received(self, workers: Iterator[Any]) -> Iterator[Any]:
        try:
            for result in workers:
                if isinstance(result, RunFailure):
                    raise result
                yield result
        except (RuntimeError, OSError, EOFError) as error:
            if not (dead := dead_workers(workers)):
                raise
            raise RunFailure(
                f"A worker died at {self._fetcher.last_item_of(dead[0])}, of a crash or for lack of memory. Fix the "
                "crash or lower run.workers, and run the same command again to resume."
            ) from error


@dataclass(frozen=True)
class _Jobs(Dataset[Any]):
    fetcher: Fetcher
    read: Callable[[Fetcher, Array], Any]

    def __getitem__(self, tickets: Array) -> Any:
        try:
            return self.read(self.fetcher, tickets)
        except RunFailure as failure:  # The DataLoader would wrap its own traceback round the message.
            return failure


def _pinned(leaf: Any) -> Any:
    return leaf.pin_memory() if isinstance(leaf, Tensor) else leaf


def _start_worker(fetcher: Fetcher, number: int) -> None:
    die_with_parent()
    Signals().ignore()  # SLURM and terminals signal every process, and a pause still needs its workers.
    _reopen_inherited_files()
    fetcher.start_worker(number)


def _reopen_inherited_files() -> None:
    """Forks share their position in an open file, so one worker's `seek` would make another read the wrong row."""
    for link in list(Path("/proc/self/fd").iterdir()):
        shared = int(link.name)
        with suppress(OSError):  # The listing's own descriptor is closed by now.
            flags = fcntl.fcntl(shared, fcntl.F_GETFL)
            if flags & os.O_ACCMODE == os.O_RDONLY and stat.S_ISREG(os.fstat(shared).st_mode):
                own = os.open(link, flags)
                os.lseek(own, os.lseek(shared, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, shared, os.get_inheritable(shared))
                os.close(own)
