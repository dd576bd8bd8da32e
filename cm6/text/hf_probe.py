"""Loads an export with transformers or peft, as its user would, and compares its logits with the trained model's."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from cm6.api.exporting import compare_if_it_fits, probing_tokens, require_alike
from cm6.errors import UserError, is_out_of_memory, needing_extra
from cm6.files import read_json
from cm6.store.export import Comparison
from cm6.text.causal import CausalTask
from cm6.text.published import in_a_line

with needing_extra("text"):
    import transformers

ADAPTER_CONFIG = "adapter_config.json"


@dataclass(frozen=True)
class Probe:
    """What the trained model answers. It outlives that model, so the two are never in memory together."""

    x_BT: Tensor
    logits_BTC: Tensor
    size: int  # of the model, in bytes
    kernel: str | None = None  # of attention
    has_experts: bool = False

    @classmethod
    @torch.no_grad()
    def of(cls, task: Any) -> Self:
        size = sum(weight.nbytes for weight in task.parameters())
        if isinstance(task, CausalTask):
            x_BT = probing_tokens(task.tokens.num_embeddings, len(task.slots))
            return cls(x_BT, task.predict(task.trunk(task.embed(x_BT)), x_BT), size)
        config = task.inner.config
        x_BT = probing_tokens(config.get_text_config().vocab_size, task.longest)
        has_experts = any("expert" in name for name, _ in task.named_parameters())
        return cls(x_BT, task.model(x_BT, use_cache=False).logits, size, config._attn_implementation, has_experts)

    def compare(self, folder: Path, adapter: bool) -> Comparison:
        """Rounding may tip a router's close choice, and with it one row. A wrong export shows in every row."""
        spared_rows = len(self.x_BT) // 2 if self.has_experts else 0
        return compare_if_it_fits(
            self.size, lambda: require_alike("logits", self.logits_BTC, self._answer(folder, adapter), spared_rows)
        )

    @torch.no_grad()
    def _answer(self, folder: Path, adapter: bool) -> Tensor:
        transformers.logging.disable_progress_bar()
        try:
            model = self._with_adapter(folder) if adapter else self._load(folder)
            return model(self.x_BT, use_cache=False).logits
        except Exception as error:  # They raise many types.
            if is_out_of_memory(error):
                raise
            library = "peft" if adapter else "transformers"
            raise UserError(f"{library} can't load the export, so nothing was written: {in_a_line(error)}") from error

    def _load(self, name: Path | str, **more: Any) -> Any:
        auto: Any = transformers.AutoModelForCausalLM
        return auto.from_pretrained(name, attn_implementation=self.kernel, trust_remote_code=False, **more)

    def _with_adapter(self, folder: Path) -> Any:
        from cm6.text.lora import with_adapter

        fields = read_json(folder / ADAPTER_CONFIG)
        base = self._load(fields["base_model_name_or_path"], revision=fields["revision"], dtype=torch.float32)
        if base.config.get_text_config().vocab_size < (vocabulary := self.logits_BTC.shape[-1]):
            base.resize_token_embeddings(vocabulary, mean_resizing=False)  # as AutoPeftModel does
        return with_adapter(base, folder)
