"""Takes a user's DataLoader apart: its dataset, its collate function, and the batches that its sampler draws."""

import copy
import itertools
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset, default_collate

from cm6.config.settings import TrainSettings
from cm6.data.items import Collate, Datasets
from cm6.errors import UserError
from cm6.feed.own_generators import own_generators, seed_generators
from cm6.hardware.randomness import kept_randomness
from cm6.hashing import key_of
from cm6.types import Array
from cm6.users_code import in_users_code

Drawn = tuple[Array, Array]  # the ids of one pass in order, and the size of each batch, by step and replica

_MOST_BATCHES = 10**7  # of one pass


def datasets_of(data: Any, validation: Any, collate: Collate | None, passes: float = 1) -> Datasets | None:
    """`Datasets.of`, for arguments that may be DataLoaders."""
    loader = _checked(data, "data") if isinstance(data, DataLoader) else None
    if loader is not None:
        if collate:
            raise UserError("data is a DataLoader, which has a collate function of its own. Leave out collate.")
        data, collate = loader.dataset, None if loader.collate_fn is default_collate else loader.collate_fn
    has_loader = isinstance(validation, DataLoader)
    datasets = Datasets.of(data, validation.dataset if has_loader else validation, collate, passes)
    if datasets and has_loader:
        datasets = scoring(datasets, validation, "validation")
    return datasets and replace(datasets, loader=loader)


def scoring(datasets: Datasets, loader: DataLoader[Any], name: str) -> Datasets:
    """With, for validation, the items that one pass of this loader gives: each once, in the order of their indexes."""
    dataset: Any = _checked(loader, name).dataset
    ids = np.unique(Sampler(loader, seed=0).draw(0)[0])
    items = dataset if len(ids) == len(dataset) else Subset(dataset, ids.tolist())
    return replace(datasets, validation=items, validation_loader=loader)


def _checked(loader: DataLoader[Any], name: str) -> DataLoader[Any]:
    if isinstance(loader.dataset, IterableDataset):
        raise UserError(
            f"{name} is a DataLoader of an IterableDataset, which can't be asked for an item by its index. cm6 needs "
            "that to fix the order and to resume in the middle. Make a list of it, or turn off streaming."
        )
    if loader.batch_sampler is None:
        raise UserError(
            f"{name} is a DataLoader with batch_size=None, so cm6 can't tell its samples apart. Let each item of its "
            "dataset be one sample, and give it a batch_size or a batch_sampler."
        )
    return loader


class Sampler:
    """A loader's batch sampler, for each replica if it is distributed. It draws from copies, and changes nothing."""

    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        self._length, self._seed = len(loader.dataset), seed  # type: ignore[arg-type]
        spread = (one for one in _chain(loader.batch_sampler) if isinstance(one, DistributedSampler))
        self.replicas = next((one.num_replicas for one in spread), None)
        self._copies = [_copy_for(loader, rank) for rank in range(self.replicas or 1)]

    def draw(self, number: int) -> Drawn:
        """The pass of that number. They are to be drawn in order, since a sampler may count them."""
        by_replica = [self._batches(sampler, number) for sampler in self._copies]
        if len(set(map(len, by_replica))) > 1:
            raise UserError("The DataLoader's sampler gives its ranks different numbers of batches. Make them equal.")
        steps = [step for step in zip(*by_replica, strict=True) if any(map(len, step))]
        if not steps:
            raise UserError(
                f"The DataLoader gives no batch in epoch {number + 1}. Lower its batch_size, or leave out drop_last."
            )
        ids = np.array([index for step in steps for batch in step for index in batch])
        if ids.dtype.kind not in "iu" or ids.ndim != 1 or ids.min() < 0 or ids.max() >= self._length:
            raise UserError(
                f"The DataLoader's sampler must give whole numbers from 0 to {self._length - 1:,}, the indexes of its "
                "dataset, since those are the samples' ids."
            )
        return ids.astype(np.min_scalar_type(self._length)), np.array([list(map(len, step)) for step in steps])

    def _batches(self, sampler: Any, number: int) -> list[list[Any]]:
        with kept_randomness(), in_users_code():
            seed_generators(own_generators(sampler), key_of(f"sampler:{self._seed}:{number}"))
            for part in _chain(sampler):
                if hasattr(part, "set_epoch"):
                    part.set_epoch(number)
            batches = itertools.islice(sampler, _MOST_BATCHES + 1)
            drawn = [batch.tolist() if hasattr(batch, "tolist") else list(batch) for batch in batches]
        if len(drawn) > _MOST_BATCHES:
            raise UserError(f"The DataLoader's epoch has over {_MOST_BATCHES:,} batches. Give it a sampler that ends.")
        return drawn


def _chain(sampler: Any) -> list[Any]:
    """It, and the samplers that it wraps."""
    return [sampler, *_chain(sampler.sampler)] if hasattr(sampler, "sampler") else [sampler]


def _copy_for(loader: DataLoader[Any], rank: int) -> Any:
    shared = {}
    dataset: Any = loader.dataset
    while dataset is not None:
        shared[id(dataset)], dataset = dataset, getattr(dataset, "dataset", None)
    try:
        sampler = copy.deepcopy(loader.batch_sampler, shared)
    except TypeError as error:
        raise UserError(f"The DataLoader's sampler can't be copied: {error}. Give a list of its batches.") from error
    for part in _chain(sampler):
        if isinstance(part, DistributedSampler):
            part.rank = rank
    return sampler


def defaults_from(datasets: Datasets, train: TrainSettings, lanes: int | None, processes: int) -> dict[str, Any]:
    """The settings that a new run takes from its DataLoader. `lanes` are those that the user asks for."""
    sampler = Sampler(datasets.loader, train.seed)
    sizes, replicas = sampler.draw(0)[1], sampler.replicas or 1
    lanes = lanes or sampler.replicas or processes
    if lanes % replicas:
        raise UserError(
            f"train.lanes is {lanes}, and the DistributedSampler has {replicas} replicas, whose batches each need a "
            "lane. Leave train.lanes out, or make it a multiple of num_replicas."
        )
    usual = int(np.sort(sizes.sum(1))[len(sizes) // 2])
    batches = {"train.micro_batch": -(-usual // lanes), "train.tail": "keep", "train.split": "contiguous"}
    validation = {"run.validate_every": len(sizes)} if len(datasets.validation) else {}
    return {"train.lanes": lanes, "run.workers": datasets.loader.num_workers} | batches | validation
