"""Builds a model from its settings, and scores its predictions."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from cm6.chess import context
from cm6.chess.model.board import BoardModel
from cm6.config.settings import ModelSettings
from cm6.data.manifest import RowFormat
from cm6.errors import UserError
from cm6.nn.interface import Model
from cm6.text.causal import CausalModel

_SHORT_WEIGHT = _CONSISTENCY_WEIGHT = 0.1


def build_model(settings: ModelSettings, rows: RowFormat, seed: int) -> Model:
    """On the CPU, so that the first weights depend on the seed and not on the device."""
    if settings.kind == "board" and rows.layout != context.LAYOUT:
        raise UserError(
            f"model.kind: board reads only {context.LAYOUT} rows, not {rows.layout}. Set model.kind=causal."
        )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return BoardModel(settings) if settings.kind == "board" else CausalModel(settings, rows)


class Scorer(nn.Module):
    """A model with its loss, as the one module that is compiled and that DDP wraps."""

    def __init__(self, model: Model, rows: RowFormat, bf16: bool) -> None:
        super().__init__()
        self.model, self.bf16 = model, bf16
        self.by_token = rows.block_size is not None

    def forward(self, x_BT: Tensor, y_BY: Tensor, short_S2: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """The loss of each target, each row's accuracy, and what to minimize for each target.

        A decision is right only if all its targets are, and a window scores the share of its tokens. A looped model
        also learns from a short trajectory, and to end it where the full one ends.
        """
        model, x_BT, y_BY = self.model, x_BT.long(), y_BY.long()
        with torch.autocast(x_BT.device.type, torch.bfloat16, enabled=self.bf16):
            embedded_BTD = model.embed(x_BT)
            full_BTD = model.trunk(embedded_BTD)
            logits_BYC = model.predict(full_BTD, x_BT)
            objective_BY = loss_BY = _cross_entropy(logits_BYC, y_BY)
            if short_S2 is not None:
                short_BTD = model.trunk(embedded_BTD, trajectory_S2=short_S2)
                distance_B = (short_BTD.float() - full_BTD.detach()).square().mean((1, 2))
                short_loss_BY = _cross_entropy(model.predict(short_BTD, x_BT), y_BY)
                objective_BY = loss_BY + _SHORT_WEIGHT * short_loss_BY + _CONSISTENCY_WEIGHT * distance_B[:, None]
        right_BY = logits_BYC.argmax(2) == y_BY
        return loss_BY, right_BY.float().mean(1) if self.by_token else right_BY.all(1).float(), objective_BY


def _cross_entropy(logits_BYC: Tensor, y_BY: Tensor) -> Tensor:
    # Flat, because the kernel for more than two dimensions has no deterministic form on CUDA.
    return functional.cross_entropy(logits_BYC.flatten(0, 1), y_BY.flatten(), reduction="none").view(y_BY.shape)
