"""A stream of tokens as states, each a window with the tokens one place later as its targets, and its documents."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash
from numpy.lib.stride_tricks import sliding_window_view

from cm6.data.curriculum import MOST_GROUPS, Curriculum, Grouping, OutOfRange, take
from cm6.data.manifest import Manifest, RowFormat
from cm6.data.opening import sound_tokenizer
from cm6.errors import UserError
from cm6.text.codec import Characters, Codec, Numbers
from cm6.types import Array, Rows

LAYOUT = "tokens"
FILES = ("tokens", "val_tokens")
ORDERS = ("permuted", "sequential")
DEFAULT_SEED = 1337
MAX_VOCABULARY = 2**21  # twice that of the largest published tokenizers
SHARD_TOKENS = "shard_tokens"  # in the manifest's `preparation`: the length of each of several origin files

_GROUP_WINDOWS = 16

TEXT_LAYOUT = "text"
SIDES = "", "val_"  # what the files of training and of validation start with
DEFAULT_VALIDATION_SHARE = 0.01

# A document's tokens and its name each start where those of the one before it end.
DOCUMENT = np.dtype(
    [("end", "<u8"), ("name_end", "<u8"), ("name_hash", "<u8"), ("text_hash", "<u8"), ("file", "<u4"), ("line", "<u8")]
)


def token_type(vocabulary: int) -> str:
    return "<u2" if vocabulary <= 2**16 else "<u4"


def window_count(tokens: int, block_size: int, stride: int) -> int:
    return len(range(0, tokens - block_size, stride))


def window_order(count: int, order: str, seed: int) -> Array:
    ids = np.arange(count, dtype=np.uint32)
    if order == "permuted":
        np.random.RandomState(seed).shuffle(ids)
    return ids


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

    def states_with(self, starts: Array, stops: Array) -> tuple[Array, Array]:
        """For stretches of the stream, the ids from and before which a state has some, as an input or a target."""
        stop = np.minimum((stops - 1) // self.stride + 1, self.states)
        return np.clip(-((self.manifest.rows.inputs - starts) // self.stride), 0, None).clip(None, stop), stop

    def groups(self, ids: Array) -> Array:
        return ids * self.stride // self.stretch

    def describe(self, state: int, tie: int) -> dict[str, Any]:
        return {"target": self._codec.decode(self.y[state].tolist()), "origin": self.place_of(state * self.stride)}

    @staticmethod
    def columns(showing: dict[str, Any]) -> dict[str, str]:
        return {"target": showing["target"][:40].replace("\n", "\\n")}

    @cached_property
    def _codec(self) -> Codec:
        return codec_in(self.folder, self.manifest.rows)

    def sketch(self, state: int, tie: int) -> str:
        return self.describe(state, tie)["target"]

    def token_texts(self, tokens: list[int]) -> list[str]:
        return self._codec.pieces(tokens)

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


def require_text(rows: RowFormat, flag: str) -> None:
    if not (rows.tokenizer or rows.alphabet):
        raise UserError(
            f"{flag} needs a curriculum that can turn its tokens into text: "
            f"one from `cm6 prepare text`, or from `cm6 prepare tokens` on a text file."
        )


def codec_in(folder: Path, rows: RowFormat) -> Codec:
    if rows.tokenizer is None:
        return Characters(rows.alphabet) if rows.alphabet else Numbers(rows.classes)
    from cm6.text.subwords import Subwords, read_tokenizer  # Only this needs the extra.

    form = rows.tokenizer
    return Subwords(read_tokenizer(sound_tokenizer(folder, form)[0]), form.end_token, form.start_token)


def curriculums_codec(curriculum: Curriculum) -> Codec:
    return codec_in(curriculum.leaves()[0][1].folder, curriculum.manifest.rows)


def name_hash(name: bytes) -> int:
    return xxhash.xxh3_64_intdigest(name)


@dataclass(frozen=True)
class Documents:
    """Of one side."""

    table: Array
    names: Array
    files: list[str]

    @classmethod
    def of(cls, stored: Rows, manifest: Manifest) -> tuple[Self, ...]:
        return tuple(cls(stored[f"{side}documents"], stored[f"{side}names"], manifest.origin_files) for side in SIDES)

    def _span(self, index: int, column: str) -> tuple[int, int]:
        return int(self.table[column][index - 1]) if index else 0, int(self.table[column][index])

    def _name(self, index: int) -> bytes:
        return self.names[slice(*self._span(index, "name_end"))].tobytes()

    def named(self, name: str) -> Array:
        """Of each, where its text starts and stops in the stream."""
        wanted = name.encode(errors="surrogatepass")
        found = np.flatnonzero(self.table["name_hash"] == name_hash(wanted)).tolist()
        spans = [self._span(index, "end") for index in found if self._name(index) == wanted]
        return np.array(spans, np.int64).reshape(-1, 2) - [0, 1]

    def indexes_of(self, tokens: Array) -> Array:
        return self.table["end"].astype(np.int64).searchsorted(tokens, "right")

    def by_file(self, token_of: Callable[[Array], Array]) -> dict[str, Grouping]:
        """If there are a few files. `token_of` gives the place of one token of each state."""
        if not 1 < len(set(self.files)) == len(self.files) <= MOST_GROUPS:
            return {}
        ends, files = self.table["end"].astype(np.int64), self.table["file"].astype(np.uint8)
        return {"file": Grouping(tuple(self.files), lambda ids: files[ends.searchsorted(token_of(ids), "right")])}

    def place_of(self, token: int) -> dict[str, Any]:
        index = bisect_right(self.table["end"], token)  # searchsorted would first copy the column.
        row, start = self.table[index], self._span(index, "end")[0]
        name = self._name(index).decode()
        return {"file": self.files[row["file"]], "line": int(row["line"]), "document": name, "token": token - start}


@dataclass(frozen=True)
class Corpus(Windows):
    """Windows that know their tokenizer, and the document that each token is from."""

    sides: tuple[Documents, ...] = ()

    @staticmethod
    def stored(manifest: Manifest) -> tuple[str, ...]:
        return tuple(side + name for side in SIDES for name in ("tokens", "documents", "names"))

    @classmethod
    def of(cls, folder: Path, manifest: Manifest, schedule: Array, stored: Rows) -> Self:
        return replace(super().of(folder, manifest, schedule, stored), sides=Documents.of(stored, manifest))

    @cached_property
    def groupings(self) -> dict[str, Grouping]:
        return self.sides[0].by_file(lambda ids: ids * self.stride)

    def groups(self, ids: Array) -> Array:
        """The document in which a window starts. A long one is several, as a stream with no documents is."""
        ends, starts = self.sides[0].table["end"].astype(np.int64), ids * self.stride
        return starts - (starts - np.append(0, ends)[ends.searchsorted(starts, "right")]) % self.stretch

    def sums_by_source(self, values: Array) -> tuple[Array, Callable[[int], dict[str, Any]]]:
        """A window's value is shared among its targets."""
        edges, block = np.append(0, self.sides[0].table["end"].astype(np.int64)), self.manifest.rows.inputs
        starts = 1 + np.arange(self.states) * self.stride
        places, which = np.unique([starts, starts + block], return_inverse=True)
        slopes = np.bincount(which.ravel(), np.append(values, -values) / block).cumsum()
        totals = np.interp(edges, places, np.append(0, (slopes[:-1] * np.diff(places)).cumsum()))
        return np.diff(totals), lambda index: self.place_of(int(edges[index]))

    def place_of(self, token: int, side: int = 0) -> dict[str, Any]:
        return self.sides[side].place_of(token)
