"""`cm6 export --format hf`: a folder that `transformers` opens, from an `hf` model or from cm6's own GPT."""

import json
import re
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from cm6.config.settings import Shape
from cm6.data.manifest import SCHEDULE, TOKENIZER, TOKENIZER_CONFIG, RowFormat
from cm6.data.passes import content_of
from cm6.errors import UserError, needing_extra
from cm6.files import json_text, read_json
from cm6.model.trained import Trained
from cm6.store.export import Comparison, beside, write_export
from cm6.store.folder import ADAPTER_WEIGHTS, CONVERTED_RECORD
from cm6.store.identity import describe
from cm6.store.lineage import lineage, pretrained_sha256
from cm6.store.results import final_state_sha256
from cm6.store.weights import LEAVES_THE_LOGITS, Weights
from cm6.text.chat import Chat
from cm6.text.codec import Characters, Codec, Numbers
from cm6.text.hf_models import config_changes
from cm6.text.hf_probe import ADAPTER_CONFIG, Probe
from cm6.text.language import Language
from cm6.text.published import is_gone, published_file, published_tokenizer, tokenizer_files
from cm6.text.sequences import LAYOUT

with needing_extra("text"):
    from transformers.core_model_loading import revert_weight_conversion
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

Converted = tuple[dict[str, Tensor], dict[str, bytes]]  # the tensors by the names of transformers or peft, and configs

_GENERATION = "generation_config.json"
_SPECIAL_IDS = "bos_token_id", "eos_token_id", "pad_token_id"
_GPT2_NAMES = {"attention_norm": "ln_1", "mlp_norm": "ln_2"}
_GPT2_NAMES |= {"attention.qkv": "attn.c_attn", "attention.out": "attn.c_proj", "up": "mlp.c_fc", "down": "mlp.c_proj"}


def export_hf(trained: Trained, out: Path | None = None, adapter: bool = False) -> dict[str, Any]:
    weights, language = trained.weights, Language(trained)
    task = _convertible(trained, adapter)
    probe = Probe.of(task)  # Converting uses the task up.
    tensors, files = _converted(task, weights, adapter)
    del task
    files["README.md"] = _card(weights, language.base.get("name"), adapter).encode()
    if language.tokenizer is not None:
        files |= tokenizer_files(language.tokenizer)
        _check_tokenizer(files, language.codec)
    files[_GENERATION] = json_text(_generation(language, json.loads(files["config.json"]))).encode()
    if adapter:  # transformers would take the folder for a whole model.
        del files["config.json"]

    def compare(folder: Path) -> Comparison:
        tensors.clear()  # They are written, and the loaded model needs their memory.
        return probe.compare(folder, adapter)

    out = out or beside(trained.model, "adapter" if adapter else "hf")
    return write_export(weights, out, files, tensors, adapter, compare)


def _check_tokenizer(files: dict[str, bytes], codec: Codec) -> None:
    """For some types of model, such as qwen2, AutoTokenizer puts that type's rules in the place of the file's."""
    probe = "It's 1234567,  cafe\u0301!\n\n\tOK? " if not isinstance(codec, Characters | Numbers) else ""
    with tempfile.TemporaryDirectory() as folder:
        for name in ("config.json", TOKENIZER, TOKENIZER_CONFIG):
            Path(folder, name).write_bytes(files[name])
        if published_tokenizer(folder).encode(probe, add_special_tokens=False) != codec.encode(probe, ""):
            raise UserError(
                "For this type of model, AutoTokenizer would encode text differently than training did. Train with "
                "that type's own tokenizer, or export without --format hf."
            )


def _generation(language: Language, config: dict[str, Any]) -> dict[str, Any]:
    """The published settings. It also stops where training has ended its documents and turns."""
    base, rows = language.base, language.trained.weights.rows
    settings = {name: config[name] for name in _SPECIAL_IDS if config.get(name) is not None}
    if base and is_gone(base["name"]):
        print(
            f"cm6: note: {base['name']} can no longer be found, so the export lacks its {_GENERATION}.", file=sys.stderr
        )
    elif base and (path := published_file(file=_GENERATION, **base)):
        settings = read_json(path)
    given, learned = (
        np.ravel(settings.get("eos_token_id", [])).tolist(),
        [rows.tokenizer.end_token] if rows.tokenizer else [],
    )
    if rows.layout == LAYOUT and language.tokenizer.chat_template:
        with suppress(UserError):  # Then it has trained on documents alone.
            learned += Chat(language.tokenizer).closers.values()
    stops = list(dict.fromkeys(token for token in given + learned if token is not None))
    return settings if stops == given else settings | {"eos_token_id": stops, "_from_model_config": False}


def holds(stored: dict[str, Tensor], trained: Trained, adapter: bool) -> bool:
    """Are these the model's tensors? transformers loads them by the names that it saves, and by those in memory."""
    task, sha256 = _convertible(trained, adapter), final_state_sha256(stored)
    if adapter or isinstance(trained.weights.config.model, Shape):
        return sha256 == final_state_sha256(_converted(task, trained.weights, adapter)[0])
    model = _whole(task)
    by_place = {tensor.data_ptr(): (name, tensor) for name, tensor in reversed(model.state_dict().items())}
    in_memory = dict(by_place.values())  # A tied weight has its first name alone.
    return sha256 == final_state_sha256(_as_saved(model)) or sha256 == final_state_sha256(in_memory)


def _convertible(trained: Trained, adapter: bool) -> Any:
    settings = trained.weights.config.model
    is_a_gpt2 = settings.kind == "causal" and trained.weights.rows.block_size and not getattr(settings, "loops", None)
    task: Any = trained.built() if is_a_gpt2 or not isinstance(settings, Shape) else None
    if not (is_a_gpt2 or hasattr(task, "inner")):
        raise UserError(
            "--format hf can export only model.kind=hf, a task that derives from it, or model.kind=causal trained on "
            "text with no model.loops. Export without --format hf."
        )
    if adapter and not task.reloaded:
        raise UserError("--adapter is for a run with model.options.lora on a pretrained model. Leave --adapter out.")
    return task


def _converted(task: Any, weights: Weights, adapter: bool) -> Converted:
    if isinstance(shape := weights.config.model, Shape):
        return _as_gpt2(weights.tensors), {"config.json": json_text(_gpt2_config(shape, weights.rows)).encode()}
    if adapter:
        tensors, files = _as_adapter(task, weights.base.get("revision"))
        return tensors, files | _config_file(task.inner)
    model = _whole(task)
    return _as_saved(model), _config_file(model)


def _whole(task: Any) -> Any:
    if task.model is task.inner:
        return task.model
    from cm6.text.lora import merged

    return merged(task.model)


def _config_file(model: Any) -> dict[str, bytes]:
    model.config.architectures, model.config.dtype = [type(model).__name__], torch.float32
    return {"config.json": model.config.to_json_string().encode()}


def _as_saved(model: Any) -> dict[str, Tensor]:
    """What `save_pretrained` would write. Other programs know only those names, and each expert's weights apart."""
    unsaved = model._keys_to_ignore_on_save or ()
    tensors = {name: tensor for name, tensor in model.state_dict().items() if name not in unsaved}
    return revert_weight_conversion(model, remove_tied_weights_from_state_dict(tensors, model))


def _as_adapter(task: Any, revision: str | None) -> Converted:
    """An adapter has no config for its model: peft builds that from the published one."""
    from cm6.text.lora import as_plain_lora

    name, config = task.model.active_peft_config.base_model_name_or_path, task.inner.config
    changes = config_changes(config, name, revision)
    has_grown = bool(changes.pop("vocab_size", None))
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "default":
        changes.pop("max_position_embeddings", None)  # It is then only a limit.
    if changes := {field: pair for field, pair in changes.items() if not LEAVES_THE_LOGITS.search(field)}:
        listed = describe(changes, "in the run", f"in {name}")
        raise UserError(
            f"peft would put the adapter on a different model from the one that was trained: {listed}. "
            "An adapter can't carry such a change, so export the merged model, without --adapter."
        )
    with tempfile.TemporaryDirectory() as folder:
        as_plain_lora(task.model).save_pretrained(folder, save_embedding_layers=has_grown)
        tensors = safetensors.torch.load(Path(folder, ADAPTER_WEIGHTS).read_bytes())
        fields = read_json(Path(folder, ADAPTER_CONFIG)) | {"revision": revision}
    # With save_embedding_layers, peft writes those of modules_to_save twice, and warns of the second when it loads.
    tensors = {key: tensor for key, tensor in tensors.items() if ".modules_to_save." not in key}
    if isinstance(fields["target_modules"], list):
        fields["target_modules"].sort()
    return tensors, {ADAPTER_CONFIG: json_text(fields).encode()}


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
    start, end = (rows.tokenizer.start_token, rows.tokenizer.end_token) if rows.tokenizer else (None, None)
    return {
        **{"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "tie_word_embeddings": False},
        **{"vocab_size": rows.classes, "n_positions": rows.inputs, "n_embd": shape.width, "n_layer": shape.layers},
        **{"n_head": shape.heads, "n_inner": shape.mlp_ratio * shape.width, "activation_function": "gelu"},
        **{"resid_pdrop": shape.dropout, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
        **{"bos_token_id": end if start is None else start, "eos_token_id": end},
    }


def _card(weights: Weights, name: str | None, adapter: bool) -> str:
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
    base = name if name and not ancestors and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) else None
    return "\n".join(
        [
            *("---", f"library_name: {'peft' if adapter else 'transformers'}", "pipeline_tag: text-generation"),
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
