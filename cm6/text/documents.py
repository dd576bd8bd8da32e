"""Reads documents from JSONL, Parquet and text files, and from folders of them, as a stream."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import xxhash
from tqdm import tqdm

from cm6.errors import UserError, needing_extra
from cm6.reading import DECOMPRESSORS, Inputs, content_suffix, opened
from cm6.tables import printable

with needing_extra("text"):
    import pyarrow
    import pyarrow.parquet

MAX_LINE = 100_000_000  # characters

_KINDS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".parquet": "parquet", ".txt": "text", ".md": "text"}
_ABOUT_THE_FOLDER = ("readme", "license", "licence", "dataset_info", "dataset_infos")
_PART = 1 << 20  # characters of a text file that are read at once
_PARQUET_ROWS = 64

# Bytes that aren't UTF-8 become lone surrogates, which are refused where their line is known.
_opened = partial(opened, encoding="utf-8-sig", errors="surrogateescape")

Record = tuple[int, dict[str, Any]]  # a line or a row: its number and its fields


@dataclass(frozen=True)
class Document:
    name: str  # its id
    file: int  # an index into its reader's `files`
    line: int
    hash: int  # of its text
    parts: Iterable[str]  # of its text. They can be gone through once


class Reader:
    def __init__(self, sources: Sequence[Path], field: str = "text", id_field: str | None = None) -> None:
        """Without an `id_field`, a document's id is its `id` if it has one, and else its place."""
        self._field, self._id_field, self._needed = field, id_field or "id", [field, *filter(None, [id_field])]
        self.empty = 0  # documents whose text is null or ""
        found = (inputs := Inputs()).find(sources, _KINDS, but=_ABOUT_THE_FOLDER)
        self._paths, self.files, self.passed_over = list(found), list(found.values()), inputs.passed_over
        if wrong := [path for path in found if not (_kind(path) and path.is_file())]:
            raise UserError(
                f"{wrong[0]} is no file that ends in {', '.join(_KINDS)}, with or without {', '.join(DECOMPRESSORS)} "
                "after that. Rename or convert it."
            )
        if len(set(self.files)) < len(self.files):
            real = [path.resolve() for path in found]
            self.files = [printable(str(path.relative_to(os.path.commonpath(real)))) for path in real]

    def __iter__(self) -> Iterator[Document]:
        sizes = [path.stat().st_size for path in self._paths]
        with tqdm(desc="text", total=sum(sizes), unit="B", unit_scale=True, disable=None, delay=2) as self._bar:
            self._done = 0
            for index, (path, size) in enumerate(zip(self._paths, sizes, strict=True)):
                if _kind(path) == "text":
                    yield from self._whole_file(index, path)
                else:
                    records = self._rows(path) if _kind(path) == "parquet" else self._lines(path)
                    yield from filter(None, (self._document(index, *record) for record in records))
                self._done += size

    def _reached(self, place: int) -> None:
        self._bar.update(self._done + place - self._bar.n)

    def _whole_file(self, index: int, path: Path) -> Iterator[Document]:
        """It is read twice, since its hash decides where its tokens go and it may be larger than memory."""
        digest, line, empty = xxhash.xxh3_64(), 1, True
        with _opened(path) as (text, _):
            for part in iter(partial(text.read, _PART), ""):
                if "\0" in part:
                    raise UserError(f"{path} is not UTF-8 text: it has a zero byte, as UTF-16 does. Save it as UTF-8.")
                try:
                    digest.update(part.encode())
                except UnicodeEncodeError as error:
                    raise _not_utf8(f"{path}, line {line + part.count(chr(10), 0, error.start)}") from error
                line, empty = line + part.count("\n"), False
        self.empty += empty
        if not empty:
            yield Document(self.files[index], index, 1, digest.intdigest(), self._parts(path))

    def _parts(self, path: Path) -> Iterator[str]:
        with _opened(path) as (text, position):
            for part in iter(partial(text.read, _PART), ""):
                self._reached(position())
                yield part

    def _lines(self, path: Path) -> Iterator[Record]:
        with _opened(path) as (text, position):
            for number, line in enumerate(iter(partial(text.readline, MAX_LINE + 1), ""), 1):
                if len(line) > MAX_LINE:
                    raise UserError(f"{path}, line {number} has over {MAX_LINE:,} characters. Save it as a text file.")
                if number % 64 == 0:
                    self._reached(position())
                if line := line.lstrip("\ufeff").strip():  # Files that were joined have a byte order mark each.
                    yield number, _parsed(line, path, number)

    def _rows(self, path: Path) -> Iterator[Record]:
        try:
            with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
                self._require_fields(str(path), names := file.schema_arrow.names)
                wanted, done = list({self._field, self._id_field}.intersection(names)), 0
                for batch in file.iter_batches(_PARQUET_ROWS, columns=wanted, use_threads=False):
                    yield from enumerate(batch.to_pylist(), done + 1)
                    done += len(batch)
                    self._reached(path.stat().st_size * done // file.metadata.num_rows)
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise UserError(f"{path} can't be read as Parquet: {printable(str(error)):.200} Fetch it again.") from error

    def _require_fields(self, where: str, fields: Iterable[str]) -> None:
        for name in self._needed:
            if name not in fields:
                listed = printable(", ".join(fields)) or "none"
                flag = "--field" if name == self._field else "--id-field"
                raise UserError(f"{where} has no field {name!r}. Its fields are: {listed:.500}. Choose with {flag}.")

    def _where(self, index: int, number: int) -> str:
        return f"{self._paths[index]}, {'row' if _kind(self._paths[index]) == 'parquet' else 'line'} {number}"

    def _document(self, index: int, number: int, fields: dict[str, Any]) -> Document | None:
        if not all(name in fields for name in self._needed):
            self._require_fields(self._where(index, number), fields)
        text, name = fields[self._field], fields.get(self._id_field)
        if text is None or text == "":
            self.empty += 1
            return None
        if not isinstance(text, str):
            kind = type(text).__name__
            raise UserError(f"{self._where(index, number)}: {self._field} is a {kind}, not text. Choose with --field.")
        if isinstance(name, float):  # pandas makes these of a column with gaps.
            name = int(name) if name.is_integer() else None if math.isnan(name) else name
        name = f"{self.files[index]}:{number}" if name is None or name == "" else str(name)
        try:
            name.encode()
            return Document(name, index, number, xxhash.xxh3_64_intdigest(text.encode()), [text])
        except UnicodeEncodeError as error:
            raise _not_utf8(self._where(index, number)) from error


def _kind(path: Path) -> str | None:
    """Parquet has a compression of its own."""
    return _KINDS.get(path.suffix.lower() if content_suffix(path) == ".parquet" else content_suffix(path))


def _parsed(line: str, path: Path, number: int) -> dict[str, Any]:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError) as error:
        if "\0" in line:
            raise _not_utf8(f"{path}, line {number}") from error
        cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else "it is too large"
        cause = "it opens an array" if line.startswith("[") else cause
        raise UserError(f"{path}, line {number} is not JSON ({cause}). Give one whole object on each line.") from error
    if not isinstance(fields, dict):
        raise UserError(f'{path}, line {number} is no JSON object. Give one on each line, such as {{"text": "..."}}.')
    return fields


def _not_utf8(where: str) -> UserError:
    return UserError(f"{where} is not UTF-8 text, or has half of a surrogate pair. Save it as UTF-8.")
