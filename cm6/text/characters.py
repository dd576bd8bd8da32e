"""A text as streams of tokens, with one for each character."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from cm6.errors import UserError
from cm6.text.shards import has_header
from cm6.text.streams import Stream, Streams
from cm6.types import Array

MAX_TEXT_BYTES = 500_000_000

_CHUNK = 1 << 22


def read_characters(path: Path, vocabulary: int | None) -> Streams:
    """The last tenth is for validation."""
    text = _read_text(path)
    alphabet = "".join(sorted(set(text)))
    if vocabulary and vocabulary < len(alphabet):
        raise UserError(f"{path} has {len(alphabet):,} different characters. Raise --vocabulary, or leave it out.")
    token_of = np.zeros(0x110000, np.uint32)
    token_of[list(map(ord, alphabet))] = range(len(alphabet))

    def chunks(start: int, stop: int) -> Iterator[Array]:
        for first in range(start, stop, _CHUNK):
            piece = text[first : min(first + _CHUNK, stop)]
            yield token_of[np.frombuffer(piece.encode("utf-32-le"), "<u4")]

    cut = len(text) * 9 // 10
    training = Stream(f"The first nine tenths of {path}", {path.name: cut}, partial(chunks, 0, cut))
    validation = Stream(f"The last tenth of {path}", {path.name: len(text) - cut}, partial(chunks, cut, len(text)))
    return Streams(training, validation, lambda: vocabulary or len(alphabet), alphabet)


def _read_text(path: Path) -> str:
    if path.suffix in (".bin", ".npy") or (path.is_file() and has_header(path)):
        raise UserError(f"{path} would be read as text. Give the folder that holds train.bin and val.bin, or shards.")
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise UserError(f"{path} is over {MAX_TEXT_BYTES:,} bytes. Turn it into train.bin and val.bin first.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text: see byte {error.start:,}. Save it as UTF-8.") from error
    if "\0" in text:
        raise UserError(f"{path} is not UTF-8 text: it has a zero byte, as UTF-16 does. Save it as UTF-8.")
    return text
