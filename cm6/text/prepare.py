"""`cm6 prepare tokens`: nanoGPT's train.bin and val.bin, or a text by characters, as a curriculum of windows."""

import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from cm6.audit.finishing import pass_audit
from cm6.data.manifest import RowFormat
from cm6.data.writer import seal, write_arrays
from cm6.errors import UserError
from cm6.files import atomic_folder
from cm6.text import windows
from cm6.types import Array

MAX_TEXT_BYTES = 500_000_000

_TOKEN = np.dtype("<u2")
_CHUNK = 1 << 24


@dataclass(frozen=True)
class _Streams:
    tokens: dict[str, Array]  # training's and validation's, by what a message calls them
    alphabet: str | None


def prepare_tokens(
    source: Path,
    out: Path,
    block_size: int,
    stride: int | None = None,
    order: str = "permuted",
    seed: int = windows.DEFAULT_SEED,
) -> dict[str, Any]:
    """`source` is a folder with train.bin and val.bin, or a text file whose last tenth becomes validation."""
    stride = block_size if stride is None else stride
    if block_size < 1 or stride < 1 or not 0 <= seed < 2**32 or order not in windows.ORDERS:
        raise UserError(f"--block-size and --stride start at 1, --seed is below 2**32, --order is in {windows.ORDERS}.")
    streams = _read_folder(source) if source.is_dir() else _read_text(source)
    for name, tokens in streams.tokens.items():
        if len(tokens) <= block_size:
            raise UserError(
                f"{name} has {len(tokens):,} tokens, and one window needs {block_size + 1:,}. "
                "Give more, or lower --block-size."
            )
    train, validation = streams.tokens.values()
    vocabulary = 1 + int(max(train.max(), validation.max()))
    if streams.alphabet and vocabulary > len(streams.alphabet):
        raise UserError(f"{source} has the token {vocabulary - 1}, which its meta.pkl lacks. Move that file away.")
    rows = RowFormat(
        layout=windows.LAYOUT,
        vocabulary=len(streams.alphabet or "") or vocabulary,
        block_size=block_size,
        alphabet=streams.alphabet,
    )
    count = windows.window_count(len(train), block_size, stride)
    held_out = windows.window_count(len(validation), block_size, block_size)
    report = {"tokens": len(train), "validation_tokens": len(validation), "vocabulary": rows.vocabulary}
    report |= {"states": count, "validation_states": held_out, "schedule_entries": count}
    with atomic_folder(out) as folder:
        write_arrays(folder, _chunks(dict(zip(windows.FILES, (train, validation), strict=True))))
        entries = [windows.window_entries(count, order, seed)]
        name = "train.bin" if source.is_dir() else source.name
        summary = {"unique_states": count, "seed": seed, "shuffle": order, "stride": stride}
        # The format counts windows as ordinary states of one source.
        summary |= {"theory_layout": "none", "theory_states": 0, "ordinary_positions_per_source": count}
        seal(folder, rows, entries, [name], report, summary)
        pass_audit(folder)
    return report


def _chunks(streams: dict[str, Array]) -> Iterator[dict[str, Array]]:
    for name, tokens in streams.items():
        yield from ({name: tokens[start : start + _CHUNK]} for start in range(0, len(tokens), _CHUNK))


def _read_folder(folder: Path) -> _Streams:
    tokens: dict[str, Array] = {}
    for path in (folder / "train.bin", folder / "val.bin"):
        if not path.is_file():
            raise UserError(f"{folder} has no {path.name}. Give a folder with train.bin and val.bin, or a text file.")
        if (size := path.stat().st_size) % _TOKEN.itemsize:
            raise UserError(f"{path} has an odd number of bytes, so it is cut off or not uint16. Write it again.")
        tokens[str(path)] = np.memmap(path, _TOKEN, mode="r") if size else np.zeros(0, _TOKEN)
    return _Streams(tokens, _read_alphabet(folder / "meta.pkl"))


class _PlainValues(pickle.Unpickler):
    """Loads dicts, numbers and strings. A pickle that names any class or function could run code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")


def _read_alphabet(path: Path) -> str | None:
    """nanoGPT saves the characters of a stream in meta.pkl. Without them, `cm6 sample` can only print numbers."""
    if not path.exists():
        return None
    try:
        with path.open("rb") as file:
            table = _PlainValues(file).load().get("itos", {})
        pieces = [table[token] for token in range(len(table))]
        return "".join(pieces) if pieces and all(len(piece) == 1 for piece in pieces) else None
    except Exception as error:  # A damaged pickle can surface as nearly any type.
        raise UserError(f"{path} is not a plain table of characters: {error}. Move it away.") from error


def _read_text(path: Path) -> _Streams:
    if path.suffix == ".bin":
        raise UserError(f"{path} would be read as text. Give the folder that holds train.bin and val.bin.")
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise UserError(f"{path} is over {MAX_TEXT_BYTES:,} bytes. Turn it into train.bin and val.bin first.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text: see byte {error.start:,}. Save it as UTF-8.") from error
    if "\0" in text:
        raise UserError(f"{path} is not UTF-8 text: it has a zero byte, as UTF-16 does. Save it as UTF-8.")
    alphabet = "".join(sorted(set(text)))
    if len(alphabet) > 2**16:
        raise UserError(f"{path} has {len(alphabet):,} different characters, and a token holds 65,536. Remove some.")
    token_of = np.zeros(0x110000, _TOKEN)
    token_of[list(map(ord, alphabet))] = range(len(alphabet))
    tokens = token_of[np.frombuffer(text.encode("utf-32-le"), "<u4")]
    train, validation = np.split(tokens, [len(tokens) * 9 // 10])
    return _Streams({f"The first nine tenths of {path}": train, f"The last tenth of {path}": validation}, alphabet)
