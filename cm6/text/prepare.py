"""`cm6 prepare tokens`: shards of tokens, or a text by characters, as a curriculum of windows."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cm6.audit.finishing import pass_audit
from cm6.data.manifest import RowFormat
from cm6.data.writer import seal, write_arrays
from cm6.errors import UserError
from cm6.files import atomic_folder
from cm6.text import limits, windows
from cm6.text.characters import MAX_TEXT_BYTES as MAX_TEXT_BYTES
from cm6.text.characters import read_characters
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
    block_size = limits.whole("--block-size", block_size, 1, limits.MAX_BLOCK_SIZE)
    stride = block_size if stride is None else limits.whole("--stride", stride, 1, limits.MAX_STRIDE)
    seed = limits.whole("--seed", seed, 0, 2**32 - 1)
    if vocabulary is not None:
        vocabulary = limits.whole("--vocabulary", vocabulary, 1, limits.MAX_VOCABULARY)
    if order not in windows.ORDERS:
        raise UserError(f"--order must be {' or '.join(windows.ORDERS)}.")
    if dtype not in (None, *DTYPES):
        raise UserError(f"--dtype must be one of {', '.join(DTYPES)}.")
    try:
        streams = _read(Path(source), dtype, vocabulary)
        counts = _write(streams, Path(out), block_size, stride, order, seed)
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


def _write(streams: Streams, out: Path, block_size: int, stride: int, order: str, seed: int) -> dict[str, Any]:
    training, validation = streams.training, streams.validation
    for stream in (training, validation):
        if len(stream) <= block_size:
            raise UserError(
                f"{stream.name} has {len(stream):,} tokens, and one window needs {block_size + 1:,}. "
                "Give more, or lower --block-size."
            )
    count = windows.window_count(len(training), block_size, stride)
    if count > limits.MAX_WINDOWS:
        raise UserError(f"That makes {count:,} windows, and the most is {limits.MAX_WINDOWS:,}. Raise --stride.")
    with atomic_folder(out) as folder:
        # What can be refused soonest comes first: a taken folder, the order's memory, and then a token.
        ids = windows.window_order(count, order, seed)
        vocabulary = streams.count_vocabulary()
        write_arrays(folder, _chunks(streams, "<u2" if vocabulary <= 2**16 else "<u4"))

        rows = RowFormat(layout=windows.LAYOUT, vocabulary=vocabulary, block_size=block_size, alphabet=streams.alphabet)
        held_out = windows.window_count(len(validation), block_size, block_size)
        report: dict[str, Any] = {"tokens": len(training), "validation_tokens": len(validation)}
        report |= {"vocabulary": vocabulary, "states": count, "validation_states": held_out, "schedule_entries": count}
        shards = {windows.SHARD_TOKENS: list(training.files.values())} if len(training.files) > 1 else {}
        summary = {"unique_states": count, "seed": seed, "shuffle": order, "stride": stride}
        # The format counts windows as ordinary states of one source.
        summary |= {"theory_layout": "none", "theory_states": 0, "ordinary_positions_per_source": count}
        seal(folder, rows, windows.entries_for(ids), list(training.files), report | shards, summary)
        pass_audit(folder)
    return report


def _chunks(streams: Streams, dtype: str) -> Iterator[dict[str, Array]]:
    for name, stream in zip(windows.FILES, (streams.training, streams.validation), strict=True):
        yield from ({name: chunk.astype(dtype, copy=False)} for chunk in stream.chunks())
