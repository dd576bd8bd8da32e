"""Streams the text of input files, whether or not they are compressed."""

import bz2
import gzip
import io
import lzma
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePath, PurePosixPath
from typing import IO, Any

import zstandard

from cm6.chess.readers.encodings import DEFAULT_ENCODING
from cm6.errors import UserError

MAX_LINE = 1 << 20  # characters
STANDARD_INPUT = Path("-")

Advance = Callable[[int], object]  # is told of each further stretch of bytes read from the disk


class _Zstd(io.RawIOBase):
    """Reads frame after frame. zstandard's own reader takes a cut-off file for a complete one."""

    def __init__(self, file: IO[bytes]) -> None:
        self._pieces = self._decompress(file)
        self._piece = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (size := self._piece.readinto(buffer)) and (piece := next(self._pieces, None)) is not None:
            self._piece = io.BytesIO(piece)
        return size

    @staticmethod
    def _decompress(file: IO[bytes]) -> Iterator[bytes]:
        decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)
        frame, unread = None, b""
        while data := unread or file.read(4096):
            frame = frame or decompressor.decompressobj()
            yield frame.decompress(data)
            frame, unread = (None, frame.unused_data) if frame.eof else (frame, b"")
        if frame is not None:
            raise EOFError("it ends in the middle of a zstd frame")


_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".zst": lambda file: io.BufferedReader(_Zstd(file)),
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


def content_suffix(path: Path) -> str:
    """What a file holds, by its name: `.pgn` for both games.PGN and games.pgn.zst."""
    return (path.with_suffix("") if path.suffix.lower() in _DECOMPRESSORS else path).suffix.lower()


def is_clutter(name: PurePath, suits: bool) -> bool:
    """Whether a file is one that systems and tools hide in folders and archives, and so not worth a mention."""
    return name.name.startswith("._") or (not suits and any(part[0] == "." for part in name.parts))


def read_texts(
    path: Path,
    suffix: str,
    advance: Advance = lambda size: None,
    encoding: str = DEFAULT_ENCODING,
    pass_over: Callable[[str], object] = lambda name: None,
) -> Iterator[tuple[str, Iterator[str]]]:
    """The name and the text of a file, or of each of a ZIP archive's members that has the suffix.

    `pass_over` is given the names of the other members.
    """
    if path.suffix.lower() != ".zip":
        yield "standard input" if path == STANDARD_INPUT else str(path), _file_blocks(path, advance, encoding)
        return
    with path.open("rb") as file, _damage_explained(path), zipfile.ZipFile(file) as archive:
        members = []
        for member in (member for member in archive.infolist() if not member.is_dir()):
            inside = PurePosixPath(member.filename)
            if (suits := inside.suffix.lower() == suffix) and inside.name[0] != ".":
                members.append(member)
            elif not is_clutter(inside, suits):
                pass_over(f"{path.name}/{inside}")
        if not members:
            raise UserError(f"{path} has no {suffix} file in it. Check what it holds.")
        for member in members:
            name = f"{path}/{member.filename}"
            try:
                packed = archive.open(member)
            except RuntimeError as error:  # It is encrypted, or packed by a method that Python lacks.
                raise UserError(f"{name} needs a password or another unpacker. Unpack it first.") from error
            yield name, _advancing(_blocks(packed, name, encoding), partial(_packed_so_far, member, packed), advance)


def _packed_so_far(member: zipfile.ZipInfo, unpacked: IO[bytes]) -> int:
    """The archive itself is read far ahead."""
    return member.compress_size * unpacked.tell() // max(1, member.file_size)


def read_lines(path: Path, encoding: str = DEFAULT_ENCODING) -> Iterator[str]:
    return (line for block in _file_blocks(path, lambda size: None, encoding) for line in io.StringIO(block))


def _file_blocks(path: Path, advance: Advance, encoding: str) -> Iterator[str]:
    if path == STANDARD_INPUT:
        yield from _blocks(open(sys.stdin.fileno(), "rb", closefd=False), "standard input", encoding)  # noqa: SIM115
        return
    with path.open("rb") as file:
        decompress = _DECOMPRESSORS.get(path.suffix.lower())
        blocks = _blocks(decompress(file) if decompress else file, str(path), encoding)
        yield from _advancing(blocks, file.tell, advance) if file.seekable() else blocks


def _advancing(blocks: Iterator[str], position: Callable[[], int], advance: Advance) -> Iterator[str]:
    reported = 0
    for block in blocks:
        advance(position() - reported)
        reported = position()
        yield block


def _blocks(stream: IO[bytes], name: str, encoding: str) -> Iterator[str]:
    """Whole lines, many at a time. Only the last line of a block can be too long."""
    lines = 0
    # Most bytes outside ASCII are in names and comments, where one that can't be decoded does no harm.
    with _damage_explained(name), io.TextIOWrapper(stream, encoding, errors="replace") as text:
        while block := text.read(MAX_LINE // 4) + text.readline(MAX_LINE + 1):
            if "\0" in block:
                line = 1 + lines + block.count("\n", 0, block.index("\0"))
                raise UserError(
                    f"{name}, line {line}: this is not {encoding} text. If it is UTF-16, save it as UTF-8, or for "
                    "games and books give --encoding utf-16. Unpack it if it is an archive, unless its name can "
                    f"end in {', '.join(_DECOMPRESSORS)} or .zip."
                )
            ends_line = block.endswith("\n")
            lines += block.count("\n")
            if len(block) - ends_line - 1 - block.rfind("\n", 0, -1) > MAX_LINE:
                line = 1 + lines - ends_line
                raise UserError(f"{name}, line {line}: a line may have at most {MAX_LINE:,} characters. Wrap it.")
            yield block.removeprefix("\ufeff")


@contextmanager
def _damage_explained(name: str | Path) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise UserError(f"{name} can't be decoded: {error}. Check --encoding.") from error
    except (EOFError, OSError, zlib.error, zstandard.ZstdError, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise UserError(f"{name} is cut off or damaged: {error}. Download or compress it again.") from error
