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
from cm6.files import read_json
from cm6.tables import printable
from cm6.text.codec import Codec

with needing_extra("text"):
    from huggingface_hub import errors, hf_hub_download
    from tokenizers import Regex, Tokenizer, pre_tokenizers

_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
_SPECIAL, _UNKNOWN = b"\xff", b"\xfe"  # No UTF-8 text has these bytes.

# A byte-level tokenizer writes a visible byte as itself, and the others as the characters from 256 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {256 + place: byte for place, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))}


class Subwords(Codec):
    def __init__(self, path: Path, end_token: int) -> None:
        self.tokenizer = read_tokenizer(path)
        self.tokenizer.add_special_tokens([self.tokenizer.id_to_token(end_token)])
        self.size, self.opening = max(self.tokenizer.get_vocab().values()) + 1, end_token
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
            raise UserError(f"The tokenizer can't encode the text: {printable(str(error))}. Use another.") from error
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
            raise UserError(f"{what} is not UTF-8 text. Give it as that.")
        return self.encode_each([text])[0]

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=False)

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
        tokenizer = Tokenizer.from_str(content.decode("utf-8-sig"))
    except Exception as error:
        raise UserError(f"{path} is no {TOKENIZER}: {printable(str(error)):.200}. Give one of `tokenizers`.") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.post_processor = None
    tokenizer.encode_special_tokens = True
    if getattr(tokenizer.model, "dropout", None):
        tokenizer.model.dropout = None
    return tokenizer


def pieces_sha256(tokenizer: Tokenizer) -> str:
    """Of what each id means. It is the same however the file was saved, and whichever tokens were added to it."""
    added = tokenizer.get_added_tokens_decoder()
    pieces = sorted((token, piece) for piece, token in tokenizer.get_vocab(False).items() if token not in added)
    return hashlib.sha256(json.dumps(pieces).encode()).hexdigest()


def published_file(name: str, file: str, revision: str | None = None) -> Path | None:
    """Of a folder or a model on the hub. None if that has no such file."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder / file if (folder / file).is_file() else None
    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except errors.EntryNotFoundError:  # With no network, this means that it is not in the cache.
        return None
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        raise UserError(
            f"{name} is no file or folder here, and the hub doesn't give its {file} ({type(error).__name__}). "
            "Check the name, and log in if the model is gated."
        ) from error


def find_tokenizer(name: str, end_token: str | None) -> tuple[Path, int]:
    """Its file, and the id of the token that ends a document."""
    given = Path(name).expanduser()
    path = given if given.is_file() else published_file(name, TOKENIZER)
    if path is None:
        raise UserError(
            f"--tokenizer: {name} has no {TOKENIZER}, or the hub can't be reached. "
            "Give a folder from AutoTokenizer's save_pretrained, or that file."
        )
    tokenizer = read_tokenizer(path)
    end_token = end_token or _named_end(str(path.parent) if given.is_file() else name)
    candidates = map(tokenizer.token_to_id, [end_token] if end_token else _USUAL_ENDS)
    ids = [token for token in candidates if token is not None]
    if not ids:
        lack = f"no token {end_token!r}" if end_token else "no token that is known to end a text"
        raise UserError(f"The tokenizer {name} has {lack}. Name one of its tokens with --end-token.")
    return path, ids[0]


def _named_end(name: str) -> str | None:
    path = published_file(name, "tokenizer_config.json")
    token = read_json(path).get("eos_token") if path else None
    return token.get("content") if isinstance(token, dict) else token
