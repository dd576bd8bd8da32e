"""`cm6 prepare tokens`: shards of tokens, or a text by characters, as a curriculum of windows."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cm6.data.manifest import RowFormat
from cm6.data.writer import write_arrays
from cm6.errors import UserError
from cm6.files import atomic_folder
from cm6.text import limits, windows
from cm6.text.characters import MAX_TEXT_BYTES as MAX_TEXT_BYTES
from cm6.text.characters import read_characters
from cm6.text.cutting import Cutting
from cm6.text.folder import read_folder
from cm6.text.shards import DTYPES
from cm6.text.streams import Streams
from cm6.types import Array


def prepare_tokens(
    source: Path | str,
    out: Path | str,
    block_size: int,
    stride: int | None = None,
    order: str = "permuted",
    seed: int = windows.DEFAULT_SEED,
    dtype: str | None = None,
    vocabulary: int | None = None,
) -> dict[str, Any]:
    """`source` is a folder of shards, or a text file. `dtype` is that of shards with no header."""
    cutting = Cutting.checked(block_size, stride, order, seed)
    if vocabulary is not None:
        vocabulary = limits.whole("--vocabulary", vocabulary, 1, limits.MAX_VOCABULARY)
    if dtype not in (None, *DTYPES):
        raise UserError(f"--dtype must be one of {', '.join(DTYPES)}.")
    try:
        streams = _read(Path(source), dtype, vocabulary)
        counts = _write(streams, Path(out), cutting)
    except MemoryError as error:
        raise UserError("Memory ran out. Raise --stride, which makes fewer windows, or give less input.") from error
    files = list(streams.training.files | streams.validation.files)
    return counts | {"files": files, "passed_over": list(streams.passed_over)}


def _read(source: Path, dtype: str | None, vocabulary: int | None) -> Streams:
    if source.is_dir():
        return read_folder(source, dtype, vocabulary)
    if dtype and source.exists():
        raise UserError(f"{source} would be read as text, which has no --dtype. Give the folder that holds the shards.")
    return read_characters(source, vocabulary)


def _write(streams: Streams, out: Path, cutting: Cutting) -> dict[str, Any]:
    training, validation = streams.training, streams.validation
    for stream in (training, validation):
        cutting.require_a_window(stream.name, len(stream))
    with atomic_folder(out) as folder:
        # What can be refused soonest comes first: a taken folder, the order's memory, and then a token.
        ids = cutting.ordered(len(training))
        vocabulary, size = streams.count_vocabulary(), cutting.block_size
        write_arrays(folder, _chunks(streams, windows.token_type(vocabulary)))
        rows = RowFormat(layout=windows.LAYOUT, vocabulary=vocabulary, block_size=size, alphabet=streams.alphabet)
        shards = {windows.SHARD_TOKENS: list(training.files.values())} if len(training.files) > 1 else {}
        lengths = {"tokens": len(training), "validation_tokens": len(validation)}
        return cutting.finish(folder, rows, ids, list(training.files), lengths, shards)


def _chunks(streams: Streams, dtype: str) -> Iterator[dict[str, Array]]:
    for name, stream in zip(windows.FILES, (streams.training, streams.validation), strict=True):
        yield from ({name: chunk.astype(dtype, copy=False)} for chunk in stream.chunks())
