"""`model.kind: hf`: a causal language model of `transformers`, as a task."""

import inspect
import json
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

import torch
from pydantic import Json, JsonValue
from torch import Tensor, nn

from cm6.config.settings import Section
from cm6.data.manifest import TOKENIZER, RowFormat
from cm6.errors import UserError, needing_extra
from cm6.files import read_json
from cm6.nn.model import cross_entropy
from cm6.tables import printable
from cm6.task import Losses, Task
from cm6.text.codec import Characters

# transformers would otherwise fetch kernels from the hub, and run them.
os.environ["USE_HUB_KERNELS"] = "NO"

with needing_extra("hf"):
    import transformers
    from transformers import masking_utils

    from cm6.text.subwords import pieces_sha256, published_file, read_tokenizer

_KERNELS = "eager", "sdpa"  # Any other name may be that of code on the hub.


class _Options(Section):
    name: str | None = None
    revision: str | None = None
    pretrained: bool = True
    config: dict[str, JsonValue] = {}  # noqa: RUF012
    gradient_checkpointing: bool = False
    published: Json[dict[str, Any]] | None = None  # the config.json that a name once gave


class HuggingFace(Task):
    def __init__(self, data: RowFormat, **given: Any) -> None:
        super().__init__()
        options = _Options.of(given)
        if data.block_size is None:
            raise UserError(f"model.kind: hf reads windows of tokens, not {data.layout}. Use `cm6 prepare text`.")
        published = _published(options) if options.name else options.published
        self.looked_up = {"published": json.dumps(published, sort_keys=True)} if published else {}
        self.has_a_past = bool(options.name) and options.pretrained
        config = _config(published or {}, options, data)
        _check_sizes(config.get_text_config(), data)
        if self.has_a_past:
            _check_tokenizer(options, config.get_text_config(), data)
        self.model = _model(config, options, self.has_a_past)
        self.train()

    def forward(self, batch: dict[str, Tensor]) -> Losses:
        with nullcontext() if torch.compiler.is_compiling() else _one_sequence_a_row():
            logits = self.model(batch["x"], use_cache=False).logits
        return Losses(cross_entropy(logits.float(), batch["y"]))

    def reader(self) -> Callable[[Tensor], Tensor]:
        """From a row of tokens to the logits of the next. While the row only grows, the work on it is kept."""
        known_1T, past = torch.empty(1, 0), None
        cache = "cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values"

        def next_logits(x_1T: Tensor) -> Tensor:
            nonlocal known_1T, past
            if past is None or known_1T.shape[1] + 1 != x_1T.shape[1]:
                known_1T, past = x_1T[:, :0], None
            answer = self.model(x_1T[:, known_1T.shape[1] :], use_cache=True, **{cache: past})
            known_1T, past = x_1T, answer.get(cache)
            return answer.logits[0, -1]

        return next_logits

    def matrices(self) -> list[nn.Parameter]:
        """GPT-2's linear layers are of a class of their own."""
        head = self.model.get_output_embeddings()
        return [weight for weight in self.decayed() if weight.ndim == 2 and weight is not getattr(head, "weight", None)]


def _one_sequence_a_row() -> AbstractContextManager[object]:
    """With no mask and no cache, transformers would wait for the GPU to learn whether a row packs several."""
    return mock.patch.object(masking_utils, "find_packed_sequence_indices", lambda position_ids: None)  # noqa: PT008


def _published(options: _Options) -> dict[str, Any]:
    """Without the fields that could name code, or that say only how it was saved."""
    assert options.name
    if (path := published_file(options.name, "config.json", options.revision)) is None:
        raise UserError(f"model.options.name: {options.name} has no config.json, or the hub can't be reached.")
    fields = read_json(path)
    if fields.get("quantization_config"):
        raise UserError(f"model.options.name: {options.name} is quantized. Name a model with plain weights.")
    return _plain(fields)


def _plain(fields: dict[str, Any]) -> dict[str, Any]:
    dropped = "auto_map", "custom_pipelines", "transformers_version", "torch_dtype", "dtype"
    return {
        name: _plain(value) if isinstance(value, dict) else value
        for name, value in fields.items()
        if not (name.startswith("_") or name.endswith("_implementation") or name in dropped)
    }


def _config(published: dict[str, Any], options: _Options, data: RowFormat) -> Any:
    changes = dict(options.config)
    kernel = changes.pop("attn_implementation", None)
    if kernel not in (None, *_KERNELS) or changes != _plain(changes):
        kernels = " or ".join(_KERNELS)
        raise UserError(f"model.options.config may name no code or type. Its attn_implementation is {kernels}.")
    kind = changes.pop("model_type", None) or published.get("model_type")
    if kind is None and not published:
        raise UserError("model.kind: hf needs model.options.name, or a model_type in model.options.config.")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise UserError(
            f"transformers {transformers.__version__} has no model_type {kind!r:.60}, and cm6 runs no code that "
            "comes with a model. Upgrade transformers, or write a task of your own."
        )
    form = transformers.CONFIG_MAPPING[kind]
    fields = ({} if published else {"vocab_size": data.vocabulary}) | published
    if not (published and options.pretrained):
        fields |= dict.fromkeys(("bos_token_id", "eos_token_id"), data.tokenizer and data.tokenizer.end_token)
        fields["pad_token_id"] = None  # Its embedding would never learn.
    fields |= {form.attribute_map.get(name, name): value for name, value in changes.items()}
    try:
        config, plain = form.from_dict(fields, attn_implementation=kernel), form.from_dict(dict(published))
    except Exception as error:  # Its checks raise types of their own.
        raise UserError(f"The model's config is refused by transformers: {_first_lines(error)}") from error
    if unknown := [name for name in changes if not hasattr(plain, name)]:
        raise UserError(f"model.options.config: {kind} has no {unknown[0]!r}. It has: {', '.join(plain.to_dict())}.")
    return config


def _check_sizes(config: Any, data: RowFormat) -> None:
    if data.classes > config.vocab_size:
        raise UserError(
            f"The tokenizer has {data.classes:,} tokens, and the model's vocabulary {config.vocab_size:,}. "
            "Prepare the text with the model's tokenizer, or from the seed, raise vocab_size in model.options.config."
        )
    places = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if places and 0 < places < data.inputs:
        raise UserError(
            f"The curriculum's block size is {data.inputs:,}, and the model takes {places:,} tokens at most. "
            "Prepare it with a lower --block-size."
        )


def _check_tokenizer(options: _Options, config: Any, data: RowFormat) -> None:
    """Of tokens that came with no text, nothing is known. A model with no tokenizer tells only how a text ends."""
    assert options.name
    fits = not data.alphabet
    own = published_file(options.name, TOKENIZER, options.revision)
    if own and data.alphabet:
        fits = read_tokenizer(own).get_vocab() == Characters(data.alphabet).tokens
    elif own and data.tokenizer:
        fits = pieces_sha256(read_tokenizer(own)) == data.tokenizer.pieces_sha256
    elif data.tokenizer and (ends := getattr(config, "eos_token_id", None)) is not None:
        fits = data.tokenizer.end_token in (ends if isinstance(ends, list) else [ends])
    if not fits:
        raise UserError(
            f"The curriculum's tokenizer is not the one that {options.name} was trained with. "
            "Run `cm6 prepare text` with the model's, or set model.options.pretrained=false."
        )


def _model(config: Any, options: _Options, pretrained: bool) -> Any:
    auto: Any = transformers.AutoModelForCausalLM
    common = {"dtype": torch.float32, "trust_remote_code": False}
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UserError(f"model.kind: hf takes a causal language model, and {config.model_type} is none.")
    transformers.logging.disable_progress_bar()  # Each process would draw one, into a log.
    try:
        if pretrained:
            model, loading = auto.from_pretrained(
                options.name,
                config=config,
                revision=options.revision,
                output_loading_info=True,
                use_kernels=False,
                **common,
            )
            if missing := sorted(loading["missing_keys"]):
                raise UserError(f"{options.name} has no weights for {missing[0]}. Name a whole causal language model.")
            for weight in model.parameters():
                weight.data = weight.data.clone()  # They may be mapped from the file, at any alignment.
        else:
            model = auto.from_config(config, **common)
        if options.gradient_checkpointing:
            enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
            enable({"use_reentrant": False})
        _check_causal(model)
    except (UserError, MemoryError):
        raise
    except Exception as error:
        name = options.name or config.model_type
        raise UserError(f"transformers can't build or run {name}: {_first_lines(error)}") from error
    return model


@torch.no_grad()
def _check_causal(model: Any) -> None:
    """`transformers` also builds encoders such as BERT for this, which would read their targets."""
    first, second = (model.eval()(torch.tensor([[0, last]]), use_cache=False).logits[0, 0] for last in (0, 1))
    if not torch.allclose(first, second, rtol=1e-4, atol=1e-5):
        raise UserError(f"{type(model).__name__} sees later tokens, so it is no causal model. Name one that is.")


def _first_lines(error: Exception) -> str:
    return printable(" ".join(str(error).split()))[:400]
