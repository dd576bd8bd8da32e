"""`cm6 prepare tokens`: a folder of shards, or a text by characters, as two streams and then as windows."""

import operator
import pickle
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from cm6.data.manifest import RowFormat
from cm6.data.writer import write_arrays
from cm6.errors import UserError, whole
from cm6.files import atomic_folder
from cm6.tables import printable
from cm6.text import windows
from cm6.text.cutting import Cutting
from cm6.text.splits import Split, named_splits
from cm6.text.token_files import DTYPES, Shard, has_header, open_shard
from cm6.text.windows import MAX_VOCABULARY
from cm6.types import Array

MAX_TEXT_BYTES = 500_000_000

_CHUNK = 1 << 22

_PARTS = {"train": Split.TRAINING, "val": Split.VALIDATION}
_SUFFIX = re.compile(r"\.(bin|npy)$", re.IGNORECASE)
_NUMBER = re.compile(r"[0-9]+")
_NAME_THE_TYPE = f"Give its type with --dtype {'|'.join(DTYPES)}."

META = "meta.pkl"


@dataclass(frozen=True)
class Stream:
    name: str  # what a message calls it
    files: dict[str, int]  # in order, each with its number of tokens
    chunks: Callable[[], Iterator[Array]]  # of any integer type

    def __len__(self) -> int:
        return sum(self.files.values())


@dataclass(frozen=True)
class Streams:
    training: Stream
    validation: Stream
    count_vocabulary: Callable[[], int]  # It may have to read every token, and to refuse one.
    alphabet: str | None = None
    passed_over: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Meta:
    """nanoGPT's meta.pkl."""

    vocabulary: int | None = None
    alphabet: str | None = None  # Without it, `cm6 sample` can only print numbers.


class _PlainValues(pickle.Unpickler):
    """Loads dicts, numbers and strings. A pickle that names any class or function could run code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")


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


def read_folder(folder: Path, dtype: str | None, vocabulary: int | None) -> Streams:
    paths = sorted(folder.iterdir())
    training, validation = ([open_shard(path, dtype) for path in _series(folder, paths, p)] for p in _PARTS)
    shards, meta = [*training, *validation], _read_meta(folder / META)
    for shard in shards:
        _check_width(shard)
    if vocabulary and meta.alphabet and vocabulary < len(meta.alphabet):
        raise UserError(f"{folder / META} has {len(meta.alphabet):,} characters. Raise --vocabulary, or leave it out.")
    read = {folder / META, *(shard.path for shard in shards)}
    passed_over = tuple(path.name + "/" * path.is_dir() for path in paths if path not in read)
    count = partial(_count_vocabulary, shards, meta, vocabulary)
    return Streams(_stream(training), _stream(validation), count, meta.alphabet, passed_over)


def _is_shard(path: Path) -> bool:
    if path.name.startswith(".") or path.is_dir():  # macOS leaves a hidden twin beside each file.
        return False
    return bool(_SUFFIX.search(path.name)) or (path.is_file() and has_header(path))


def _series(folder: Path, paths: Sequence[Path], part: str) -> list[Path]:
    """The shards of one part. Their names may differ only in numbers, or a file of masks would pass for tokens."""
    if (alone := folder / f"{part}.bin").is_file():
        return [alone]
    candidates = named_splits([path.name for path in paths])
    splits = named_splits([name for name in candidates if _is_shard(folder / name)])
    found = sorted((path for path in paths if splits.get(path.name) == {_PARTS[part]}), key=_numbers)
    if not found:
        raise UserError(
            f"{folder} has no {part}.bin, and no shard with a name like data_{part}_000001.bin or .npy. "
            "Give a folder with files for both train and val, or a text file."
        )
    for first, second in pairwise(found):
        if _pattern(first) != _pattern(second) or _numbers(first) == _numbers(second):
            raise UserError(
                f"{folder} has both {first.name} and {second.name}, but the names of one split's shards must differ in "
                "their numbers alone. Give a folder with one dataset's shards, or with links to them."
            )
    return found


def _numbers(path: Path) -> list[int]:
    return list(map(int, _NUMBER.findall(path.name)))


def _pattern(path: Path) -> list[str]:
    return _NUMBER.split(_SUFFIX.sub("", path.name))


def _stream(shards: Sequence[Shard]) -> Stream:
    name = str(shards[0].path) + (f" with the {len(shards) - 1:,} shard(s) after it" if shards[1:] else "")
    files = {shard.path.name: shard.length for shard in shards}
    return Stream(name, files, lambda: (chunk for shard in shards for chunk in shard.chunks()))


def _check_width(shard: Shard) -> None:
    """A header is believed. So is --dtype, since a real stream can have any pattern."""
    if shard.offset == 0 and (doubt := shard.doubt()):
        finding = f"{shard.path} doesn't look like {shard.dtype.name}: {doubt}."
        if shard.assumed:
            raise UserError(f"{finding} {_NAME_THE_TYPE}")
        print(f"cm6: WARNING: {printable(finding)} Check --dtype.", file=sys.stderr)


def _count_vocabulary(shards: Sequence[Shard], meta: _Meta, given: int | None) -> int:
    """As given, or else the number of characters, or else one past the largest token."""
    if given and not meta.alphabet:
        bound, whose = given, "--vocabulary"
    elif meta.vocabulary and meta.vocabulary <= MAX_VOCABULARY:
        bound, whose = meta.vocabulary, f"the vocabulary in {META}"
    else:
        bound, whose = MAX_VOCABULARY, "the largest vocabulary that cm6 takes"
    largest = max(_largest_token(shard, bound, whose) for shard in shards)
    return given or len(meta.alphabet or "") or largest + 1


def _largest_token(shard: Shard, bound: int, whose: str) -> int:
    largest = start = 0
    for chunk in shard.chunks():
        largest = max(largest, int(chunk.max()))
        if chunk.min() < 0 or largest >= bound:
            place = int(((chunk < 0) | (chunk >= bound)).argmax())
            found = f"Read as {shard.dtype.name}, {shard.path} has the token {chunk[place]} at {start + place:,}"
            remedy = _NAME_THE_TYPE if shard.assumed else "" if shard.offset else "Check --dtype."
            if chunk[place] < 0:
                raise UserError(f"{found}. Tokens start at 0, so leave out padding and masks. {remedy}".strip())
            raise UserError(
                f"{found}, and {whose} is {bound:,}. "
                f"{remedy or 'Check that the tokens and the vocabulary belong together.'}"
            )
        start += len(chunk)
    return largest


def _read_meta(path: Path) -> _Meta:
    if not path.exists():
        return _Meta()
    try:
        with path.open("rb") as file:
            fields = _PlainValues(file).load()
        table = fields.get("itos", {})
        pieces = [table[token] for token in range(len(table))]
        if pieces and all(len(piece) == 1 for piece in pieces):
            return _Meta(len(pieces), "".join(pieces))
        return _Meta(operator.index(fields.get("vocab_size") or len(pieces)) or None)
    except Exception as error:  # A damaged pickle can surface as nearly any type.
        raise UserError(
            f"{path} is not a plain table of characters: {error}. "
            "Write it again as a dict of plain values, with vocab_size, itos or both."
        ) from error


def prepare_tokens(
    source: Path | str,
    out: Path | str,
    block_size: int,
    stride: int | None = None,
    order: str = "permuted",
    seed: int = windows.DEFAULT_SEED,
    dtype: str | None = None,
    vocabulary: int | None = None,
    passes: float = 1,
) -> dict[str, Any]:
    """`source` is a folder of shards, or a text file. `dtype` is that of shards with no header."""
    cutting = Cutting.checked(block_size, stride, order, seed, passes)
    if vocabulary is not None:
        vocabulary = whole("--vocabulary", vocabulary, MAX_VOCABULARY, least=1)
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
