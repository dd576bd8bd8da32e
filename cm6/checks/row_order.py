"""Finds out whether a task's losses come in the order of the items. A collate function may sort those by length."""

from collections.abc import Callable, Iterator
from itertools import zip_longest

import numpy as np
from torch import Tensor

from cm6.data.curriculum import Curriculum
from cm6.data.gather import gather, is_fed
from cm6.feed.batches import leaves_of
from cm6.feed.loader import Loader
from cm6.types import Array

_CANDIDATES = 64  # entries, from all over the schedule
_DRAWS, _REPEATS = 8, 3

LossesAt = Callable[[Array, int], Array]  # of a batch of these entries, under the random state of that number


def reorders(losses_at: LossesAt, curriculum: Curriculum, loader: Loader, size: int) -> bool:
    """Do two items that trade places leave the same losses behind, but not in each other's places?"""
    # The first and the last item seed what a batch draws as it is loaded, so they stay if they can.
    one, other = (1, 2) if size > 3 else (0, 1)

    def with_pair(entries: Array, first: int, second: int) -> Array:
        changed = entries.copy()
        changed[[one, other]] = entries[[first, second]]
        return changed

    def is_sign(entries: Array, state: int) -> bool:
        before, after = losses_at(entries, state), losses_at(with_pair(entries, other, one), state)
        are_the_same = np.allclose(np.sort(before), np.sort(after), rtol=1e-6, atol=0)
        return are_the_same and not np.allclose(with_pair(before, other, one), after, rtol=1e-4, atol=0)

    def are_distinct(entries: Array) -> bool:
        """Two copies of a sample would leave their dropout behind too."""
        first, second = (np.sort(losses_at(with_pair(entries, place, place), 0)) for place in (one, other))
        return not np.array_equal(first, second)

    for entries in _batches(curriculum, loader, size):
        if all(is_sign(entries, state) for state in range(_REPEATS)) and are_distinct(entries):
            return True
    return False


def _batches(curriculum: Curriculum, loader: Loader, size: int) -> Iterator[Array]:
    """Neighbours have other shapes where that can be, since items of one length would stay in their order."""
    entries = np.unique(np.linspace(0, len(curriculum.schedule) - 1, _CANDIDATES).astype(np.int64))
    entries = entries[is_fed(curriculum, entries)]
    by_shape: dict[str, list[int]] = {}
    for entry in entries.tolist():
        leaves = leaves_of(loader.batch(gather(curriculum, np.array([entry] * 2)).rows)) if loader.form.collated else ()
        by_shape.setdefault(str([one.shape for one in leaves if isinstance(one, Tensor)]), []).append(entry)
    mixed = np.array([entry for some in zip_longest(*by_shape.values()) for entry in some if entry is not None])
    for number in range(_DRAWS if len(mixed) > 1 else 0):
        yield mixed.take(2 * number - (size > 3) + np.arange(size), mode="wrap")
