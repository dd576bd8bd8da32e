"""Finds the files of a corpus with their splits, and reads them as a stream: as text, or as records with fields."""

import csv
import itertools
import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from cm6.errors import UserError, needing_extra
from cm6.reading import DECOMPRESSORS, Inputs, content_suffix, opened
from cm6.tables import printable

with needing_extra("text"):
    import pyarrow
    import pyarrow.parquet

MAX_LINE, MAX_JSON = 100_000_000, 1_000_000_000  # characters: of a line, and of a file that is one JSON value

_KINDS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".parquet": "arrow", ".arrow": "arrow"}
_KINDS |= {".txt": "text", ".md": "text", ".csv": "table", ".tsv": "table"}
_ABOUT_THE_FOLDER = ("readme", "license", "licence", "dataset_info", "dataset_infos", "dataset_dict")
_BESIDE_ARROW = re.compile(r"state\.json|cache-\w+\.arrow")
_SPLIT = re.compile(r"(?<![a-z])(?:(train(?:ing)?)|(val(?:id(?:ation)?)?|dev)|(test|eval))(?![a-z])")
_TRAIN, _VALIDATION, _TEST = 1, 2, 3  # its groups
_PART = 1 << 20  # characters of a text file that are read at once
_ROWS = 64

# Bytes that aren't UTF-8 become lone surrogates, which are refused where their line is known.
_opened = partial(opened, encoding="utf-8-sig", errors="surrogateescape")

Record = tuple[int, dict[str, Any]]  # a line or a row: its number and its fields


class Files:
    def __init__(self, sources: Sequence[Path], splits: bool = False) -> None:
        """With `splits`, a folder whose files are named for them gives its validation set apart, and no test set."""
        found = (inputs := Inputs()).find(sources, _KINDS, but=_ABOUT_THE_FOLDER)
        if wrong := [path for path in found if not (kind_of(path) and path.is_file())]:
            raise UserError(
                f"{wrong[0]} is no file that ends in {', '.join(_KINDS)}, with or without {', '.join(DECOMPRESSORS)} "
                "after that. Rename or convert it."
            )
        in_folders = [{path: found[path] for path in found if one in path.parents} for one in sources]
        aside = {path for files in in_folders for path in _about_the_others(files)}
        split = {path: one for files in in_folders if splits for path, one in _splits(files, aside).items()}
        self.paths = [path for path in found if path not in aside and split.get(path) != _TEST]
        self.passed_over = inputs.passed_over + [found[path] for path in sorted(set(found) - set(self.paths))]
        self.held_out = {index for index, path in enumerate(self.paths) if split.get(path) == _VALIDATION}
        self.names = [found[path] for path in self.paths]
        if len(set(self.names)) < len(self.names):
            real = [path.resolve() for path in self.paths]
            top = os.path.commonpath(real)
            self.names = [printable(str(path.relative_to(top))) for path in real]

    def __iter__(self) -> Iterator[int]:
        """Their indexes, those of validation first."""
        sizes = [path.stat().st_size for path in self.paths]
        with tqdm(desc="text", total=sum(sizes), unit="B", unit_scale=True, disable=None, delay=2) as self._bar:
            self._done = 0
            for index in sorted(range(len(sizes)), key=lambda index: index not in self.held_out):
                yield index
                self._done += sizes[index]

    def _reached(self, place: int) -> None:
        self._bar.update(max(0, self._done + place - self._bar.n))

    def where(self, index: int, number: int) -> str:
        return f"{self.paths[index]}, {'line' if kind_of(self.paths[index]) == 'json' else 'row'} {number}"

    def parts(self, index: int) -> Iterator[str]:
        """Of a text file."""
        with _opened(path := self.paths[index]) as (text, position):
            line = 1
            for part in iter(partial(text.read, _PART), ""):
                self._reached(position())
                yield _checked(part, path, line)
                line += part.count("\n")

    def records(self, index: int, wanted: Collection[str]) -> Iterator[Record]:
        """Of Parquet, only the `wanted` columns are read. The others are None."""
        path = self.paths[index]
        if kind_of(path) == "arrow":
            return self._rows(path, wanted)
        return _table(path, self._lines(path)) if kind_of(path) == "table" else _json(path, self._lines(path))

    def _lines(self, path: Path) -> Iterator[str]:
        with _opened(path) as (text, position):
            for number, line in enumerate(iter(partial(text.readline, MAX_JSON + 1), ""), 1):
                if len(line) > (most := MAX_JSON if number == 1 and line[0] == "[" else MAX_LINE):
                    raise UserError(f"{path}, line {number} has over {most:,} characters. Save it as a text file.")
                if number % _ROWS == 0:
                    self._reached(position())
                yield _checked(line, path, number).lstrip("\ufeff")  # Files that were joined have a mark each.

    def _rows(self, path: Path, wanted: Collection[str]) -> Iterator[Record]:
        try:
            with pyarrow.OSFile(str(path)) as file:
                (names, batches), done = _batches(file, path, wanted), 0
                for batch in batches:
                    for start in range(0, len(batch), _ROWS):
                        rows = _in_python(batch.slice(start, _ROWS), wanted)
                        yield from enumerate((dict.fromkeys(names) | row for row in rows), done + start + 1)
                    done += len(batch)
                    self._reached(file.tell())
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            form = path.suffix[1:].capitalize()
            raise UserError(f"{path} can't be read as {form}: {printable(str(error)):.200} Fetch it again.") from error


def kind_of(path: Path) -> str | None:
    """Parquet and Arrow have a compression of their own."""
    kind = _KINDS.get(content_suffix(path))
    return _KINDS.get(path.suffix.lower()) if kind == "arrow" else kind


def _about_the_others(files: Collection[Path]) -> list[Path]:
    """Of a folder's files: a table beside other kinds, and what the library `datasets` keeps beside its own."""
    has_others, has_arrow = (any(map(test, files)) for test in (_is_no_table, lambda path: path.suffix == ".arrow"))
    tables = [path for path in files if has_others and not _is_no_table(path)]
    return tables + [path for path in files if has_arrow and _BESIDE_ARROW.fullmatch(path.name)]


def _is_no_table(path: Path) -> bool:
    return kind_of(path) != "table"


def _splits(files: dict[Path, str], aside: Collection[Path]) -> dict[Path, int | None]:
    """Only if most are named for one, since a story may well be called the-last-train.txt."""
    found = {path: _SPLIT.search(name.lower()) for path, name in files.items() if path not in aside}
    named = {path: match.lastindex for path, match in found.items() if match}
    return named if _TRAIN in named.values() and 2 * len(named) > len(found) else {}


def _checked(text: str, path: Path, line: int) -> str:
    if "\0" in text:
        raise UserError(f"{path}, line {line} is not UTF-8 text: it has a zero byte, as UTF-16 does. Save it as UTF-8.")
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        line += text.count("\n", 0, error.start)
        raise UserError(f"{path}, line {line} is not UTF-8 text. Save it as UTF-8.") from error
    return text


def _json(path: Path, lines: Iterator[str]) -> Iterator[Record]:
    """An object on each line, or else one array or object in all, whose items count as its lines."""
    first = True
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        if first and (line.lstrip()[0] == "[" or line.rstrip()[-1] in "{,"):
            whole = _parsed(_joined(path, line, lines), path, number)
            items = list(enumerate(whole if isinstance(whole, list) else [whole], 1))
        else:
            items, first = [(number, _parsed(line.rstrip(), path, number))], False
        for place, fields in items:
            if not isinstance(fields, dict):
                raise UserError(f'{path}, line {place} is no JSON object. Give such as {{"text": "..."}}.')
            yield place, fields


def _joined(path: Path, first: str, others: Iterator[str]) -> str:
    lines, size = [first], len(first)
    for line in others:
        lines.append(line)
        if (size := size + len(line)) > MAX_JSON:
            raise UserError(f"{path} has over {MAX_JSON:,} characters in one value. Save it with an object a line.")
    return "".join(lines)


def _parsed(text: str, path: Path, number: int) -> Any:
    """Half of a surrogate pair, as a text that was cut short has, becomes U+FFFD."""
    try:
        value = json.loads(text)
        if not re.search(r"\\u[dD][89a-fA-F]", text):
            return value
        return json.loads(re.sub("[\ud800-\udfff]", "\ufffd", json.dumps(value, ensure_ascii=False)))
    except json.JSONDecodeError as error:
        where, cause = f"{path}, line {number + error.lineno - 1}", f"{error.msg}, column {error.colno}"
        raise UserError(f"{where} is not JSON ({cause}). Give one object on each line, or one array.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}, line {number} is not JSON: it is too large, or nested too deeply.") from error


def _table(path: Path, lines: Iterator[str]) -> Iterator[Record]:
    csv.field_size_limit(MAX_LINE)
    header = next((line for line in lines if line.strip()), "")
    signs = "\t" if content_suffix(path) == ".tsv" else ",;\t"  # A spreadsheet's language decides which it writes.
    delimiter = next((sign for sign in signs if sign in header), signs[0])
    table = csv.reader(itertools.chain([header], lines), delimiter=delimiter, strict=True)
    rows, number = (row for row in table if "".join(row).strip()), 0
    try:
        names = [name.strip() for name in next(rows, ())]
        if twice := [name for name in names if name and names.count(name) > 1]:
            raise UserError(f"{path} has two columns named {twice[0]!r:.60}. Rename one.")
        for number, row in enumerate(rows, 1):
            if len(row) < len(names) or any(row[len(names) :]):
                raise UserError(
                    f"{path}, row {number} has {len(row)} cells under {len(names)} names, {names!r:.200}. "
                    f"Put the names first, and quotes round a text that has {delimiter!r}."
                )
            yield number, dict(zip(names, row, strict=False))
    except csv.Error as error:
        raise UserError(f"{path}, row {number + 1} has a quote out of place ({error}). Save it again.") from error


def _batches(file: Any, path: Path, wanted: Collection[str]) -> tuple[list[str], Iterator[Any]]:
    """With the names of all columns."""
    if path.suffix.lower() == ".parquet":
        table = pyarrow.parquet.ParquetFile(file, buffer_size=_PART, pre_buffer=False, page_checksum_verification=True)
        names = table.schema_arrow.names
        return names, table.iter_batches(_ROWS, columns=[one for one in names if one in wanted], use_threads=False)
    stream = pyarrow.ipc.open_stream(file)
    return stream.schema.names, stream


def _in_python(batch: Any, wanted: Collection[str]) -> list[dict[str, Any]]:
    columns = {name: batch[name] for name in batch.schema.names if name in wanted}
    times = {name: one.cast("string") for name, one in columns.items() if pyarrow.types.is_temporal(one.type)}
    values = {name: list(map(_plain, column.to_pylist())) for name, column in (columns | times).items()}
    return [{name: column[row] for name, column in values.items()} for row in range(len(batch))]


def _plain(value: Any) -> Any:
    """Some programs store text as bytes, and a struct has a null for each key that only other rows have."""
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_plain, value))
    return value.decode() if isinstance(value, bytes) else value
