"""Finds input files, and names what else their folders hold."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from cm6.chess.readers.streams import STANDARD_INPUT, content_suffix, is_clutter
from cm6.chess.readers.tally import name_files
from cm6.errors import UserError
from cm6.tables import printable


def find_files(paths: Sequence[Path], suffixes: Sequence[str], others: dict[Path, str] | None = None) -> list[Path]:
    """Each file once, in the order given. A folder stands for the files below it that have one of the suffixes.

    `others` gets the rest of what is below the folders, each with its name for a report.
    """
    files: dict[Path, Path] = {}
    for path in paths:
        if not path.exists() and path != STANDARD_INPUT:
            raise UserError(f"{path} does not exist. Check the path.")
        found, rest = _sort_out(path, suffixes) if path.is_dir() else ([path], {})
        if not found:
            holds = printable(f", only {name_files(list(rest.values()))}") if rest else ""
            raise UserError(
                f"The folder {path} has no {' or '.join(suffixes)} file{holds}. Unpack or name the files themselves."
            )
        for file in found:
            files.setdefault(file.resolve(), file)
        if others is not None:
            others |= rest
    return list(files.values())


def passed_over(others: dict[Path, str], read: Sequence[Path]) -> list[str]:
    """The names of those that were not read in another way, such as a book beside the games."""
    real = set(map(_real, read))
    return [name for path, name in others.items() if path not in real]


def _sort_out(folder: Path, suffixes: Sequence[str]) -> tuple[list[Path], dict[Path, str]]:
    found, rest = [], {}
    for path in sorted(_below(folder)):
        name, suits = path.relative_to(folder), content_suffix(path) in suffixes
        if suits and os.path.isfile(path) and path.name[0] != ".":  # noqa: PTH113 (Path's raises without permission)
            found.append(path)
        elif not is_clutter(name, suits):
            rest[_real(path)] = os.fsencode(name).decode(errors="replace")
    return found, rest


def _below(top: Path) -> Iterator[Path]:
    """All that is no folder, and the folders that can't be entered. Links are followed, to each folder once.

    A link to a folder above `top` is not followed: it would bring in everything beside what the user has named.
    """
    folders, seen, above = deque([top]), set(), _real(top).parents
    while folders:
        folder = folders.popleft()
        if (real := _real(folder)) in seen:
            continue
        seen.add(real)
        if real in above or not os.access(folder, os.R_OK | os.X_OK):
            yield folder
            continue
        for path in sorted(folder.iterdir()):
            if not os.path.isdir(path):  # noqa: PTH112
                yield path
            elif path.is_symlink():
                folders.append(path)  # last, so that a folder goes by its own name if it can
            else:
                folders.appendleft(path)


def _real(path: Path) -> Path:
    """`Path.resolve` raises on a link to itself."""
    return Path(os.path.realpath(path))
