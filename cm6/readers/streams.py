"""Finds input files and streams their lines, whether or not they are compressed."""

import bz2
import gzip
import io
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import zstandard

from cm6.errors import UserError

MAX_LINE = 1 << 20  # characters


class _Zstd(io.RawIOBase):
    """Reads frame after frame. zstandard's own reader takes a cut-off file for a complete one."""

    def __init__(self, file: BinaryIO) -> None:
        self._pieces = self._decompress(file)
        self._piece = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (size := self._piece.readinto(buffer)) and (piece := next(self._pieces, None)) is not None:
            self._piece = io.BytesIO(piece)
        return size

    @staticmethod
    def _decompress(file: BinaryIO) -> Iterator[bytes]:
        decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)
        frame, unread = None, b""
        while data := unread or file.read(4096):
            frame = frame or decompressor.decompressobj()
            yield frame.decompress(data)
            frame, unread = (None, frame.unused_data) if frame.eof else (frame, b"")
        if frame is not None:
            raise EOFError("it ends in the middle of a zstd frame")


_DECOMPRESSORS: dict[str, Callable[[BinaryIO], Any]] = {
    ".zst": lambda file: io.BufferedReader(_Zstd(file)),
    ".gz": gzip.open,
    ".bz2": bz2.open,
}


def content_suffix(path: Path) -> str:
    """What a file holds, by its name: `.pgn` for both games.PGN and games.pgn.zst."""
    return (path.with_suffix("") if path.suffix.lower() in _DECOMPRESSORS else path).suffix.lower()


def find_files(paths: Sequence[Path], suffixes: Sequence[str]) -> list[Path]:
    """Each file once, in the order given. A folder stands for the files below it that have one of the suffixes."""
    files: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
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


def read_lines(path: Path, advance: Callable[[int], object] = lambda size: None) -> Iterator[str]:
    """Yield a text file's lines, calling `advance` with each further stretch of bytes read from the disk."""
    with path.open("rb") as file:
        decompress = _DECOMPRESSORS.get(path.suffix.lower())
        # Only players' names and comments are ever outside ASCII, so a byte that isn't UTF-8 does no harm.
        with io.TextIOWrapper(decompress(file) if decompress else file, "utf-8-sig", errors="replace") as text:
            number = reported = 0
            while line := _next_line(text, path, number := number + 1):
                yield line
                if number % 4096 == 0 and file.seekable():
                    advance(file.tell() - reported)
                    reported = file.tell()
    advance(path.stat().st_size - reported)


def _next_line(text: io.TextIOBase, path: Path, number: int) -> str:
    try:
        line = text.readline(MAX_LINE + 1)
    except (EOFError, OSError, zlib.error, zstandard.ZstdError) as error:
        raise UserError(f"{path} is cut off or damaged: {error}. Download or compress it again.") from error
    if "\0" in line:
        raise UserError(
            f"{path}, line {number}: this is not UTF-8 text. Save it as UTF-8 if it is UTF-16, "
            f"and unpack it if it is an archive other than {', '.join(_DECOMPRESSORS)}."
        )
    if len(line) > MAX_LINE:
        raise UserError(f"{path}, line {number}: a line may have at most {MAX_LINE:,} characters. Wrap it.")
    return line
