"""What a reader of tokens gives to `prepare`: a stream for training and one for validation."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from cm6.types import Array


@dataclass(frozen=True)
class Stream:
    name: str  # what a message calls it
    files: dict[str, int]  # in order, each with its number of tokens
    chunks: Callable[[], Iterator[Array]]  # of any integer type

    def __len__(self) -> int:
        return sum(self.files.values())


@dataclass(frozen=True)
class Streams:
    training: Stream
    validation: Stream
    count_vocabulary: Callable[[], int]  # It may have to read every token, and to refuse one.
    alphabet: str | None = None
    passed_over: tuple[str, ...] = ()
