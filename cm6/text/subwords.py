"""A tokenizer of the `tokenizers` library, set up to cut nothing off, add nothing and read every spelling as text."""

import hashlib
import json
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from cm6.data.manifest import TOKENIZER
from cm6.errors import UserError, needing_extra
from cm6.tables import printable
from cm6.text.codec import Codec

with needing_extra("text"):
    from tokenizers import Regex, Tokenizer, pre_tokenizers

_SPECIAL, _UNKNOWN = b"\xff", b"\xfe"  # No UTF-8 text has these bytes.

# A byte-level tokenizer writes a visible byte as itself, and the others as the characters from 256 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {256 + place: byte for place, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))}


class Subwords(Codec):
    def __init__(self, published: Tokenizer, end: int, start: int | None) -> None:
        self.tokenizer = tokenizer = Tokenizer.from_str(published.to_str())
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.post_processor, tokenizer.encode_special_tokens = None, True
        if getattr(tokenizer.model, "dropout", None):
            tokenizer.model.dropout = None
        # An added token's piece may be normalized, and to add that would make a new token.
        if not getattr(added := tokenizer.get_added_tokens_decoder().get(end), "special", False):
            tokenizer.add_special_tokens([added.content if added else tokenizer.id_to_token(end)])
        self.size, self.end, self.start = max(tokenizer.get_vocab().values()) + 1, end, start
        self.opening = end if start is None else start
        self._fields = json.loads(self.tokenizer.to_str())
        model, self._added = self._fields["model"], self.tokenizer.get_added_tokens_decoder()
        self.unknown = model.get("unk_id", self.tokenizer.token_to_id(model.get("unk_token") or ""))
        self._special = {token for token, added in self._added.items() if added.special} - {self.unknown}

    def encode_each(self, texts: Sequence[str]) -> list[list[int]]:
        try:
            found = [encoding.ids for encoding in self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
            for index, tokens in enumerate(found):
                if not self._special.isdisjoint(tokens):
                    found[index] = self._splitting_specials.encode(texts[index], add_special_tokens=False).ids
        except Exception as error:  # The library raises no other type.
            raise UserError(
                f"The tokenizer can't encode the text: {printable(str(error))}. Use another tokenizer."
            ) from error
        return found

    @cached_property
    def _splitting_specials(self) -> Tokenizer:
        """Some models, such as T5's, have the special tokens among their ordinary pieces too."""
        tokenizer = Tokenizer.from_str(self.tokenizer.to_str())
        tokenizer.encode_special_tokens = True
        texts = [self._added[token].content for token in sorted(self._special)]
        first_letters = Regex("|".join(f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in texts))
        split = pre_tokenizers.Split(first_letters, "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*filter(None, [tokenizer.pre_tokenizer]), split])
        return tokenizer

    def encode(self, text: str, what: str) -> list[int]:
        if re.search("[\ud800-\udfff]", text):
            raise UserError(f"{what} is not UTF-8 text. Give it in UTF-8.")
        return self.encode_each([text])[0]

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=False)

    def name_of(self, token: int) -> str:
        """Of a special token."""
        return self._added[token].content if token in self._added else self.decode([token])

    def spelled_with_specials(self, text: str) -> bytes:
        """Of a conversation, as its template wrote it."""
        self.tokenizer.encode_special_tokens = False
        tokens = self.tokenizer.encode(text).ids
        self.tokenizer.encode_special_tokens = True
        return b"".join(self._spellings[token] for token in tokens)

    def spellings(self) -> list[bytes]:
        return self._spellings

    @cached_property
    def _spellings(self) -> list[bytes]:
        """`decode` won't do: it has no answer for a part of a character, and drops a first token's space."""
        model, byte_level = self._fields["model"], '"ByteLevel"' in json.dumps(self._fields["pre_tokenizer"])
        spellings = [_SPECIAL] * self.size
        for piece, token in self.tokenizer.get_vocab(with_added_tokens=False).items():
            spellings[token] = _spelling(piece, model, byte_level) or _SPECIAL
        for token, added in self._added.items():
            spellings[token] = _SPECIAL if added.special else added.content.replace("\u2581", " ").encode()
        if self.unknown is not None:
            spellings[self.unknown] = _UNKNOWN
        return spellings

    def spelled(self, text: str, what: str) -> bytes:
        """Without the spaces that some tokenizers put round a text."""
        spelled = b"".join(self._spellings[token] for token in self.encode(text, what))
        if spelled.strip(b" "):
            before = len(spelled) - len(spelled.lstrip(b" ")) - (len(text) - len(text.lstrip(" ")))
            after = len(spelled) - len(spelled.rstrip(b" ")) - (len(text) - len(text.rstrip(" ")))
            return spelled[max(before, 0) : len(spelled) - max(after, 0)]
        return spelled[: len(text)]


def _spelling(piece: str, model: dict[str, Any], byte_level: bool) -> bytes:
    if model.get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", piece):
        return bytes.fromhex(piece[3:5])
    if suffix := model.get("end_of_word_suffix"):
        piece = piece.replace(suffix, " ")
    if (prefix := model.get("continuing_subword_prefix")) and piece.startswith(prefix):
        piece = piece.removeprefix(prefix)
    elif prefix or (model["type"] == "WordLevel" and not byte_level):
        piece = " " + piece
    if byte_level:
        return piece.translate(_BYTE_OF).encode("latin-1", "replace")
    return piece.replace("\u2581", " ").encode()


def read_tokenizer(path: Path) -> Tokenizer:
    content = path.read_bytes()
    try:
        return Tokenizer.from_str(content.decode("utf-8-sig"))
    except Exception as error:
        raise UserError(
            f"{path} is not a {TOKENIZER}: {printable(str(error)):.200}. "
            f"Give a file that the library `tokenizers` saved."
        ) from error


def pieces_sha256(tokenizer: Tokenizer) -> str:
    """Of what each id means. It is the same however the file was saved, and whichever tokens were added to it."""
    added = tokenizer.get_added_tokens_decoder()
    pieces = sorted((token, piece) for piece, token in tokenizer.get_vocab(False).items() if token not in added)
    return hashlib.sha256(json.dumps(pieces).encode()).hexdigest()
