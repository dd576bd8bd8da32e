"""The text of games, books and puzzles in blocks of whole lines, from files and from ZIP archives."""

import io
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from cm6.errors import UserError
from cm6.reading import DECOMPRESSORS, STANDARD_INPUT, explaining_damage, is_clutter, is_hidden, opened

MAX_LINE = 1 << 20  # characters
UNDECODED = "\ufffd"  # stands for bytes that the encoding doesn't have. Most are in names and comments, and harmless.
ADVICE = "some bytes can't be decoded. Name the file's encoding with --encoding, such as cp1252"

Advance = Callable[[int], object]  # is told of each further stretch of bytes read from the disk


def read_pgn(
    path: Path, advance: Advance, encoding: str, pass_over: Callable[[str], object] = lambda name: None
) -> Iterator[tuple[str, Iterator[str]]]:
    """The name and the text of a file, or of each PGN in an archive. `pass_over` is given the other members' names."""
    if path.suffix.lower() != ".zip":
        yield _name(path), _file_blocks(path, advance, encoding)
        return
    with path.open("rb") as file, explaining_damage(path), zipfile.ZipFile(file) as archive:
        members = []
        for member in (member for member in archive.infolist() if not member.is_dir()):
            inside = PurePosixPath(member.filename)
            if (suits := inside.suffix.lower() == ".pgn") and not is_hidden(inside):
                members.append(member)
            elif not is_clutter(inside, suits):
                pass_over(f"{path.name}/{inside}")
        if not members:
            raise UserError(f"{path} has no .pgn file in it. Check what it holds.")
        for member in members:
            name = f"{path}/{member.filename}"
            try:
                packed = archive.open(member)
            except RuntimeError as error:  # It is encrypted, or packed by a method that Python lacks.
                raise UserError(f"{name} needs a password or another unpacker. Unpack it first.") from error
            text = io.TextIOWrapper(packed, encoding, "replace")
            yield name, _blocks(text, name, partial(_packed_so_far, member, packed), advance)


def _packed_so_far(member: zipfile.ZipInfo, unpacked: IO[bytes]) -> int:
    """The archive itself is read far ahead."""
    return member.compress_size * unpacked.tell() // max(1, member.file_size)


def read_lines(path: Path, encoding: str = "utf-8") -> Iterator[str]:
    return (line for block in _file_blocks(path, lambda size: None, encoding) for line in io.StringIO(block))


def _name(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


def _file_blocks(path: Path, advance: Advance, encoding: str) -> Iterator[str]:
    with opened(path, encoding, "replace") as (text, position):
        yield from _blocks(text, _name(path), position, advance)


def _blocks(text: io.TextIOWrapper, name: str, position: Callable[[], int], advance: Advance) -> Iterator[str]:
    """Only the last line of a block can be too long."""
    lines = reported = 0
    with explaining_damage(name):
        while block := text.read(MAX_LINE // 4) + text.readline(MAX_LINE + 1):
            if "\0" in block:
                line = 1 + lines + block.count("\n", 0, block.index("\0"))
                raise UserError(
                    f"{name}, line {line}: this is not {text.encoding} text. If it is UTF-16, save it as UTF-8, or for "
                    "games and books give --encoding utf-16. "
                    "If it is compressed or an archive, unpack it, or make its name "
                    f"end in {', '.join(DECOMPRESSORS)} or .zip."
                )
            ends_line = block.endswith("\n")
            lines += block.count("\n")
            if len(block) - ends_line - 1 - block.rfind("\n", 0, -1) > MAX_LINE:
                line = 1 + lines - ends_line
                raise UserError(f"{name}, line {line}: a line may have at most {MAX_LINE:,} characters. Wrap it.")
            advance(position() - reported)
            reported = position()
            yield block.removeprefix("\ufeff")
