"""`cm6 export --format hf`: a folder that `transformers` opens, from an `hf` model or from cm6's own GPT."""

import re
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cm6.config.loading import load_config
from cm6.config.settings import Shape
from cm6.data.manifest import SCHEDULE, TOKENIZER, RowFormat
from cm6.data.passes import content_of
from cm6.errors import UserError, needing_extra
from cm6.files import json_text
from cm6.store.folder import CONVERTED_RECORD, RunFolder, home_of
from cm6.store.record import lineage, pretrained_sha256
from cm6.store.weights import Weights, beside, load_weights, tokenizer_home, write_export
from cm6.text.codec import Characters, Codec, Numbers
from cm6.text.windows import codec_in
from cm6.train.tasks import build_task, load_tensors

_GPT2_NAMES = {"attention_norm": "ln_1", "mlp_norm": "ln_2"}
_GPT2_NAMES |= {"attention.qkv": "attn.c_attn", "attention.out": "attn.c_proj", "up": "mlp.c_fc", "down": "mlp.c_proj"}


def export_hf(model: Path, out: Path | None = None, data: Path | None = None) -> dict[str, Any]:
    weights, out = load_weights(model), out or beside(model, "hf")
    tensors, config = converted(weights)
    files = {"config.json": config, "README.md": _card(weights)}
    if not isinstance(codec := codec_in(tokenizer_home(weights, data), weights.rows), Numbers):
        files |= _tokenizer_files(codec)
    report = write_export(weights, out, {name: text.encode() for name, text in files.items()}, tensors)
    if weights.rows.tokenizer and weights.config.model.kind == "hf":
        _warn_of_another_tokenizer(out, codec)
    return report


def _warn_of_another_tokenizer(out: Path, codec: Codec) -> None:
    """For some types of model, such as qwen2, AutoTokenizer puts that type's rules in the place of the file's."""
    from transformers import AutoTokenizer

    probe = "It's 1234567,  cafe\u0301!\n\n\tOK?"
    if AutoTokenizer.from_pretrained(out, trust_remote_code=False).encode(probe) != codec.encode(probe, ""):
        print(
            "cm6: WARNING: for this type of model, AutoTokenizer and pipeline encode a text otherwise than training "
            "did. Load the tokenizer with PreTrainedTokenizerFast.from_pretrained.",
            file=sys.stderr,
        )


def converted(weights: Weights) -> tuple[dict[str, Tensor], str]:
    """The tensors by the names of `transformers`, and the text of config.json."""
    settings = weights.config.model
    if settings.kind == "hf":
        load_tensors(task := build_task(weights.config.model, weights.rows, seed=0), weights.tensors)
        model: Any = task.model
        model.config.architectures = [type(model).__name__]
        # A tied weight is stored under its first name alone.
        by_place = {tensor.data_ptr(): (name, tensor) for name, tensor in reversed(model.state_dict().items())}
        return dict(by_place.values()), model.config.to_json_string()
    if settings.kind != "causal" or not isinstance(settings, Shape) or settings.loops or not weights.rows.block_size:
        raise UserError("--format hf is for models of token windows: model.kind hf, or causal with no model.loops.")
    return _as_gpt2(weights.tensors), json_text(_gpt2_config(settings, weights.rows))


def _as_gpt2(own: dict[str, Tensor]) -> dict[str, Tensor]:
    tensors = {"transformer.wte.weight": own["tokens.weight"], "transformer.wpe.weight": own["slots"]}
    for name, tensor in own.items():
        if found := re.fullmatch(r"trunk\.blocks\.(\d+)\.(.+)\.(weight|bias)", name):
            layer = f"transformer.h.{found[1]}.{_GPT2_NAMES[found[2]]}"
            tensors[f"{layer}.{found[3]}"] = tensor.t()
            if tensor.ndim == 2:
                tensors[f"{layer}.bias"] = torch.zeros(len(tensor))
    # GPT-2's head has no bias. But a normalized vector sums to 0, so the head's rows can lose their means, and then
    # carry their biases as new means, which a constant 1 from the norm brings out.
    gain, shift, head, bias = (
        own[name].numpy().astype(np.float64)
        for name in ("trunk.norm.weight", "trunk.norm.bias", "head.weight", "head.bias")
    )
    scaled, offsets = head * gain, (head * shift).sum(1) + bias
    tensors["lm_head.weight"] = torch.from_numpy(scaled + ((offsets - scaled.sum(1)) / len(gain))[:, None]).float()
    return tensors | {f"transformer.ln_f.{name}": torch.ones(len(gain)) for name in ("weight", "bias")}


def _gpt2_config(shape: Shape, rows: RowFormat) -> dict[str, Any]:
    return {
        **{"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "tie_word_embeddings": False},
        **{"vocab_size": rows.classes, "n_positions": rows.inputs, "n_embd": shape.width, "n_layer": shape.layers},
        **{"n_head": shape.heads, "n_inner": shape.mlp_ratio * shape.width, "activation_function": "gelu"},
        **{"resid_pdrop": shape.dropout, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
        **dict.fromkeys(("bos_token_id", "eos_token_id"), rows.tokenizer and rows.tokenizer.end_token),
    }


def _tokenizer_files(codec: Codec) -> dict[str, str]:
    """As in training, they put no token before or after a text."""
    with needing_extra("text"):
        from tokenizers import Tokenizer, decoders, models

        from cm6.text.subwords import Subwords
    settings: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    settings |= {"model_input_names": ["input_ids", "attention_mask"], "split_special_tokens": True}
    if isinstance(codec, Subwords):
        tokenizer = codec.tokenizer
        settings["eos_token"] = tokenizer.id_to_token(codec.opening)
    else:
        assert isinstance(codec, Characters)
        tokenizer = Tokenizer(models.BPE(codec.tokens, []))
        tokenizer.decoder = decoders.Fuse()
    return {TOKENIZER: tokenizer.to_str(), "tokenizer_config.json": json_text(settings)}


def _card(weights: Weights) -> str:
    identity, ancestors = weights.identity, lineage(weights.path, weights.identity)
    files, start = identity["curriculum"]["sha256"], pretrained_sha256(identity, ancestors)
    hashes = {
        "The run's weights at this step": weights.sha256,
        "The pretrained weights that it began from": start,
        "Its parent's weights": identity["train"]["init_from"],
        "The schedule": files[SCHEDULE],
        "The curriculum's content": content_of(files),
        "The curriculum's tokenizer": weights.rows.tokenizer and weights.rows.tokenizer.sha256,
        "The list of withheld states": identity["train"].get("without"),
    }
    base = _hub_name(weights) if start and not ancestors else None
    return "\n".join(
        [
            *("---", "library_name: transformers", "pipeline_tag: text-generation"),
            *([f'base_model: "{base}"'] if base else []),
            *("---", "", "# A language model trained with cm6", ""),
            f"These are the weights after step {weights.step:,}, from seed {identity['train']['seed']}."
            + " cm6 can't say what the pretrained model had seen before." * bool(start),
            *("", "| What | SHA-256 |", "|---|---|"),
            *(f"| {what} | `{sha256}` |" for what, sha256 in hashes.items() if sha256),
            *("", f"`{CONVERTED_RECORD}` has the run's settings and the hash of each file. With the run and its data,"),
            "`cm6 verify RUN --export DIR` checks the chain from the seed to this folder.\n",
        ]
    )


def _hub_name(weights: Weights) -> str | None:
    config = RunFolder(home_of(weights.path)).config
    name = load_config(config).model.options.get("name") if config.is_file() else None
    return name if isinstance(name, str) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) else None
