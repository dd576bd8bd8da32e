"""Documents as tokens, on several processes and in order. A conversation goes whole, and a long text in pieces."""

import json
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from pathlib import Path

import numpy as np

from cm6.errors import UserError
from cm6.parallel import Workers
from cm6.text.chat import Chat
from cm6.text.documents import Document
from cm6.text.notes import Note
from cm6.text.published import codec_of, published_tokenizer
from cm6.text.subwords import Subwords
from cm6.types import Array

TRAINED = np.uint32(1 << 31)  # the bit that marks a token

_PIECE = 1 << 18  # characters. The tokenizer needs some hundred bytes for each, so a longer document goes in pieces.
_CONTEXT = 64
_LONGEST_TOKEN = 256  # characters, on average over a conversation
# Where tokenizers begin a new token whatever follows: before the space between two words, or else after a letter.
_CUTS = re.compile(r"(?<=[^\W\d_])(?= \w)"), re.compile(r"(?<=[^\W\d_])(?=\W)")

Job = list[tuple[str, str, bool]]  # of each piece: what is before it, or a conversation's id; its text; `last`
Result = tuple[Array, list[int], list[set[Note]]]  # all their tokens, the number of each one's, and each one's notes
Encoding = Callable[[Job], Result]


@dataclass(frozen=True)
class Piece:
    document: Document
    before: str  # the end of the piece before it
    text: str
    last: bool


Batch = Iterable[tuple[Piece, Array, set[Note]]]


def encoded(documents: Iterable[Document], pool: Workers, encode: Encoding) -> Iterator[Batch]:
    waiting: deque[list[Piece]] = deque()

    def jobs() -> Iterator[Callable[[], Result]]:
        for batch in _batches(documents):
            waiting.append(batch)
            yield partial(encode, [(piece.before, piece.text, piece.last) for piece in batch])

    for tokens, lengths, notes in pool.run(jobs()):
        yield zip(waiting.popleft(), np.split(tokens, np.cumsum(lengths, dtype=int))[:-1], notes, strict=True)


def _pieces(document: Document) -> Iterator[Piece]:
    before, rest = document.name * document.is_chat, ""
    for part in document.parts:
        rest, start = rest + part, 0
        while len(rest) - start > _PIECE and not document.is_chat:
            found = (pattern.search(rest, start + _PIECE // 2, start + _PIECE) for pattern in _CUTS)
            cut = next((place.start() for place in found if place), start + _PIECE)
            yield Piece(document, before, rest[start:cut], last=False)
            before, start = rest[cut - _CONTEXT : cut], cut
        rest = rest[start:]
    yield Piece(document, before, rest, last=True)


def _batches(documents: Iterable[Document]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in chain.from_iterable(map(_pieces, documents)):
        batch.append(piece)
        if (size := size + len(piece.text) + _CONTEXT) >= _PIECE:
            yield batch
            batch, size = [], 0
    yield batch


@cache
def _workers_codec(folder: Path, end_token: str) -> Subwords:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    return codec_of(published_tokenizer(str(folder)), end_token)


@cache
def _workers_chat(folder: Path, date: str | None) -> Chat:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    return Chat(published_tokenizer(str(folder)), date)


def encode_texts(folder: Path, end_token: str, opening: list[int], pieces: Job) -> Result:
    """A later piece is encoded behind the end of the one before, since a tokenizer may mark the start of a text."""
    codec = _workers_codec(folder, end_token)
    found = codec.encode_each([before + text for before, text, _ in pieces])
    for tokens, (before, text, last) in zip(found, pieces, strict=True):
        if before:
            known = codec.encode(before, "")
            tokens[:] = tokens[len(known) :] if tokens[: len(known)] == known else codec.encode(text, "")
        if codec.end in tokens:
            raise UserError(f"A text encodes to the end token, {end_token!r}. Name another with --end-token.")
        tokens[:] = opening * (not before) + tokens + [codec.end] * last
    return np.fromiter(chain.from_iterable(found), np.uint32) | TRAINED, list(map(len, found)), [set()] * len(found)


def encode_conversations(folder: Path, date: str | None, block_size: int, pieces: Job) -> Result:
    """One that is longer than the block has no tokens."""
    found, notes = [np.empty(0, np.uint32)] * (len(pieces) + 1), [set[Note]()] * len(pieces)
    for index, (name, text, _) in enumerate(pieces):
        if len(text) <= max(_PIECE, _LONGEST_TOKEN * block_size):
            try:
                one = _workers_chat(folder, date).encoded(json.loads(text), most=block_size)
            except UserError as error:
                raise UserError(f"{name!r:.200}: {error}") from error
            if one:
                found[index], notes[index] = one.tokens.astype(np.uint32) | TRAINED * one.trained, one.notes
    return np.concatenate(found), list(map(len, found[:-1])), notes
