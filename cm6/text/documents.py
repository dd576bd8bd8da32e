"""The documents or the conversations of some files, as a stream."""

import dataclasses
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from operator import itemgetter
from typing import Any, Literal

import xxhash

from cm6.errors import UserError
from cm6.reading import content_suffix
from cm6.tables import printable
from cm6.text.chat.conversations import FIELDS, NO_ANSWER, SENSED, comparable, conversation_in, is_conversation
from cm6.text.notes import Note, Tally
from cm6.text.records import Files, kind_of
from cm6.text.splits import says_held_out

_HELD_BACK = 256  # characters at the end of a part, in which a separator may begin
_SPLIT = "split"  # a field in which some records name theirs


class _NoField(UserError):
    """A record lacks a field that is needed."""


@dataclass(frozen=True)
class Document:
    name: str  # its id
    file: int  # an index into its reader's files
    line: int
    hash: int  # of its text
    parts: Iterable[str]  # of its text. They can be gone through once
    is_chat: bool = False  # Then its text is a conversation, in JSON.
    notes: frozenset[Note] = frozenset()


@dataclass
class Reader:
    files: Files
    field: str = "text"
    id_field: str | None = None  # By default, a document's id is its `id` if it has one, and else its place.
    chat: Literal["never", "if no text", "if it can", "always"] = "never"  # When is a record a conversation?
    pair: tuple[str, ...] = ()  # the fields of a prompt and of its completion
    separators: Sequence[str] = ()  # the spellings of tokens that stand between documents
    empty: int = 0  # so many were left out for having no text, or no answer
    tally: Tally = dataclasses.field(default_factory=Tally)  # Whoever uses a document adds that one's notes.

    def __iter__(self) -> Iterator[Document]:
        fields, sensed = (FIELDS, SENSED) if self.chat != "never" else (frozenset[str](), frozenset[str]())
        wanted = fields | {self.field, self.id_field or "id", _SPLIT, *self.pair}
        for index in self.files:
            if kind_of(path := self.files.paths[index]) != "text":
                records = self.files.records(index, wanted, sensed)
                yield from filter(None, (self._document(index, *record) for record in records))
            elif self.chat == "always":
                raise UserError(f"{path} is plain text. Give conversations in JSON, Parquet, Arrow or CSV.")
            else:
                yield from self._in_text_file(index)

    def _in_text_file(self, index: int) -> Iterator[Document]:
        """It is read twice, since a hash decides where a document's tokens go and it may be larger than memory."""
        name = self.files.names[index]
        separators = self.separators if content_suffix(self.files.paths[index]) == ".txt" else ()
        ahead, again = (groupby(_split(self.files.parts(index), separators), itemgetter(0)) for _ in range(2))
        for ((number, line), pieces), (_, same) in zip(ahead, again, strict=True):
            digest, blank = xxhash.xxh3_64(), True
            for _, piece in pieces:
                digest.update(piece.encode())
                blank &= not (piece.strip() if number else piece)
            self.empty += blank and not number
            if not blank:
                own = f"{name}#{number + 1}" if number else name
                yield Document(
                    own, index, line, digest.intdigest(), map(itemgetter(1), same), notes=self._doubts(index)
                )

    def _doubts(self, index: int, split: Any = None) -> frozenset[Note]:
        """What says that a document of a file for training is not for that."""
        is_for_training = self.files.has_splits and index not in self.files.held_out
        if not (is_for_training and (split or index in self.files.doubtful)):
            return frozenset()
        signs = {
            f"the name of {self.files.names[index]}": index in self.files.doubtful,
            f"their `{_SPLIT}`": isinstance(split, str) and says_held_out(split),
        }
        return frozenset(Note("held_out_name", sign) for sign, is_there in signs.items() if is_there)

    def _document(self, index: int, number: int, fields: dict[str, Any]) -> Document | None:
        is_chat = bool(self.pair) or self.chat == "always"
        if not is_chat and (self.chat == "if it can" or (self.chat == "if no text" and self.field not in fields)):
            is_chat = is_conversation(fields)
        try:
            if self.id_field:
                _require(fields, self.id_field, "--id-field")
            text, notes = self._conversation(fields) if is_chat else (self._text(fields), set())
        except RecursionError as error:
            raise UserError(f"{self.files.where(index, number)} is nested too deeply.") from error
        except UserError as error:
            may_be_title = number == 1 and kind_of(self.files.paths[index]) == "table" and isinstance(error, _NoField)
            hint = " If a title stands above the columns' names, remove it." * may_be_title
            raise UserError(f"{self.files.where(index, number)} {error}{hint}") from error
        name = self._name(index, number, fields.get(self.id_field or "id"))
        if not text:
            self.empty += not is_chat or NO_ANSWER in notes
            self.tally.add(notes, name)
            return None
        digest = xxhash.xxh3_64_intdigest((comparable(text) if is_chat else text).encode())
        return Document(name, index, number, digest, [text], is_chat, self._doubts(index, fields.get(_SPLIT)) | notes)

    def _name(self, index: int, number: int, given: Any) -> str:
        if isinstance(given, float) and given.is_integer():  # pandas makes these of a column with gaps.
            given = int(given)
        return f"{self.files.names[index]}:{number}" if given is None or given == "" else str(given)

    def _text(self, fields: dict[str, Any]) -> str | None:
        """Without a token's spelling round it, since that token is added."""
        _require(fields, self.field, "--field")
        if not isinstance(text := fields[self.field], str | None):
            raise UserError(f"has a {type(text).__name__} in {self.field}, and no text. Choose with --field.")
        for separator in self.separators if text else ():
            text = text and text.removeprefix(separator).removesuffix(separator)
        return text

    def _conversation(self, fields: dict[str, Any]) -> tuple[str | None, set[Note]]:
        for name, flag in zip(self.pair, ("--prompt-field", "--completion-field"), strict=False):
            _require(fields, name, flag)
        if not (self.pair or is_conversation(fields)):
            _require(fields, "messages", "--prompt-field and --completion-field")
        conversation, notes = conversation_in(fields, self.pair)
        notes -= {Note("unread", self.id_field or "id")}
        return json.dumps(conversation, default=str) if conversation else None, notes


def field_pair(prompt: str | None, completion: str | None) -> tuple[str, ...]:
    if bool(prompt) != bool(completion):
        raise UserError("--prompt-field and --completion-field go together. Give both.")
    return (prompt, completion) if prompt and completion else ()


def _require(fields: dict[str, Any], name: str, flag: str) -> None:
    if name not in fields:
        listed = printable(", ".join(fields)) or "none"
        hint = ", or for conversations use `cm6 prepare chat`" * (flag == "--field" and is_conversation(fields))
        raise _NoField(f"has no field {name!r}. Its fields are: {listed:.500}. Choose with {flag}{hint}.")


def _split(parts: Iterable[str], separators: Sequence[str]) -> Iterator[tuple[tuple[int, int], str]]:
    r"""Pieces of the texts between separators, each with its text's number and first line.

    >>> [piece for piece in _split(["ab\n<e", "nd>\ncd"], ["<end>"]) if piece[1]]
    [((0, 1), 'ab'), ((1, 3), 'cd')]
    """
    pattern = re.compile(rf"\n{{0,8}}(?:{'|'.join(map(re.escape, separators))})\n{{0,8}}")
    key, line, rest = (0, 1), 1, ""
    for part in chain(parts, [""]):
        rest, start = rest + part, 0
        safe = len(rest) - _HELD_BACK * bool(part)
        for found in pattern.finditer(rest) if any(separator in rest for separator in separators) else ():
            if found.end() > safe:
                safe = min(safe, found.start())
                break
            yield key, rest[start : found.start()]
            line += rest.count("\n", start, found.end())
            key, start = (key[0] + 1, line), found.end()
        yield key, rest[start : (safe := max(start, safe))]
        line, rest = line + rest.count("\n", start, safe), rest[safe:]
