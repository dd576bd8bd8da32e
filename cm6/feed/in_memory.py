"""Datasets that are only rows of arrays in memory, which can be read thousands of items at a time."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset, default_collate

from cm6.data.items import Datasets
from cm6.feed.fetcher import rows_of_arrays
from cm6.types import Array


@dataclass(frozen=True)
class InMemory:
    columns: dict[str, Array] | tuple[Tensor, ...]
    chosen: Array | None = None  # the rows of a Subset

    def batch(self, indexes: Array) -> Any:
        """What torch's collate function makes of those items."""
        indexes = indexes if self.chosen is None else self.chosen[indexes]
        if isinstance(self.columns, dict):
            return rows_of_arrays(self.columns, indexes)
        return [tensor.detach()[torch.from_numpy(indexes)] for tensor in self.columns]


def in_memory(datasets: Datasets, side: int) -> InMemory | None:
    """For a dict of arrays, a TensorDataset or a Subset of one, with no collate function."""
    if arrays := datasets.arrays(side):
        return InMemory(arrays)
    dataset, chosen = datasets.side(side), None
    while type(dataset) is Subset:
        indexes = np.asarray(dataset.indices, np.int64)
        dataset, chosen = dataset.dataset, indexes if chosen is None else indexes[chosen]
    if datasets.collate_of(side) not in (None, default_collate) or type(dataset) is not TensorDataset:
        return None
    is_plain = all(isinstance(one, Tensor) and one.layout == torch.strided for one in dataset.tensors)
    return InMemory(dataset.tensors, chosen) if is_plain else None
