"""How much of each kind of data has been trained on, and how often."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from cm6.data.curriculum import Grouping
from cm6.types import Array

_CHUNK = 1 << 20
_BANDS = 4  # of how often a sample has been seen, between once and the most that any is
_WORDS = {0: "never", 1: "once", 2: "twice"}

EVERYTHING = Grouping(("all samples",), np.zeros_like)


class Bands:
    """Ranges of how often a sample has been seen. Each is wider than the one before.

    >>> Bands(20).names
    ['never', 'once', '2 to 3 times', '4 to 8 times', '9 to 19 times', '20 times']
    """

    def __init__(self, most: int) -> None:
        self._starts = np.unique([0, *np.round(np.geomspace(1, most, _BANDS + 1))]).astype(np.int64)
        ranges = pairwise([*self._starts.tolist(), most + 1])
        self.names = [_WORDS.get(a, f"{a} times") if b == a + 1 else f"{a} to {b - 1} times" for a, b in ranges]

    def of(self, times: Array) -> Array:
        return self._starts.searchsorted(times, "right") - 1


class Tally:
    """For each group of one grouping."""

    def __init__(self, grouping: Grouping, bands: Bands, counts: Array) -> None:
        """`counts` say how often each sample has been trained on."""
        self.names, self._grouping, self._bands = grouping.names, grouping, bands
        self.samples = np.zeros((len(self.names), len(bands.names)), np.int64)  # by group and band
        self.exposures, self.latest = np.zeros(len(self.names)), np.zeros(len(self.names))
        for start in range(0, len(counts), _CHUNK):
            times = counts[start : start + _CHUNK]
            groups = grouping.of(start + np.arange(len(times))).astype(np.int64)
            self.samples += self._by_band(groups, times)
            self.exposures += np.bincount(groups, times, len(self.names))
        self.sizes = self.samples.sum(1)

    def add(self, ids: Array, before: Array, now: Array) -> None:
        """How often each of these different samples had been trained on, and has been now."""
        groups = self._grouping.of(ids).astype(np.int64)
        self.samples += self._by_band(groups, now) - self._by_band(groups, before)
        self.latest[:] = np.bincount(groups, now - before, len(self.names))
        self.exposures += self.latest

    def _by_band(self, groups: Array, times: Array) -> Array:
        places = groups * self.samples.shape[1] + self._bands.of(times)
        return np.bincount(places, minlength=self.samples.size).reshape(self.samples.shape)

    def shares(self) -> dict[str, list[float]]:
        """Of each group that has samples, by band."""
        rows = zip(self.names, self.samples, strict=True)
        return {name: (by_band / by_band.sum()).tolist() for name, by_band in rows if by_band.any()}


class Coverage:
    def __init__(self, groupings: Mapping[str, Grouping], counts: Array, most_showings: int) -> None:
        self.bands = Bands(most_showings)
        self.whole = Tally(EVERYTHING, self.bands, counts)
        tallies = {name: Tally(grouping, self.bands, counts) for name, grouping in groupings.items()}
        self.by_grouping = {name: tally for name, tally in tallies.items() if np.count_nonzero(tally.sizes) > 1}

    def add(self, trained: Array, counts: Array) -> None:
        """`trained` are the ids of the latest steps, which the `counts` of all samples already include."""
        ids, times = np.unique(trained, return_counts=True)
        now = counts[ids].astype(np.int64)
        for tally in (self.whole, *self.by_grouping.values()):
            tally.add(ids, now - times, now)
