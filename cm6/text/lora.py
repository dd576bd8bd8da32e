"""LoRA with peft: puts it on a model of transformers, and merges it into one."""

import math
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional

from cm6.errors import UserError, needing_extra
from cm6.task import BUILDING
from cm6.text.published import in_a_line

with needing_extra("hf"):
    import peft
    from peft.tuners.lora import Linear, LoraLayer
    from peft.tuners.tuners_utils import BaseTunerLayer

_ADAPTER = "default"
_NOT_FOR_LORA = "megatron_config", "megatron_core", "auto_mapping", "alora_invocation_tokens", "layer_replication"
_PLAIN_STARTS = True, False, "gaussian", "orthogonal"
_STARTS_FROM_WEIGHTS = re.compile(r"pissa(_niter_\d+)?|olora")
_OF_PEFTS_WARNINGS = (
    "fan_in_fan_out is set",  # which peft mends itself, for GPT-2
    "Model (has|with) `tie_word_embeddings=True`",  # `merged` unties them.
    "Input and output embeddings are no longer tied",
)


def with_lora(model: Any, keywords: dict[str, Any], is_trained: bool) -> Any:
    """If the model `is_trained`, stored weights are about to replace the adapter's first ones."""
    is_sketch = BUILDING.get() == "sketch"
    known = set(peft.LoraConfig.__dataclass_fields__) - set(_NOT_FOR_LORA)
    if wrong := sorted(set(keywords) - known):
        raise UserError(f"model.options.lora takes no {wrong[0]!r}. See peft's LoraConfig, such as r and lora_alpha.")
    start = keywords.get("init_lora_weights", True)
    from_weights = isinstance(start, str) and bool(_STARTS_FROM_WEIGHTS.fullmatch(start))
    if not (from_weights or start in _PLAIN_STARTS):
        raise UserError(
            f"model.options.lora: init_lora_weights can't be {start!r:.40}. "
            "It takes true, false, gaussian, orthogonal, olora, pissa and pissa_niter_N."
        )
    keywords = {"task_type": "CAUSAL_LM", "target_modules": "all-linear"} | keywords
    keywords |= {"init_lora_weights": True} if from_weights else {}
    try:
        with _quietly(), _moving_nothing() if is_sketch else nullcontext():
            model = peft.get_peft_model(model, peft.LoraConfig(**keywords))
        # With ensure_weight_tying, two adapters may share memory here that had their own where they were trained.
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight.data = weight.data.to(torch.float32, copy=is_trained)
        if from_weights:
            _start_from_the_weights(model, start, needs_values=not (is_trained or is_sketch))
    except (UserError, MemoryError):
        raise
    except Exception as error:  # It raises many types.
        raise UserError(f"model.options.lora is refused by peft: {in_a_line(error)}") from error
    return model


def _moving_nothing() -> Any:
    """peft moves each new layer to where it is already, and `Module.to` fails on weights that have no values."""
    return mock.patch.object(nn.Module, "to", lambda module, *_, **__: module)


@contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        for opening in _OF_PEFTS_WARNINGS:
            warnings.filterwarnings("ignore", opening)
        yield


class Start(nn.Module):
    """The first values of an adapter that begins as a part of the frozen weight, as with PiSSA.

    peft takes that part out of the weight. Here the layer's output loses it instead, which is the same function. So
    the weight stays the published one, and no later command has to repeat a decomposition bit for bit.
    """

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.down = nn.Parameter(layer.lora_A[_ADAPTER].weight.detach().clone(), requires_grad=False)
        self.up = nn.Parameter(layer.lora_B[_ADAPTER].weight.detach().clone(), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(functional.linear(x, self.down), self.up)


def _without_the_start(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    if layer.disable_adapters or not hasattr(layer, "lora_start"):
        return output
    x = inputs[0].float() if layer.cast_input_dtype_enabled else inputs[0]
    return (output - layer.scaling[_ADAPTER] * layer.lora_start(x)).to(output.dtype)


def _start_from_the_weights(model: Any, start: str, needs_values: bool) -> None:
    for layer in [module for module in model.modules() if isinstance(module, LoraLayer)]:
        if not isinstance(layer, Linear) or layer.lora_variant:
            raise UserError(
                f"model.options.lora: init_lora_weights={start} is for plain LoRA on linear layers. Leave it out, or "
                "leave out use_dora and the like, and any embeddings or experts among the targets."
            )
        if needs_values:
            _decompose(layer, start)
        layer.lora_start = Start(layer)
        layer.register_forward_hook(_without_the_start)


@torch.no_grad()
def _decompose(layer: Any, start: str) -> None:
    weight = layer.get_base_layer().weight
    published, weight.data = weight.data, weight.data.to(torch.float32, copy=True)
    if start == "olora":
        layer.olora_init(_ADAPTER)
    else:
        layer.pissa_init(_ADAPTER, start)
    weight.data = published
    for half in (layer.lora_A[_ADAPTER], layer.lora_B[_ADAPTER]):
        half.weight.data = half.weight.data.contiguous()


def as_plain_lora(model: Any) -> Any:
    """With an adapter that means to peft, on the published weights, what it meant in training."""
    _fold_in_the_starts(model)
    _untie_what_has_parted(model)
    return model


def _untie_what_has_parted(model: Any) -> None:
    """peft ties the adapters of an embedding and a head by their memory, and any change of type or device ends that."""
    config = model.active_peft_config
    if not getattr(config, "target_modules_to_tie", None):
        return
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    pairs = (head.lora_A, embedding.lora_embedding_B), (head.lora_B, embedding.lora_embedding_A)
    if not all(torch.equal(ours[_ADAPTER].weight, theirs[_ADAPTER].T) for ours, theirs in pairs):
        config.ensure_weight_tying, config.target_modules_to_tie = False, None
        config.target_modules = {
            name for name, one in model.get_base_model().named_modules() if isinstance(one, LoraLayer)
        }


def _fold_in_the_starts(model: Any) -> None:
    """An adapter with a `Start` becomes one of twice the rank."""
    layers = [module for module in model.modules() if isinstance(getattr(module, "lora_start", None), Start)]
    for layer in layers:
        down, up = layer.lora_A[_ADAPTER], layer.lora_B[_ADAPTER]
        down.weight = nn.Parameter(torch.cat([down.weight, layer.lora_start.down], 0))
        up.weight = nn.Parameter(torch.cat([up.weight, -layer.lora_start.up], 1))
        del layer.lora_start
    if layers:
        config = model.active_peft_config
        growth = math.sqrt(2) if config.use_rslora else 2  # which keeps the scale of each layer
        config.r, config.lora_alpha = 2 * config.r, growth * config.lora_alpha
        config.rank_pattern = {name: 2 * rank for name, rank in config.rank_pattern.items()}
        config.alpha_pattern = {name: growth * alpha for name, alpha in config.alpha_pattern.items()}


def merged(model: Any) -> Any:
    """The model of transformers alone, with the adapter in its weights. `model` is of no use afterwards.

    peft adds to a weight in place, so what was learned for an embedding would also reach the head that is tied to it.
    """
    uses: Counter[object] = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    adapted: list[Any] = [one.get_base_layer() for one in model.modules() if isinstance(one, BaseTunerLayer)]
    untied = [layer for layer in adapted if uses[getattr(layer, "weight", None)] > 1]
    for layer in untied:
        layer.weight = nn.Parameter(layer.weight.detach().clone(), requires_grad=False)
    with _quietly():
        plain = as_plain_lora(model).merge_and_unload()
    if untied:
        embedding, head = plain.get_input_embeddings(), plain.get_output_embeddings()
        still_tied = torch.equal(embedding.weight, head.weight)
        if still_tied:
            head.weight = embedding.weight
        plain.config.tie_word_embeddings = plain.config.get_text_config().tie_word_embeddings = still_tied
    return plain


def with_adapter(model: Any, folder: Path) -> Any:
    """With the adapter of an export."""
    with _quietly():
        return peft.PeftModel.from_pretrained(model, folder, torch_device="cpu")
