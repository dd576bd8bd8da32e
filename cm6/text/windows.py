"""A stream of tokens as states: each is a window, with the tokens one place later as its targets."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cm6.data.curriculum import Curriculum, OutOfRange, take
from cm6.data.manifest import Manifest
from cm6.data.schedule import ENTRY
from cm6.types import Array, Rows

LAYOUT = "tokens"
FILES = ("tokens", "val_tokens")
ORDERS = ("permuted", "sequential")
DEFAULT_SEED = 1337
SHARD_TOKENS = "shard_tokens"  # in the manifest's `preparation`: the length of each of several origin files

_GROUP_WINDOWS = 16
_CHUNK = 1 << 20
_UNLABELLED = dict.fromkeys(("fen", "source", "phase", "kind"))  # Programs that read a trace may look these up.


def token_type(vocabulary: int) -> str:
    return "<u2" if vocabulary <= 2**16 else "<u4"


def window_count(tokens: int, block_size: int, stride: int) -> int:
    return len(range(0, tokens - block_size, stride))


def window_order(count: int, order: str, seed: int) -> Array:
    ids = np.arange(count, dtype=np.uint32)
    if order == "permuted":
        np.random.RandomState(seed).shuffle(ids)
    return ids


def entries_for(ids: Array) -> Iterator[Array]:
    for part in np.split(ids, range(_CHUNK, len(ids), _CHUNK)):
        entries = np.zeros(len(part), ENTRY)
        entries["record"] = part
        yield entries


def window_entries(count: int, order: str, seed: int) -> Array:
    """The whole schedule in memory."""
    return np.concatenate(list(entries_for(window_order(count, order, seed))))


@dataclass(frozen=True)
class Windows(Curriculum):
    """Views of the two streams, which copy nothing. Validation's windows never overlap."""

    x: Array
    y: Array
    val_x: Array
    val_y: Array

    @staticmethod
    def stored(manifest: Manifest) -> tuple[str, ...]:
        return FILES

    @classmethod
    def of(cls, folder: Path, manifest: Manifest, schedule: Array, stored: Rows) -> Self:
        size, views = manifest.rows.inputs, []
        for name, stride in zip(FILES, (manifest.stride, size), strict=True):
            stream = stored[name]
            none = np.empty((0, size + 1), stream.dtype)
            windows = sliding_window_view(stream, size + 1)[::stride] if len(stream) > size else none
            views += [windows[:, :-1], windows[:, 1:]]
        return cls(folder, manifest, schedule, *views)

    def rows(self, ids: Array, ties: Array) -> Rows:
        OutOfRange.check("tie", ties > 0)
        x, y = take(self.x, ids), take(self.y, ids)
        OutOfRange.check("target", y >= self.manifest.rows.classes)
        return {"x": x, "y": y}

    def blank(self, state: int = 0) -> Rows:
        return dict.fromkeys("xy", np.zeros(self.x.shape[1], self.x.dtype))

    def validation(self) -> Rows:
        return {"x": self.val_x, "y": self.val_y}

    @property
    def split_by_user(self) -> bool:
        """Shards come with their own validation stream. Text is split by cm6."""
        return not (self.manifest.rows.alphabet or self.manifest.rows.tokenizer)

    @property
    def stride(self) -> int:
        return self.manifest.stride or 1

    @property
    def stretch(self) -> int:
        """So many tokens stand in for a document, where none is known."""
        return _GROUP_WINDOWS * self.manifest.rows.inputs

    def groups(self, ids: Array) -> Array:
        return ids * self.stride // self.stretch

    def describe(self, state: int, tie: int) -> dict[str, Any]:
        target = self.text_of(self.y[state].tolist())
        return _UNLABELLED | {"target": target, "ties": [target], "origin": self.place_of(state * self.stride)}

    def text_of(self, tokens: list[int]) -> str:
        return self.manifest.rows.text_of(tokens)

    def place_of(self, token: int, side: int = 0) -> dict[str, Any]:
        """Where a token of the training stream came from, or with `side` 1, one of validation's."""
        if side:
            return {"token": token}
        shard = 0
        for length in self.manifest.preparation.get(SHARD_TOKENS, ()):
            if token < length:
                break
            token, shard = token - length, shard + 1
        return {"file": self.manifest.origin_files[shard], "token": token}
