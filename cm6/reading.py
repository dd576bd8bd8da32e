"""Finds the files that a user has named, and opens them as text, whether or not they are compressed."""

import bz2
import gzip
import io
import lzma
import os
import sys
import zipfile
import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePath
from typing import IO, Any

from backports import zstd

from cm6.errors import UserError
from cm6.tables import printable

STANDARD_INPUT = Path("-")

_NAMED_FILES = 5  # of each ending


class Inputs:
    """The files of one command. A folder stands for the suitable ones below it, in order of name."""

    def __init__(self) -> None:
        self._read: set[Path] = set()
        self._others: dict[Path, str] = {}

    def find(self, paths: Sequence[Path], suffixes: Collection[str], but: Collection[str] = ()) -> dict[Path, str]:
        """Each file once, in the order given, with its name below its folder. `but` are stems to pass over there."""
        files: dict[Path, tuple[Path, str]] = {}
        for path in paths:
            if not path.exists() and path != STANDARD_INPUT:
                raise UserError(f"{path} does not exist. Check the path.")
            for file in self._in_folder(path, suffixes, but) if path.is_dir() else [path]:
                files.setdefault(_real(file), (file, _name(file.relative_to(path if file != path else path.parent))))
        self._read.update(files)
        return dict(files.values())

    @property
    def passed_over(self) -> list[str]:
        """What else the folders hold, unless it is read in another way, as a book beside games is."""
        return [name for path, name in self._others.items() if path not in self._read]

    def _in_folder(self, folder: Path, suffixes: Collection[str], but: Collection[str]) -> list[Path]:
        found, rest = [], {}
        for path in sorted(_below(folder)):
            name, suits = path.relative_to(folder), content_suffix(path) in suffixes
            wanted = suits and not is_hidden(name) and path.name.lower().partition(".")[0] not in but
            if wanted and os.path.isfile(path):  # noqa: PTH113 (Path's raises without permission)
                found.append(path)
            elif not is_clutter(name, suits):
                rest[_real(path)] = _name(name)
        if not found:
            holds = f", only {name_files(list(rest.values()))}" if rest else ""
            wanted_kinds = " or ".join(suffixes)
            raise UserError(f"The folder {folder} has no {wanted_kinds} file{holds}. Unpack or name the files.")
        self._others |= rest
        return found


def _below(top: Path) -> Iterator[Path]:
    """All that is no folder, and the folders that are closed or cm6's. Links are followed, to each folder once.

    A link to a folder above `top` is not followed: it would bring in everything beside what the user has named.
    """
    folders, seen, above = deque([top]), set(), _real(top).parents
    while folders:
        folder = folders.popleft()
        if (real := _real(folder)) in seen:
            continue
        seen.add(real)
        if real in above or not os.access(folder, os.R_OK | os.X_OK) or (folder != top and _is_cm6s(folder)):
            yield folder
            continue
        for path in sorted(folder.iterdir()):
            if not os.path.isdir(path):  # noqa: PTH112
                yield path
            elif path.is_symlink():
                folders.append(path)  # last, so that a folder goes by its own name if it can
            else:
                folders.appendleft(path)


def _is_cm6s(folder: Path) -> bool:
    """A curriculum, a run or a model."""
    signs = ("manifest.json", "schedule.bin"), ("identity.json", "status.json"), ("config.json", "model.safetensors")
    return any(all((folder / name).exists() for name in names) for names in (*signs, ("cm6.json",)))


def _real(path: Path) -> Path:
    """`Path.resolve` raises on a link to itself."""
    return Path(os.path.realpath(path))


def _name(path: PurePath) -> str:
    return printable(os.fsencode(path).decode(errors="replace"))


def is_hidden(name: PurePath) -> bool:
    return any(part.startswith(".") for part in name.parts)


def is_clutter(name: PurePath, suits: bool) -> bool:
    """Whether a file is one that systems and tools hide in folders and archives, and so not worth a mention."""
    return name.name.startswith("._") or (is_hidden(name) and not suits)


def name_files(files: list[str]) -> str:
    """A few of each ending, so that a thousand pictures don't hide an archive."""
    by_ending: dict[str, list[str]] = {}
    for file in sorted(files):
        by_ending.setdefault(PurePath(file).suffix.lower(), []).append(file)
    named = [file for alike in by_ending.values() for file in alike[:_NAMED_FILES]]
    return ", ".join(named) + (f" and {len(files) - len(named):,} more" if len(files) > len(named) else "")


DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    **dict.fromkeys((".zst", ".zstd"), partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31})),
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


def content_suffix(path: Path) -> str:
    """What a file holds, by its name: `.txt` for both notes.TXT and notes.txt.zst."""
    return (path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path).suffix.lower()


def check_encoding(encoding: str) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except (LookupError, ValueError) as error:
        raise UserError(f"--encoding takes a name such as utf-8, cp1252 or utf-16, not {encoding!r}.") from error


@contextmanager
def opened(path: Path, encoding: str, errors: str) -> Iterator[tuple[io.TextIOWrapper, Callable[[], int]]]:
    """The text, and a function that says how many bytes of the file have been read. Nothing guesses the encoding."""
    piped, decompress = path == STANDARD_INPUT, DECOMPRESSORS.get(path.suffix.lower())
    with open(sys.stdin.fileno() if piped else path, "rb", closefd=not piped) as file, explaining_damage(path):
        text = io.TextIOWrapper(decompress(file) if decompress else file, encoding, errors)
        yield text, file.tell if file.seekable() else lambda: 0


@contextmanager
def explaining_damage(name: str | Path) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise UserError(f"{name} can't be decoded: {error}. Check --encoding.") from error
    except (EOFError, OSError, zlib.error, zstd.ZstdError, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise UserError(f"{name} is cut off or damaged: {error}. Download or compress it again.") from error
