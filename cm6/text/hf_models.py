"""Builds a causal language model as transformers would, with LoRA if it is wanted, and with no code from elsewhere."""

import inspect
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import Json, JsonValue

from cm6.config.settings import Section
from cm6.data.manifest import TOKENIZER, RowFormat
from cm6.errors import UserError, needing_extra
from cm6.files import read_json
from cm6.store.identity import describe, differences
from cm6.task import BUILDING
from cm6.text.codec import Characters
from cm6.text.published import in_a_line, published_file, published_tokenizer
from cm6.text.subwords import pieces_sha256, read_tokenizer

# transformers would otherwise run kernels from the hub and from these packages, which know no deterministic mode.
os.environ["USE_HUB_KERNELS"] = "NO"
_KERNEL_PACKAGES = "mamba_ssm", "causal_conv1d", "fla"
for _name in _KERNEL_PACKAGES:
    sys.modules.setdefault(_name, None)  # type: ignore[arg-type]

with needing_extra("hf"):
    import transformers

_KERNELS = "eager", "sdpa"  # Any other name may be that of code on the hub.


class Options(Section):
    name: str | None = None
    revision: str | None = None
    pretrained: bool = True
    config: dict[str, JsonValue] = {}  # noqa: RUF012
    lora: dict[str, JsonValue] | None = None
    gradient_checkpointing: bool = False
    published: Json[dict[str, Any]] | None = None  # the config.json that a name once gave

    @property
    def loads_weights(self) -> bool:
        return bool(self.name) and self.pretrained


def published_config(options: Options) -> dict[str, Any]:
    """A trained model is built with the config that its run began with, whatever has become of the file since."""
    if options.published is None:
        return current_config(options.name, options.revision) if options.name else {}
    path = published_file(options.name, "config.json", options.revision) if options.name else None
    if path and (edited := differences(options.published, _plain(read_json(path)))):
        changes = describe(edited, "in the run", "there")
        print(
            f"cm6: note: {path} has changed since training, so the version that the run stored is used: {changes}.",
            file=sys.stderr,
        )
    return options.published


def current_config(name: str, revision: str | None) -> dict[str, Any]:
    """Without the fields that could name code, or that say only how it was saved."""
    if (path := published_file(name, "config.json", revision)) is None:
        raise UserError(f"model.options.name: {name} has no config.json, or the hub can't be reached.")
    if (fields := read_json(path)).get("quantization_config"):
        raise UserError(f"model.options.name: {name} is quantized. Name a model with unquantized weights.")
    return _plain(fields)


def config_changes(config: Any, name: str, revision: str | None) -> dict[str, tuple[Any, Any]]:
    """Where a model's config differs from the one that `from_pretrained` would now give for that name."""
    theirs = _config(current_config(name, revision), Options(), None)
    if type(theirs) is not type(config):  # Of a model that also sees images, only the part for text is built.
        theirs = theirs.get_text_config()
    own, published = (_plain(json.loads(one.to_json_string(use_diff=False))) for one in (config, theirs))
    return differences(own, published)


def parameter_count(published: str) -> int:
    """Of a pretrained model, by its config in JSON."""
    with torch.device("meta"):
        return _from_the_seed(_config(json.loads(published), Options(), None), torch.float32).num_parameters()


def _plain(fields: dict[str, Any]) -> dict[str, Any]:
    """`__float__` is how transformers writes an infinity."""
    dropped = "auto_map", "custom_pipelines", "transformers_version", "torch_dtype", "dtype", "configuration_files"
    return {
        name: _plain(value) if isinstance(value, dict) else value
        for name, value in fields.items()
        if name == "__float__" or not (name.startswith("_") or name.endswith("_implementation") or name in dropped)
    }


def build_model(published: dict[str, Any], options: Options, data: RowFormat | None) -> Any:
    """`data` is None for rows that are no tokens of cm6's, of which nothing can be checked."""
    config = _config(published, options, data)
    vocabulary = None  # the size that the embeddings are to grow to, if any
    if data:
        is_pretrained = bool(published) and options.pretrained
        # A model that is built again for its trained weights passed this at its launch.
        knows_the_tokens = not options.loads_weights or _check_tokenizer(options, config.get_text_config(), data)
        vocabulary = _check_sizes(config.get_text_config(), data, may_grow=is_pretrained and knows_the_tokens)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UserError(f"model.kind: hf takes a causal language model, and {config.model_type} is not one.")
    is_sketch = BUILDING.get() == "sketch"
    transformers.logging.disable_progress_bar()  # Each process would draw one, into a log.
    try:
        loads = options.loads_weights and not is_sketch
        model = _loaded(config, options) if loads else _from_the_seed(config, _stored_type(options))
        if vocabulary:
            _grow(model, vocabulary, fill=loads)
        if options.gradient_checkpointing:
            enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
            enable({"use_reentrant": False})
        _check_kernels(model)
        if not is_sketch:
            _check_causal(model)
    except (UserError, MemoryError):
        raise
    except Exception as error:
        name = options.name or config.model_type
        raise UserError(f"transformers can't build or run {name}: {in_a_line(error)}") from error
    if options.lora is None:
        return model
    from cm6.text.lora import with_lora

    model = with_lora(model, options.lora, is_trained=options.published is not None)
    if vocabulary:
        _check_new_tokens_learn(model)
    return model


def _config(published: dict[str, Any], options: Options, data: RowFormat | None) -> Any:
    changes = dict(options.config)
    kernel = changes.pop("attn_implementation", None)
    if kernel not in (None, *_KERNELS) or changes != _plain(changes):
        kernels = " or ".join(_KERNELS)
        raise UserError(
            f"model.options.config may not name code or a dtype, and its attn_implementation must be {kernels}."
        )
    kind = changes.pop("model_type", None) or published.get("model_type")
    if kind is None and not published:
        raise UserError("model.kind: hf needs model.options.name, or a model_type in model.options.config.")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise UserError(
            f"transformers {transformers.__version__} has no model_type {kind!r:.60}, and cm6 runs no code that "
            "comes with a model. Upgrade transformers, or write a task of your own."
        )
    fields = ({"vocab_size": data.vocabulary} if data and not published else {}) | published
    if data and not (published and options.pretrained):
        start, end = (data.tokenizer.start_token, data.tokenizer.end_token) if data.tokenizer else (None, None)
        fields |= {"bos_token_id": end if start is None else start, "eos_token_id": end}
        fields["pad_token_id"] = None  # Its embedding would never learn.
    names = transformers.CONFIG_MAPPING[kind].attribute_map
    config = _auto_config(kind, fields | {names.get(name, name): value for name, value in changes.items()}, kernel)
    plain = _auto_config(config.model_type, published, None)
    if unknown := [name for name in changes if not hasattr(plain, name)]:
        raise UserError(f"model.options.config: {kind} has no {unknown[0]!r}. It has: {', '.join(plain.to_dict())}.")
    return config


def _auto_config(kind: str, fields: dict[str, Any], kernel: Any) -> Any:
    """AutoConfig reads only files. It may choose another class than the one that `kind` names."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(fields | {"model_type": kind}))
        try:
            config = transformers.AutoConfig.from_pretrained(
                folder, trust_remote_code=False, attn_implementation=kernel
            )
        except Exception as error:  # Its checks raise types of their own.
            raise UserError(f"The model's config is refused by transformers: {in_a_line(error)}") from error
    config.name_or_path = ""
    return config


def longest_of(config: Any) -> int | None:
    """The most tokens that the model takes, if there is a limit."""
    places = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    return places if places and places > 0 else None


def _check_sizes(config: Any, data: RowFormat, may_grow: bool) -> int | None:
    """The size that the model's vocabulary must grow to, if the text has tokens that were added to its tokenizer."""
    largest = data.tokenizer and data.tokenizer.largest_token
    needed = largest + 1 if largest else data.classes
    lacks_tokens = needed > config.vocab_size
    if lacks_tokens and not (may_grow and data.tokenizer):
        raise UserError(
            f"The text needs a vocabulary of {needed:,}, and the model's is {config.vocab_size:,}. "
            "Prepare the text with the model's tokenizer, or, if you train from scratch, raise vocab_size in "
            "model.options.config."
        )
    if (places := longest_of(config)) and places < data.inputs:
        raise UserError(
            f"The curriculum's block size is {data.inputs:,}, and the model takes {places:,} tokens at most. "
            "Prepare it with a lower --block-size."
        )
    return data.classes if lacks_tokens else None


def _check_tokenizer(options: Options, config: Any, data: RowFormat) -> bool:
    """True if the model's own tokenizer could be compared.

    Of tokens that came with no text, nothing is known. A model with no tokenizer tells only how a text ends.
    """
    assert options.name
    fits = not data.alphabet
    own = published_tokenizer(options.name, options.revision) if data.alphabet or data.tokenizer else None
    if own is not None and data.alphabet:
        fits = own.get_vocab() == Characters(data.alphabet).tokens
    elif own is not None and data.tokenizer:
        file = published_file(options.name, TOKENIZER, options.revision)
        forms = own.backend_tokenizer, *([read_tokenizer(file)] if file else [])
        fits = any(pieces_sha256(form) == data.tokenizer.pieces_sha256 for form in forms)
    elif data.tokenizer and (ends := getattr(config, "eos_token_id", None)) is not None:
        fits = data.tokenizer.end_token in (ends if isinstance(ends, list) else [ends])
    if not fits:
        raise UserError(
            f"The curriculum's tokenizer is not the one that {options.name} was trained with. "
            "Run `cm6 prepare` with the model's tokenizer, or set model.options.pretrained=false."
        )
    return own is not None


@torch.no_grad()
def _grow(model: Any, vocabulary: int, fill: bool) -> None:
    """A new token begins as the mean of the others, which hardly changes what the model predicts.

    NumPy adds the rows in order, so the mean has the same bytes on any machine, as a hash of frozen weights needs.
    """
    known = len(model.get_input_embeddings().weight)
    model.resize_token_embeddings(vocabulary, mean_resizing=False)
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    for table in {table for layer in layers for table in layer.parameters()} if fill else ():
        table[known:] = torch.tensor(table[:known].detach().float().numpy().mean(0, np.float64))


def _check_new_tokens_learn(model: Any) -> None:
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    if not all(any(weight.requires_grad for weight in layer.parameters()) for layer in layers):
        names = [name.rpartition(".")[2] for name, module in model.named_modules() if module in layers]
        raise UserError(
            "The text has tokens that were added to the model's tokenizer, and this LoRA would never train them. "
            f"Set model.options.lora.modules_to_save=[{', '.join(names)}]."
        )


def _from_the_seed(config: Any, dtype: torch.dtype) -> Any:
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)


def _stored_type(options: Options) -> torch.dtype:
    """That the weights will have, by the published config."""
    frozen = options.name and options.pretrained and options.lora is not None
    path = published_file(options.name or "", "config.json", options.revision) if frozen else None
    return torch.bfloat16 if path and "bfloat16" in read_json(path).values() else torch.float32


def _loaded(config: Any, options: Options) -> Any:
    """Frozen weights stay in bf16. In fp16, the gradients that pass through them would round to 0."""
    assert options.name
    auto: Any = transformers.AutoModelForCausalLM
    sharded = BUILDING.get() == "sharded"  # Then they stay mapped from their file, until each block has its turn.
    model, loading = auto.from_pretrained(
        os.path.expanduser(options.name),  # noqa: PTH111 (it may be a name on the hub)
        config=config,
        revision=options.revision,
        dtype=torch.float32 if options.lora is None and not sharded else "auto",
        output_loading_info=True,
        use_kernels=False,
        trust_remote_code=False,
    )
    if missing := sorted(loading["missing_keys"]):
        raise UserError(f"{options.name} has no weights for {missing[0]}. Name a whole causal language model.")
    for weight in model.parameters():  # They may be mapped from the file, at any alignment.
        dtype = torch.float32 if weight.dtype == torch.float16 else weight.dtype
        weight.data = weight.data.to(dtype, copy=not sharded)
    return model


def _check_kernels(model: Any) -> None:
    for name in (name for name in _KERNEL_PACKAGES if sys.modules.get(name)):
        if f'"{name}"' in inspect.getsource(sys.modules[type(model).__module__]):
            raise UserError(f"This model would use {name}, which is not deterministic. Import cm6.text.hf before it.")


@torch.no_grad()
def _check_causal(model: Any) -> None:
    """`transformers` also builds encoders such as BERT for this, which would read their targets."""
    first, second = (model.eval()(torch.tensor([[0, last]]), use_cache=False).logits[0, 0] for last in (0, 1))
    rounding = 1e-5 if model.dtype == torch.float32 else 0.02 * first.abs().max().item()
    if not torch.allclose(first, second, rtol=1e-4, atol=rounding):
        raise UserError(f"{type(model).__name__} sees later tokens, so it is not a causal model. Name one that is.")
