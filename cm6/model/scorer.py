"""Builds a model from its settings, and scores its predictions."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from cm6 import context
from cm6.config.settings import ModelSettings
from cm6.curriculum.manifest import RowFormat
from cm6.errors import UserError
from cm6.model.board import BoardModel
from cm6.model.causal import CausalModel

Model = BoardModel | CausalModel


def build_model(settings: ModelSettings, rows: RowFormat, seed: int) -> Model:
    """On the CPU, so that the first weights depend on the seed and not on the device."""
    if settings.kind == "board" and rows.layout != context.LAYOUT:
        raise UserError(f"model.kind: board reads only {context.LAYOUT} rows, not {rows.layout}. Use causal.")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return BoardModel(settings) if settings.kind == "board" else CausalModel(settings, rows.vocabulary)


class Scorer(nn.Module):
    """A model with its loss, as the one module that is compiled and that DDP wraps."""

    def __init__(self, model: Model, bf16: bool) -> None:
        super().__init__()
        self.model, self.bf16 = model, bf16

    def forward(self, x_BT: Tensor, y_BY: Tensor) -> tuple[Tensor, Tensor]:
        """The loss of each target, and whether each row's likeliest choices make up exactly its move."""
        with torch.autocast(x_BT.device.type, torch.bfloat16, enabled=self.bf16):
            logits_BYC = self.model(x_BT.long())
        # Flat, because the kernel for more than two dimensions has no deterministic form on CUDA.
        loss_BY = functional.cross_entropy(logits_BYC.flatten(0, 1), y_BY.long().flatten(), reduction="none")
        return loss_BY.view(y_BY.shape), (logits_BYC.argmax(2) == y_BY).all(1)
