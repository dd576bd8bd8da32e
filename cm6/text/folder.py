"""A folder of shards as streams of tokens: which files they are, in what order, and whether their tokens can be."""

import re
import sys
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path

from cm6.errors import UserError
from cm6.tables import printable
from cm6.text.limits import MAX_VOCABULARY
from cm6.text.meta import META, Meta, read_meta
from cm6.text.shards import DTYPES, Shard, has_header, open_shard
from cm6.text.streams import Stream, Streams

_PARTS = {"train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val"}
_SUFFIX = re.compile(r"\.(bin|npy)$", re.IGNORECASE)
_NUMBER = re.compile(r"[0-9]+")
_NAME_THE_TYPE = f"Give its type with --dtype {'|'.join(DTYPES)}."


def read_folder(folder: Path, dtype: str | None, vocabulary: int | None) -> Streams:
    paths = sorted(folder.iterdir())
    training, validation = ([open_shard(path, dtype) for path in _series(folder, paths, p)] for p in ("train", "val"))
    shards, meta = [*training, *validation], read_meta(folder / META)
    for shard in shards:
        _check_width(shard)
    if vocabulary and meta.alphabet and vocabulary < len(meta.alphabet):
        raise UserError(f"{folder / META} has {len(meta.alphabet):,} characters. Raise --vocabulary, or leave it out.")
    read = {folder / META, *(shard.path for shard in shards)}
    passed_over = tuple(path.name + "/" * path.is_dir() for path in paths if path not in read)
    count = partial(_count_vocabulary, shards, meta, vocabulary)
    return Streams(_stream(training), _stream(validation), count, meta.alphabet, passed_over)


def _part_of(path: Path) -> str | None:
    parts = {_PARTS[word] for word in re.findall("[a-z]+", path.name.lower()) if word in _PARTS}
    if len(parts) != 1 or path.name.startswith(".") or path.is_dir():  # macOS leaves a hidden twin beside each file.
        return None
    return parts.pop() if _SUFFIX.search(path.name) or (path.is_file() and has_header(path)) else None


def _series(folder: Path, paths: Sequence[Path], part: str) -> list[Path]:
    """The shards of one part. Their names may differ only in numbers, or a file of masks would pass for tokens."""
    if (alone := folder / f"{part}.bin").is_file():
        return [alone]
    found = sorted((path for path in paths if _part_of(path) == part), key=_numbers)
    if not found:
        raise UserError(
            f"{folder} has no {part}.bin, and no shard with a name like data_{part}_000001.bin or .npy. "
            "Give a folder with files for both train and val, or a text file."
        )
    for first, second in pairwise(found):
        if _pattern(first) != _pattern(second) or _numbers(first) == _numbers(second):
            raise UserError(
                f"{folder} has both {first.name} and {second.name}, and the names of a stream's shards must differ in "
                "their numbers alone. Give a folder with one stream's shards, or with links to them."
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


def _count_vocabulary(shards: Sequence[Shard], meta: Meta, given: int | None) -> int:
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
            raise UserError(f"{found}, and {whose} is {bound:,}. {remedy or 'Check that they belong together.'}")
        start += len(chunk)
    return largest
