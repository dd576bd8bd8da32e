"""Windows of tokens that know their tokenizer, and the document that each token is from."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash

from cm6.data.manifest import Manifest
from cm6.text.codec import Codec, codec_in
from cm6.text.windows import Windows
from cm6.types import Array, Rows

LAYOUT = "text"
SIDES = "", "val_"  # what the files of training and of validation start with
DEFAULT_VALIDATION_SHARE = 0.01

# A document's tokens and its name each start where those of the one before it end. Its last token is the end token.
DOCUMENT = np.dtype(
    [("end", "<u8"), ("name_end", "<u8"), ("name_hash", "<u8"), ("text_hash", "<u8"), ("file", "<u4"), ("line", "<u8")]
)


def name_hash(name: bytes) -> int:
    return xxhash.xxh3_64_intdigest(name)


@dataclass(frozen=True)
class Documents:
    """Of one side."""

    table: Array
    names: Array
    files: list[str]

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

    def place_of(self, token: int) -> dict[str, Any]:
        index = bisect_right(self.table["end"], token)  # searchsorted would first copy the column.
        row, start = self.table[index], self._span(index, "end")[0]
        name = self._name(index).decode()
        return {"file": self.files[row["file"]], "line": int(row["line"]), "document": name, "token": token - start}


@dataclass(frozen=True)
class Corpus(Windows):
    sides: tuple[Documents, ...] = ()

    @staticmethod
    def stored(manifest: Manifest) -> tuple[str, ...]:
        return tuple(side + name for side in SIDES for name in ("tokens", "documents", "names"))

    @classmethod
    def of(cls, folder: Path, manifest: Manifest, schedule: Array, stored: Rows) -> Self:
        sides = (Documents(stored[f"{side}documents"], stored[f"{side}names"], manifest.origin_files) for side in SIDES)
        return replace(super().of(folder, manifest, schedule, stored), sides=tuple(sides))

    @cached_property
    def _codec(self) -> Codec:
        return codec_in(self.folder, self.manifest.rows)

    def groups(self, ids: Array) -> Array:
        """The document in which a window starts. A long one is several, as a stream with no documents is."""
        ends, starts = self.sides[0].table["end"].astype(np.int64), ids * self.stride
        return starts - (starts - np.append(0, ends)[ends.searchsorted(starts, "right")]) % self.stretch

    def text_of(self, tokens: list[int]) -> str:
        return self._codec.decode(tokens)

    def place_of(self, token: int, side: int = 0) -> dict[str, Any]:
        return self.sides[side].place_of(token)
