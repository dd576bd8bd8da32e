"""What comes with a model on the hub or in a folder: its files, and its tokenizer as transformers builds that."""

import tempfile
from pathlib import Path
from typing import Any

from cm6.data.manifest import TOKENIZER, TOKENIZER_CONFIG
from cm6.errors import UserError, needing_extra
from cm6.files import json_text, read_json
from cm6.tables import printable
from cm6.text.codec import Characters, Codec
from cm6.text.subwords import Subwords, read_tokenizer

with needing_extra("text"):
    import transformers
    from huggingface_hub import errors, hf_hub_download
    from tokenizers import Tokenizer, decoders, models, processors

_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
_OF_ONE_LOADING = ("auto_map", "is_local", "local_files_only", "name_or_path", "revision", "trust_remote_code", "_file")


def is_gone(name: str | None) -> bool:
    """A run names a folder by its whole path."""
    return name is None or (Path(name).is_absolute() and not Path(name).exists())


def published_file(name: str, file: str, revision: str | None = None) -> Path | None:
    """None if the model has no such file."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder / file if (folder / file).is_file() else None
    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except errors.EntryNotFoundError:  # With no network, this means that it is not in the cache.
        return None
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        raise UserError(
            f"{name} is not a local file or folder, and the Hugging Face hub doesn't give its {file} "
            f"({type(error).__name__}). "
            "Check the name, and log in if the model is gated."
        ) from error


def published_tokenizer(name: str, revision: str | None = None) -> Any:
    """None if the model has none. `name` may also be a tokenizer.json, with or without its config beside it."""
    if (path := Path(name).expanduser()).is_file():
        if path.name != TOKENIZER or not path.with_name(TOKENIZER_CONFIG).is_file():
            return transformers.PreTrainedTokenizerFast(tokenizer_object=read_tokenizer(path))
        name = str(path.parent)
    if not any(published_file(name, file, revision) for file in (TOKENIZER, TOKENIZER_CONFIG, "vocab.json")):
        return None
    try:
        place = Path(name).expanduser() if name.startswith("~") else name
        tokenizer = transformers.AutoTokenizer.from_pretrained(place, revision=revision, trust_remote_code=False)
    except Exception as error:  # It raises many types.
        raise UserError(f"transformers can't open the tokenizer of {name}: {in_a_line(error)}") from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UserError(
            f"The tokenizer of {name} is not a fast tokenizer (one from the library `tokenizers`). "
            f"Use another tokenizer."
        )
    return tokenizer


def codec_of(tokenizer: Any, end_token: str | None = None) -> Subwords:
    """With the token that it puts before a text, and one to end a document."""
    vocabulary, named = tokenizer.get_vocab(), end_token or tokenizer.eos_token
    if not (ends := [one for one in ([named] if named else _USUAL_ENDS) if one in vocabulary]):
        lack = f"no token {named!r}" if named else "no token that is known to end a text"
        raise UserError(f"The tokenizer has {lack}. Name one of its tokens with --end-token.")
    probe = tokenizer(ends[0], return_special_tokens_mask=True)
    start = probe["input_ids"][0] if probe["special_tokens_mask"][:1] == [1] else None
    return Subwords(tokenizer.backend_tokenizer, vocabulary[ends[0]], start)


def as_trained(codec: Codec, stored: Any) -> Any:
    """A tokenizer that puts before a text what training did, and nothing after it. `stored` is None if none was."""
    if isinstance(codec, Characters):
        backend = Tokenizer(models.BPE(codec.tokens, []))
        backend.decoder = decoders.Fuse()
        return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    assert isinstance(codec, Subwords)
    if stored is None:
        stored = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(codec.tokenizer.to_str()))
    starts = [] if codec.start is None else [(codec.name_of(codec.start), codec.start)]
    template = processors.TemplateProcessing([name for name, _ in starts] + ["$A"], special_tokens=starts)
    stored.backend_tokenizer.post_processor, stored.eos_token = template, codec.name_of(codec.end)
    return stored


def tokenizer_files(tokenizer: Any) -> dict[str, bytes]:
    """Two hold all of it, with its chat template."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder, save_jinja_files=False)
        saved = read_json(Path(folder, TOKENIZER_CONFIG))
        settings = {name: value for name, value in saved.items() if not name.endswith(_OF_ONE_LOADING)}
        return {TOKENIZER: Path(folder, TOKENIZER).read_bytes(), TOKENIZER_CONFIG: json_text(settings).encode()}


def in_a_line(error: Exception) -> str:
    return printable(" ".join(str(error).split()))[:400]
