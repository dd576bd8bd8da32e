"""Finds input files and streams their text, whether or not they are compressed."""

import bz2
import gzip
import io
import lzma
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

import zstandard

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


def find_files(paths: Sequence[Path], suffixes: Sequence[str]) -> list[Path]:
    """Each file once, in the order given. A folder stands for the files below it that have one of the suffixes."""
    files: dict[Path, Path] = {}
    for path in paths:
        if not path.exists() and path != STANDARD_INPUT:
            raise UserError(f"{path} does not exist. Check the path.")
        found = [path]
        if path.is_dir():
            visible = (file for file in path.rglob("[!.]*") if file.is_file())
            found = sorted(file for file in visible if content_suffix(file) in suffixes)
        if not found:
            raise UserError(f"The folder {path} has no {' or '.join(suffixes)} file. Name the files themselves.")
        for file in found:
            files.setdefault(file.resolve(), file)
    return list(files.values())


def read_texts(path: Path, suffix: str, advance: Advance = lambda size: None) -> Iterator[tuple[str, Iterator[str]]]:
    """The name and the text of a file, or of each of a ZIP archive's members that has the suffix."""
    if path.suffix.lower() != ".zip":
        yield "standard input" if path == STANDARD_INPUT else str(path), _file_blocks(path, advance)
        return
    with path.open("rb") as file, _damage_explained(path), zipfile.ZipFile(file) as archive:
        names = {member: PurePosixPath(member.filename) for member in archive.infolist() if not member.is_dir()}
        members = [member for member, name in names.items() if name.suffix.lower() == suffix and name.name[0] != "."]
        if not members:
            raise UserError(f"{path} has no {suffix} file in it. Check what it holds.")
        for member in members:
            name = f"{path}/{member.filename}"
            try:
                packed = archive.open(member)
            except RuntimeError as error:  # It is encrypted, or packed by a method that Python lacks.
                raise UserError(f"{name} needs a password or another unpacker. Unpack it first.") from error
            yield name, _blocks(packed, name)
            advance(member.compress_size)


def read_lines(path: Path) -> Iterator[str]:
    return (line for block in _file_blocks(path, lambda size: None) for line in io.StringIO(block))


def _file_blocks(path: Path, advance: Advance) -> Iterator[str]:
    if path == STANDARD_INPUT:
        yield from _blocks(open(sys.stdin.fileno(), "rb", closefd=False), "standard input")  # noqa: SIM115
        return
    with path.open("rb") as file:
        decompress, reported = _DECOMPRESSORS.get(path.suffix.lower()), 0
        for block in _blocks(decompress(file) if decompress else file, str(path)):
            yield block
            if file.seekable():
                advance(file.tell() - reported)
                reported = file.tell()


def _blocks(stream: IO[bytes], name: str) -> Iterator[str]:
    """Whole lines, many at a time. Only the last line of a block can be too long."""
    lines = 0
    # Only players' names and comments are ever outside ASCII, so a byte that isn't UTF-8 does no harm.
    with _damage_explained(name), io.TextIOWrapper(stream, "utf-8-sig", errors="replace") as text:
        while block := text.read(MAX_LINE // 4) + text.readline(MAX_LINE + 1):
            if "\0" in block:
                line = 1 + lines + block.count("\n", 0, block.index("\0"))
                raise UserError(
                    f"{name}, line {line}: this is not UTF-8 text. Save it as UTF-8 if it is UTF-16. Unpack it "
                    f"if it is an archive, unless its name can end in {', '.join(_DECOMPRESSORS)} or .zip."
                )
            ends_line = block.endswith("\n")
            lines += block.count("\n")
            if len(block) - ends_line - 1 - block.rfind("\n", 0, -1) > MAX_LINE:
                line = 1 + lines - ends_line
                raise UserError(f"{name}, line {line}: a line may have at most {MAX_LINE:,} characters. Wrap it.")
            yield block


@contextmanager
def _damage_explained(name: str | Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError, zlib.error, zstandard.ZstdError, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise UserError(f"{name} is cut off or damaged: {error}. Download or compress it again.") from error
