"""`model.kind: hf`: a causal language model of `transformers`, as a task. A user's task may derive from it."""

import inspect
import json
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from cm6.data.manifest import RowFormat
from cm6.distributed.buffers import Buffers
from cm6.errors import UserError
from cm6.nn.model import cross_entropy
from cm6.task import BUILDING, Losses, Task
from cm6.text import sequences
from cm6.text.hf_models import Options, build_model, longest_of, published_config
from cm6.text.packing import Packing, one_sequence_a_row
from cm6.torch_private import autocast_grouped_products


class HuggingFace(Task):
    def __init__(self, data: object, **given: Any) -> None:
        super().__init__()
        options, rows = Options.of(given), data if isinstance(data, RowFormat) and data.block_size else None
        if rows is None and type(self).forward is HuggingFace.forward and isinstance(data, RowFormat):
            raise UserError(f"model.kind: hf reads tokens, not {data.layout}. Use `cm6 prepare text` or `chat`.")
        published = published_config(options)
        self.looked_up = {"published": json.dumps(published, sort_keys=True)} if published else {}
        self.model, self.has_a_past = build_model(published, options, rows), options.loads_weights
        self._has_lora, self._on_windows = options.lora is not None, bool(rows and rows.layout != sequences.LAYOUT)
        self.widens, self._trains_in_bf16 = not self._has_lora, False
        if self._has_lora and self.has_a_past:
            weights = self.named_parameters(remove_duplicate=False)
            frozen = (name for name, weight in weights if not weight.requires_grad)
            self.reloaded = frozenset(name for name in frozen if ".lora_start." not in name)  # lora.Start is stored.
        self._router_weight = _router_weight(self.inner)
        is_sketch = BUILDING.get() == "sketch"  # Without values, it is taken for one of the usual kind.
        self._packing = Packing(
            end_to_end=is_sketch, head_apart=is_sketch, routed=is_sketch and bool(self._router_weight)
        )
        if not (self._on_windows or is_sketch):
            is_mixed = self._has_lora and _needs_autocast(self.model)
            with Buffers(self).kept(), torch.autocast("cpu", torch.bfloat16, enabled=is_mixed):
                self._packing = Packing.of(self.inner.eval(), routed=bool(self._router_weight))
        if not self._on_windows:
            self.rows_interact = True  # A lane has no constant shape, so padding would serve nothing.
        autocast_grouped_products()
        self.train()

    @property
    def inner(self) -> Any:
        """The model of transformers. With LoRA, `model` is that of peft, round this one."""
        return self.model.get_base_model() if self._has_lora else self.model

    @property
    def longest(self) -> int | None:
        return longest_of(self.inner.config.get_text_config())

    def forward(self, batch: dict[str, Tensor]) -> Losses:
        if self._on_windows:
            with nullcontext() if torch.compiler.is_compiling() else one_sequence_a_row():
                output = self.inner(batch["x"], use_cache=False)
            loss_BT, weights_BT, routers = (
                cross_entropy(output.logits.float(), batch["y"]),
                None,
                output.get("aux_loss"),
            )
        else:
            (loss_BT, routers), weights_BT = self._packed(batch), batch["y"] != sequences.UNTRAINED
        return Losses(loss_BT, weights_BT, loss_BT + self._router_weight * routers if self._router_weight else None)

    def token_losses(self, batch: dict[str, Tensor]) -> Tensor:
        """The loss of each target in `y`, which follows its place in `x`. It is 0 where `y` is -100."""
        return self._packed(batch)[0]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _packed(self, batch: dict[str, Tensor]) -> tuple[Tensor, Any]:
        return self._packing.losses(self.inner, batch["x"], batch["y"], batch.get("length"))

    def set_precision(self, bf16: bool) -> None:
        """Under autocast, peft would copy each input to fp32 and back, and the backward pass would hold the copies."""
        self._trains_in_bf16 |= bf16  # Then it keeps its frozen weights as they are, and blame widens them itself.
        for weight in self.model.parameters() if self._has_lora and not self._trains_in_bf16 else ():
            weight.data = weight.data.float()
        for module in self.model.modules():
            if hasattr(module, "cast_input_dtype_enabled"):
                module.cast_input_dtype_enabled = not bf16

    def reader(self) -> Callable[[Tensor], Tensor]:
        """From a row of tokens to the logits of the next. While the row only grows, the work on it is kept."""
        known_1T, past = torch.empty(1, 0), None
        cache = "cache" if "cache" in inspect.signature(self.inner.forward).parameters else "past_key_values"

        def next_logits(x_1T: Tensor) -> Tensor:
            nonlocal known_1T, past
            if past is None or known_1T.shape[1] + 1 != x_1T.shape[1]:
                known_1T, past = x_1T[:, :0], None
            answer = self.inner(x_1T[:, known_1T.shape[1] :], use_cache=True, **{cache: past})
            known_1T, past = x_1T, answer.get(cache)
            return answer.logits[0, -1]

        return next_logits

    def matrices(self) -> list[nn.Parameter]:
        """GPT-2's linear layers are of a class of their own."""
        head = self.inner.get_output_embeddings()
        return [weight for weight in self.decayed() if weight.ndim == 2 and weight is not getattr(head, "weight", None)]


def _needs_autocast(model: nn.Module) -> bool:
    """Trained weights are in fp32 among LoRA's frozen ones. peft casts for its adapters, but not for whole layers."""
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    has_whole_layers = any(".lora_" not in name for name in trained)
    return has_whole_layers and any(weight.dtype == torch.bfloat16 for weight in model.parameters())


def _router_weight(model: Any) -> float:
    """What transformers adds to its loss for each unit of the routers'."""
    config = model.config.get_text_config()
    weights = (
        getattr(owner, name, 0) for owner in (model, config) for name in ("router_aux_loss_coef", "aux_loss_coef")
    )
    return next(filter(None, weights), 0) if getattr(config, "output_router_logits", False) else 0
