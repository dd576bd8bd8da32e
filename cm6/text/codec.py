"""Text as tokens and back, in the way that a curriculum's rows were made."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from cm6.data.curriculum import Curriculum
from cm6.data.manifest import TOKENIZER, RowFormat, TokenizerFormat
from cm6.errors import UserError
from cm6.files import sha256_file
from cm6.store.folder import home_of
from cm6.store.record import find_curriculum

if TYPE_CHECKING:
    from cm6.store.weights import Weights


class Codec(ABC):
    size: int  # A padded vocabulary has further tokens, with no text.
    opening: int  # the token that a text follows
    unknown: int | None = None  # the one that stands for whatever the others can't spell

    @abstractmethod
    def encode(self, text: str, what: str) -> list[int]:
        """`what` is the text's name in a message."""

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str: ...

    def spellings(self) -> list[bytes]:
        """Each token's bytes, of which there is at least one. Side by side they are the text that a model saw."""
        return [self.decode([token]).encode() for token in range(self.size)]

    def spelled(self, text: str, what: str) -> bytes:
        """The text as it would stand among those bytes."""
        return text.encode(errors="surrogatepass")


class Characters(Codec):
    def __init__(self, alphabet: str) -> None:
        self.alphabet, self.size, self.opening = alphabet, len(alphabet), max(0, alphabet.find("\n"))
        self.tokens = {character: token for token, character in enumerate(alphabet)}

    def encode(self, text: str, what: str) -> list[int]:
        try:
            return [self.tokens[character] for character in text]
        except KeyError as error:
            raise UserError(f"{what} has {error}, which the training text lacks. Leave it out.") from error

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(self.alphabet[token] for token in tokens)


class Numbers(Codec):
    """Tokens that came with no text stand for themselves, with spaces between."""

    def __init__(self, size: int) -> None:
        self.size, self.opening = size, 0

    def encode(self, text: str, what: str) -> list[int]:
        if not all(word.isdecimal() and len(word) < 20 and int(word) < self.size for word in text.split()):
            raise UserError(f"This model's tokens have no text, so {what} takes numbers below {self.size:,}.")
        return list(map(int, text.split()))

    def decode(self, tokens: Sequence[int]) -> str:
        return " ".join(map(str, tokens))


def require_text(rows: RowFormat, flag: str) -> None:
    if not (rows.tokenizer or rows.alphabet):
        raise UserError(f"{flag} needs a curriculum that knows its text: one from `cm6 prepare text`, or characters.")


def codec_in(folder: Path, rows: RowFormat) -> Codec:
    if rows.tokenizer is None:
        return Characters(rows.alphabet) if rows.alphabet else Numbers(rows.classes)
    from cm6.text.subwords import Subwords

    return Subwords(sound_tokenizer(folder, rows.tokenizer), rows.tokenizer.end_token)


def sound_tokenizer(folder: Path, stored: TokenizerFormat) -> Path:
    if sha256_file(folder / TOKENIZER) != stored.sha256:
        raise UserError(f"{folder / TOKENIZER} has changed since cm6 stored it. Restore it from a copy.")
    return folder / TOKENIZER


def curriculums_codec(curriculum: Curriculum) -> Codec:
    return codec_in(curriculum.leaves()[0][1].folder, curriculum.manifest.rows)


def tokenizer_home(weights: "Weights", data: Path | None) -> Path:
    """An export has its own copy, and a run that of its curriculum. Without a tokenizer, any folder will do."""
    home = home_of(weights.path)
    if weights.rows.tokenizer is None or (home / TOKENIZER).is_file():
        return home
    return find_curriculum(weights.path, weights.identity, data).leaves()[0][1].folder
