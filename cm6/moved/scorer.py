"""`cm6.model.scorer`, from before the models were tasks."""

import torch
from torch import Tensor, nn

from cm6.data.manifest import RowFormat
from cm6.nn.model import Model
from cm6.train.tasks import build_task

build_model = build_task


class Scorer(nn.Module):
    def __init__(self, model: Model, rows: RowFormat, bf16: bool) -> None:
        super().__init__()
        self.model, self.bf16 = model, bf16

    def forward(self, x_BT: Tensor, y_BY: Tensor, short_S2: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """The loss of each target, each row's accuracy, and what to minimize for each target."""
        with torch.autocast(x_BT.device.type, torch.bfloat16, enabled=self.bf16):
            losses = self.model(
                {"x": x_BT.long(), "y": y_BY.long()} | ({} if short_S2 is None else {"short": short_S2})
            )
        return losses.loss, losses.metrics["accuracy"], losses.objective
