"""`cm6 prepare text`: documents, through a tokenizer, as a curriculum of windows."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from cm6.data.manifest import TOKENIZER, RowFormat, TokenizerFormat
from cm6.data.writer import write_arrays
from cm6.errors import UserError, whole
from cm6.files import atomic_folder, sha256_file, write_bytes
from cm6.parallel import Workers, worker_processes
from cm6.text import windows
from cm6.text.cutting import Cutting
from cm6.text.documents import Document, Reader
from cm6.text.subwords import Subwords, find_tokenizer, pieces_sha256
from cm6.text.windows import MAX_VOCABULARY
from cm6.types import Array, Rows

_PIECE = 1 << 18  # characters. The tokenizer needs some hundred bytes for each, so a longer document goes in pieces.
_CONTEXT = 64
# Where tokenizers begin a new token whatever follows: before the space between two words, or else after a letter.
_CUTS = re.compile(r"(?<=[^\W\d_])(?= \w)"), re.compile(r"(?<=[^\W\d_])(?=\W)")


@dataclass(frozen=True)
class _Piece:
    document: Document
    before: str  # the end of the piece before it
    text: str
    last: bool


def prepare_text(
    sources: Sequence[Path | str],
    out: Path | str,
    tokenizer: Path | str,
    block_size: int,
    field: str = "text",
    id_field: str | None = None,
    end_token: str | None = None,
    validation_share: float = windows.DEFAULT_VALIDATION_SHARE,
    stride: int | None = None,
    order: str = "permuted",
    seed: int = windows.DEFAULT_SEED,
    workers: int | None = None,
    passes: float = 1,
) -> dict[str, Any]:
    """`tokenizer` is a name on the hub, a folder or a tokenizer.json."""
    cutting = Cutting.checked(block_size, stride, order, seed, passes)
    if not 0 <= validation_share < 1:
        raise UserError("--validation-share must be at least 0 and less than 1.")
    workers = None if workers is None else whole("--workers", workers, 1024, least=1)
    reader = Reader([Path(source) for source in sources], field, id_field)
    with atomic_folder(Path(out)) as folder:
        path, end = find_tokenizer(str(tokenizer), end_token)
        write_bytes(stored := folder / TOKENIZER, path.read_bytes())
        codec = Subwords(stored, end)
        vocabulary = whole("The tokenizer's vocabulary", codec.size, MAX_VOCABULARY, least=1)
        dtype = windows.token_type(vocabulary)
        sides = training, validation = [_Side(prefix, dtype, codec.unknown) for prefix in windows.SIDES]
        with worker_processes(workers) as pool:
            encoded = _encoded(_batches(reader), pool, partial(_encode, stored, end))
            write_arrays(folder, _chunks(encoded, sides, validation_share))
        held_out = f", less the {validation.documents:,} document(s) of --validation-share,"
        cutting.require_a_window(f"The text{held_out if validation.documents else ''}", training.tokens)
        form = TokenizerFormat(sha256=sha256_file(stored), pieces_sha256=pieces_sha256(codec.tokenizer), end_token=end)
        rows = RowFormat(
            layout=windows.TEXT_LAYOUT, vocabulary=vocabulary, block_size=cutting.block_size, tokenizer=form
        )
        counts = {"documents": training.documents, "validation_documents": validation.documents}
        counts |= {"empty_documents": reader.empty, "tokens": training.tokens, "validation_tokens": validation.tokens}
        counts |= {} if codec.unknown is None else {"unknown_tokens": training.unknowns + validation.unknowns}
        more = {"validation_share": float(validation_share)}
        report = cutting.finish(folder, rows, cutting.ordered(training.tokens), reader.files, counts, more)
    files = {"files": reader.files, "passed_over": reader.passed_over}
    return report | files | {"end_token": codec.tokenizer.id_to_token(end)}


def _pieces(document: Document) -> Iterator[_Piece]:
    before, rest = "", ""
    for part in document.parts:
        rest, start = rest + part, 0
        while len(rest) - start > _PIECE:
            found = (pattern.search(rest, start + _PIECE // 2, start + _PIECE) for pattern in _CUTS)
            cut = next((place.start() for place in found if place), start + _PIECE)
            yield _Piece(document, before, rest[start:cut], last=False)
            before, start = rest[cut - _CONTEXT : cut], cut
        rest = rest[start:]
    yield _Piece(document, before, rest, last=True)


def _batches(documents: Iterable[Document]) -> Iterator[list[_Piece]]:
    batch, size = [], 0
    for piece in chain.from_iterable(map(_pieces, documents)):
        batch.append(piece)
        if (size := size + len(piece.text) + _CONTEXT) >= _PIECE:
            yield batch
            batch, size = [], 0
    yield batch


def _encoded(
    batches: Iterable[list[_Piece]], pool: Workers, encode: Callable[..., tuple[Array, list[int]]]
) -> Iterator[Iterable[tuple[_Piece, Array]]]:
    waiting: deque[list[_Piece]] = deque()

    def jobs() -> Iterator[Callable[[], tuple[Array, list[int]]]]:
        for batch in batches:
            waiting.append(batch)
            yield partial(encode, [(piece.before, piece.text, piece.last) for piece in batch])

    for tokens, lengths in pool.run(jobs()):
        yield zip(waiting.popleft(), np.split(tokens, np.cumsum(lengths, dtype=int))[:-1], strict=True)


@cache
def _workers_codec(path: Path, end: int) -> Subwords:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    return Subwords(path, end)


def _encode(path: Path, end: int, pieces: list[tuple[str, str, bool]]) -> tuple[Array, list[int]]:
    """All their tokens, and the number of each one's.

    A later piece is encoded behind the end of the one before, since a tokenizer may mark the start of a text.
    """
    codec = _workers_codec(path, end)
    found = codec.encode_each([before + text for before, text, _ in pieces])
    for tokens, (before, text, last) in zip(found, pieces, strict=True):
        if before:
            known = codec.encode(before, "")
            tokens[:] = tokens[len(known) :] if tokens[: len(known)] == known else codec.encode(text, "")
        if end in tokens:
            raise UserError(f"A text encodes to the end token, {codec.decode([end])!r}. Name another with --end-token.")
        tokens += [end] * last
    return np.fromiter(chain.from_iterable(found), np.uint32), list(map(len, found))


class _Side:
    """Training or validation: its totals, and what is still to be written."""

    def __init__(self, prefix: str, dtype: str, unknown: int | None) -> None:
        self.tokens = self.documents = self.unknowns = self._name_bytes = 0
        self._prefix, self._dtype, self._unknown = prefix, dtype, unknown
        self._begin()

    def _begin(self) -> None:
        self._tokens, self._names = [np.empty(0, np.uint32)], bytearray()
        self._rows: list[tuple[int, ...]] = []

    def add(self, piece: _Piece, tokens: Array) -> None:
        self._tokens.append(tokens)
        self.tokens += len(tokens)
        if piece.last:
            document, name = piece.document, piece.document.name.encode()
            self._names += name
            self.documents, self._name_bytes = self.documents + 1, self._name_bytes + len(name)
            hashes = windows.name_hash(name), document.hash
            self._rows.append((self.tokens, self._name_bytes, *hashes, document.file, document.line))

    def take(self) -> Rows:
        arrays = {
            "tokens": np.concatenate(self._tokens).astype(self._dtype),
            "documents": np.array(self._rows, windows.DOCUMENT),
            "names": np.frombuffer(self._names, np.uint8),
        }
        self.unknowns += 0 if self._unknown is None else int(np.count_nonzero(arrays["tokens"] == self._unknown))
        self._begin()
        return {self._prefix + name: array for name, array in arrays.items()}


def _chunks(encoded: Iterable[Iterable[tuple[_Piece, Array]]], sides: list[_Side], share: float) -> Iterator[Rows]:
    """The text alone decides a document's side, so its repeats share one, in this curriculum and in any other."""
    for batch in encoded:
        for piece, tokens in batch:
            sides[piece.document.hash < share * 2**64].add(piece, tokens)
        yield sides[0].take() | sides[1].take()
