"""Finds the files of a corpus with their splits, and reads them as a stream: as text, or as records with fields."""

import csv
import itertools
import json
import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from cm6.errors import UserError
from cm6.reading import DECOMPRESSORS, Inputs, content_suffix, opened
from cm6.tables import printable
from cm6.text import arrow
from cm6.text.splits import Split, says_held_out, splits_of

MAX_LINE, MAX_JSON = 100_000_000, 1_000_000_000  # characters: of a line, and of a file that is one JSON value
MAX_COLUMNS = 16_384  # as a spreadsheet has
UNREAD = ...  # the value of a column that wasn't asked for, in a file that is stored by columns

_KINDS = dict.fromkeys((".jsonl", ".ndjson", ".json"), "json")
_KINDS |= dict.fromkeys((".parquet", ".arrow", ".feather"), "arrow")
_KINDS |= {".txt": "text", ".md": "text", ".csv": "table", ".tsv": "table"}
_ABOUT_THE_FOLDER = ("readme", "license", "licence", "dataset_info", "dataset_infos", "dataset_dict")
_BESIDE_ARROW = re.compile(r"state\.json|cache-\w+\.arrow")
_SEPARATOR_LINE = re.compile(r'"?sep=([^"\n])"?[,;\s]*', re.IGNORECASE)  # It tells Excel the separator.
_GAPS = ("NaN", "nan")  # A table has no types, so these cells are the number.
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
                f"{wrong[0]} is not a file that ends in {', '.join(_KINDS)}, with or without "
                f"{', '.join(DECOMPRESSORS)} "
                "after that. Rename or convert it."
            )
        in_folders = {one: [path for path in found if one in path.parents] for one in sources}
        aside = {path for files in in_folders.values() for path in _about_the_others(files)}
        split: dict[Path, Split] = {}
        for folder, files in in_folders.items() if splits else ():
            split |= splits_of(folder, [path for path in files if path not in aside])
        self.paths = [path for path in found if path not in aside and split.get(path) != Split.TESTING]
        self.has_splits = splits
        self.passed_over = inputs.passed_over + [found[path] for path in sorted(set(found) - set(self.paths))]
        self.held_out = {index for index, path in enumerate(self.paths) if split.get(path) == Split.VALIDATION}
        self.names = [found[path] for path in self.paths]
        if len(set(self.names)) < len(self.names):
            real = [path.resolve() for path in self.paths]
            top = os.path.commonpath(real)
            self.names = [printable(str(path.relative_to(top))) for path in real]
        # The indexes of files that are trained though a name says otherwise, as when the user has named them.
        given = {path: f"{folder.name}/" for folder, files in in_folders.items() if sources[1:] for path in files}
        names = {index: given.get(path, "") + found[path] for index, path in enumerate(self.paths) if path not in split}
        self.doubtful = {index for index, name in names.items() if says_held_out(name)}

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

    def records(self, index: int, wanted: frozenset[str], sensed: frozenset[str] = frozenset()) -> Iterator[Record]:
        """A field in `wanted` or `sensed` is found in any letter case, and NaN is None.

        Of a file that is stored by columns, only those `wanted` are read. One that is `sensed` is True or None.
        """
        path = self.paths[index]
        if kind_of(path) == "arrow":
            records = self._rows(path, wanted, sensed)
        else:
            records = (_table if kind_of(path) == "table" else _json)(path, self._lines(path))
        known = wanted | sensed
        for number, fields in records:
            names = _as_wanted(tuple(fields), known)
            if len(set(names)) < len(names):
                _require_distinct(self.where(index, number), names)
            yield number, {name: without_nan(value) for name, value in zip(names, fields.values(), strict=True)}

    def _lines(self, path: Path) -> Iterator[str]:
        with _opened(path) as (text, position):
            for number, line in enumerate(iter(partial(text.readline, MAX_JSON + 1), ""), 1):
                if len(line) > (most := MAX_JSON if number == 1 and line[0] == "[" else MAX_LINE):
                    raise UserError(f"{path}, line {number} has over {most:,} characters. Save it as a text file.")
                if number % _ROWS == 0:
                    self._reached(position())
                yield _checked(line, path, number).lstrip("\ufeff")  # Files that were joined have a mark each.

    def _rows(self, path: Path, wanted: frozenset[str], sensed: frozenset[str]) -> Iterator[Record]:
        try:
            with (table := arrow.Table(path)).file as file:
                names = dict(zip(table.names, _as_wanted(tuple(table.names), wanted | sensed), strict=True))
                _require_distinct(path, [name for name in table.names if names[name] in wanted | sensed])
                columns = ([name for name in names if names[name] in some] for some in (wanted, sensed - wanted))
                for number, row in enumerate(table.rows(*columns), 1):
                    if number % _ROWS == 0:
                        self._reached(file.tell())
                    yield number, dict.fromkeys(names, UNREAD) | row
        except arrow.DAMAGE as error:
            form = path.suffix[1:].capitalize()
            raise UserError(f"{path} can't be read as {form}: {printable(str(error)):.200} Fetch it again.") from error


def kind_of(path: Path) -> str | None:
    """Parquet and Arrow have a compression of their own."""
    kind = _KINDS.get(content_suffix(path))
    return _KINDS.get(path.suffix.lower()) if kind == "arrow" else kind


def _about_the_others(files: Sequence[Path]) -> list[Path]:
    """Of a folder's files: a table beside other kinds, and what the library `datasets` keeps beside its own."""
    has_others, has_arrow = (any(map(test, files)) for test in (_is_no_table, lambda path: path.suffix == ".arrow"))
    tables = [path for path in files if has_others and not _is_no_table(path)]
    return tables + [path for path in files if has_arrow and _BESIDE_ARROW.fullmatch(path.name)]


def _is_no_table(path: Path) -> bool:
    return kind_of(path) != "table"


def without_nan(value: Any) -> Any:
    """pandas writes a gap as NaN."""
    return None if isinstance(value, float) and math.isnan(value) else value


@lru_cache(64)
def _as_wanted(names: tuple[str, ...], wanted: frozenset[str]) -> list[str]:
    """
    >>> _as_wanted(("TEXT", "id", "ID", "Url"), frozenset({"text", "id"}))
    ['text', 'id', 'ID', 'Url']
    """
    missing = {name.casefold(): name for name in sorted(wanted.difference(names), reverse=True)}
    return [name if name in wanted else missing.get(name.strip().casefold(), name) for name in names]


def _require_distinct(where: Path | str, names: Sequence[str]) -> None:
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise UserError(f"{where} has two fields named {twice[0]!r:.60}. Rename one.")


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
                raise UserError(f'{path}, line {place} is not a JSON object. Give objects such as {{"text": "..."}}.')
            yield place, fields


def _joined(path: Path, first: str, others: Iterator[str]) -> str:
    lines, size = [first], len(first)
    for line in others:
        lines.append(line)
        if (size := size + len(line)) > MAX_JSON:
            raise UserError(
                f"{path} has over {MAX_JSON:,} characters in one value. Save it with one JSON object on each line."
            )
    return "".join(lines)


def mended(value: Any, source: str) -> Any:
    """Half of a surrogate pair, as a text that was cut short has, becomes U+FFFD. The value is parsed from `source`."""
    if not re.search(r"\\u[dD][89a-fA-F]", source):
        return value
    return json.loads(re.sub("[\ud800-\udfff]", "\ufffd", json.dumps(value, ensure_ascii=False)))


def _parsed(text: str, path: Path, number: int) -> Any:
    try:
        return mended(json.loads(text), text)
    except json.JSONDecodeError as error:
        where, cause = f"{path}, line {number + error.lineno - 1}", f"{error.msg}, column {error.colno}"
        raise UserError(f"{where} is not JSON ({cause}). Give one object on each line, or one array.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}, line {number} is not JSON: it is too large, or nested too deeply.") from error


def _table(path: Path, lines: Iterator[str]) -> Iterator[Record]:
    csv.field_size_limit(MAX_LINE)
    header, delimiter = _header(path, lines)
    is_spaced = 0 < header.count(delimiter) == header.count(f"{delimiter} ")  # as in `prompt, completion`
    table = csv.reader(itertools.chain([header], lines), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    rows, number = (row for row in table if "".join(row).strip()), 0
    try:
        names = [name.strip() for name in next(rows, ())]
        if len(names) > MAX_COLUMNS:
            raise UserError(
                f"{path} has {len(names):,} columns, and the most is {MAX_COLUMNS:,}. "
                f"Put each record in a row of its own."
            )
        _require_distinct(path, names)
        for number, row in enumerate(rows, 1):
            if len(row) < len(names) or any(row[len(names) :]):
                raise UserError(
                    f"{path}, row {number} has {len(row)} cells under {len(names)} names, {names!r:.200}. "
                    f"Put the column names in the first row, and put quotes around any text that has {delimiter!r}."
                )
            yield number, {name: None if cell in _GAPS else cell for name, cell in zip(names, row, strict=False)}
    except csv.Error as error:
        raise UserError(f"{path}, row {number + 1} has a quote out of place ({error}). Save it again.") from error


def _header(path: Path, lines: Iterator[str]) -> tuple[str, str]:
    """The line with the columns' names, and the separator."""
    filled = (line for line in lines if line.strip())
    header = next(filled, "")
    if stated := _SEPARATOR_LINE.fullmatch(header):
        return next(filled, ""), stated[1]
    signs = "\t" if content_suffix(path) == ".tsv" else ",;\t"  # A spreadsheet's language decides which it writes.
    return header, next((sign for sign in signs if sign in header), signs[0])
