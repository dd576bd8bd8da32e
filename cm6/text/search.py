"""Finds strings in a curriculum's tokens. It looks at their bytes, so it can't matter how a string was tokenized."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from cm6.data.curriculum import Curriculum
from cm6.errors import needing_extra
from cm6.parallel import Workers, core_count
from cm6.text.codec import Codec
from cm6.text.shards import Shard, open_shard
from cm6.text.windows import FILES, Windows
from cm6.types import Array

with needing_extra("text"):
    import pyarrow
    from ahocorasick_rs import BytesAhoCorasick

_CHUNK = 1 << 19
_PROBE = 64  # bytes from the middle of a string that are looked for. Its start and end are more often boilerplate.
_MOST_THREADS = 8


@dataclass(frozen=True)
class Matches:
    """Some stretches of one stream, in order of their starts."""

    leaf: Windows
    first_state: int  # the id of the leaf's first window in the whole curriculum
    side: int  # 0 for training, 1 for validation
    spans: Array  # of each, its first token and the one past its last
    strings: Array  # of each, which string it is

    def windows(self) -> tuple[Array, Array]:
        """Of each, the ids from and before which a window has some of it, as an input or as a target."""
        leaf, (starts, stops) = self.leaf, self.spans.T
        stop = np.minimum((stops - 1) // leaf.stride + 1, leaf.states)
        first = np.clip(-((leaf.manifest.rows.inputs - starts) // leaf.stride), 0, None).clip(None, stop)
        return self.first_state + first, self.first_state + stop


def windows_leaves(curriculum: Curriculum) -> list[tuple[int, Windows]]:
    return [(first, leaf) for first, leaf in curriculum.leaves() if isinstance(leaf, Windows)]


def search(curriculum: Curriculum, codec: Codec, strings: Sequence[bytes]) -> Iterator[Matches]:
    """The strings are from `codec.spelled`, and none is empty."""
    finder, threads = _Finder(codec, strings), min(core_count(), _MOST_THREADS)
    streams = [
        (leaf, first, side, open_shard(Path(leaf.folder, f"{name}.npy"), None))
        for first, leaf in windows_leaves(curriculum)
        for side, name in enumerate(FILES)
    ]
    total = sum(shard.length for *_, shard in streams)
    with (
        ThreadPoolExecutor(threads) as pool,
        tqdm(desc="search", total=total, unit=" tokens", unit_scale=True, disable=None, delay=2, leave=False) as bar,
    ):
        for leaf, first, side, shard in streams:
            starts = range(0, shard.length, finder.size)
            answers = Workers(pool, threads).run(partial(finder.find, shard, start) for start in starts)
            for start, (spans, which) in zip(starts, answers, strict=True):
                bar.update(min(finder.size, shard.length - start))
                if len(spans):
                    yield Matches(leaf, first, side, spans, which)


class _Finder:
    def __init__(self, codec: Codec, strings: Sequence[bytes]) -> None:
        self._strings, self._spellings = strings, pyarrow.array(codec.spellings(), pyarrow.large_binary())
        self._offsets = [max(0, len(string) - _PROBE) // 2 for string in strings]
        self._probes = BytesAhoCorasick(
            [string[at : at + _PROBE] for string, at in zip(strings, self._offsets, strict=True)]
        )
        self._overlap = max(map(len, strings), default=0)  # No token is shorter than a byte.
        self.size = max(_CHUNK, self._overlap)

    def find(self, shard: Shard, start: int) -> tuple[Array, Array]:
        """The matches that start in one chunk. Plain reads, so that the pages of a map don't count as memory."""
        count, offset = (
            min(self.size + self._overlap, shard.length - start),
            shard.offset + start * shard.dtype.itemsize,
        )
        _, edges, spelled = self._spellings.take(np.fromfile(shard.path, shard.dtype, count, offset=offset)).buffers()
        text, found = spelled.to_pybytes(), []
        for which, place, _ in self._probes.find_matches_as_indexes(text, overlapping=True):
            first, string = place - self._offsets[which], self._strings[which]
            if first >= 0 and text.startswith(string, first):
                found.append((first, first + len(string) - 1, which))
        table = np.array(sorted(found), np.int64).reshape(-1, 3)
        spans = np.frombuffer(edges, np.int64, count + 1).searchsorted(table[:, :2], "right") - [1, 0]
        own = spans[:, 0] < self.size
        return start + spans[own], table[own, 2]
