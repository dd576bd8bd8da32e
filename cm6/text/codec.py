"""Text as tokens and back, in the way that a curriculum's rows were made."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from cm6.errors import UserError


class Codec(ABC):
    size: int  # A padded vocabulary has further tokens, with no text.
    opening: int  # the token that a text follows
    start: int | None = None  # the same, if the tokenizer puts it before every text
    unknown: int | None = None  # the one that stands for whatever the others can't spell

    @abstractmethod
    def encode(self, text: str, what: str) -> list[int]:
        """`what` is the text's name in a message."""

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str: ...

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """Their text, with a piece for each. A character of several tokens is in the piece of its last.

        >>> Numbers(9).pieces([3, 1, 4])
        ['3', ' 1', ' 4']
        """
        pieces, start = list[str](), 0  # the first token whose text is in no piece yet
        for stop in range(1, len(tokens) + 1):
            lead = max(0, start - 4)  # A tokenizer may drop the space before a first word.
            text = self.decode(tokens[lead:stop])[len(self.decode(tokens[lead:start])) :]
            is_partial = text.endswith("\N{REPLACEMENT CHARACTER}") and stop < min(len(tokens), start + 4)
            pieces.append("" if is_partial else text)
            start = start if is_partial else stop
        return pieces

    def spellings(self) -> list[bytes]:
        """Each token's bytes, of which there is at least one. Side by side they are the text that a model saw."""
        return [self.decode([token]).encode() for token in range(self.size)]

    def spelled(self, text: str, what: str) -> bytes:
        """The text as it would stand among those bytes."""
        return text.encode(errors="surrogatepass")

    def spelled_with_specials(self, text: str) -> bytes:
        return self.spelled(text, "")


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
            raise UserError(
                f"This model was trained on tokens with no tokenizer, so {what} takes token ids below {self.size:,}."
            )
        return list(map(int, text.split()))

    def decode(self, tokens: Sequence[int]) -> str:
        return " ".join(map(str, tokens))
