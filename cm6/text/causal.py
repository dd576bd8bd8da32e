"""A GPT over a row's raw slots. It assumes nothing about what the context means."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cm6.config.settings import Shape
from cm6.data.manifest import RowFormat
from cm6.errors import UserError
from cm6.nn.model import Continuations, Model
from cm6.nn.trunk import Trunk


class CausalTask(Model):
    def __init__(self, rows: RowFormat, **options: Any) -> None:
        super().__init__()
        settings = Shape.of(options)
        if rows.vocabulary is None:
            raise UserError(f"The causal model reads tokens, not {rows.layout}. Name a task of your own in model.kind.")
        self.targets, self.by_token = rows.targets, rows.block_size is not None
        self.tokens = nn.Embedding(rows.vocabulary, settings.width)
        nn.init.normal_(self.tokens.weight, std=0.2)
        self.slots = nn.Parameter(0.2 * torch.randn(rows.inputs, settings.width))
        self.trunk = Trunk(settings)
        self.head = nn.Linear(settings.width, rows.classes)

    def embed(self, x_BT: Tensor) -> Tensor:
        return self.tokens(x_BT) + self.slots[: x_BT.shape[1]]

    def predict(self, h_BTD: Tensor, x_BT: Tensor) -> Tensor:
        """For a decision, the outputs at the last context slot and the two after it. For a window, all of them."""
        return self.head(h_BTD[:, -self.targets :]).float()

    def reader(self) -> Callable[[Tensor], Tensor]:
        """From a row of tokens to the logits of the next. Those of the whole window could take gigabytes."""
        return lambda x_1T: self.predict(self.trunk(self.embed(x_1T))[:, -1:], x_1T)[0, 0]

    def judge(self, context_BT: Tensor) -> tuple[Continuations, None]:
        return partial(self._branches, context_BT), None

    def _branches(self, context_BT: Tensor, pairs_BM2: Tensor) -> Tensor:
        """All pairs follow the context in one sequence. Each takes the last two slots, and sees none of the others."""
        length, pairs = context_BT.shape[1], pairs_BM2.shape[1]
        pairs_BTD = (self.tokens(pairs_BM2) + self.slots[length:]).flatten(1, 2)
        place_T = torch.arange(length + 2 * pairs, device=context_BT.device)
        sees_TT = (place_T[:, None] >= place_T) & ((place_T < length) | (place_T[:, None] // 2 == place_T // 2))
        h_BTD = self.trunk(torch.cat([self.embed(context_BT), pairs_BTD], 1), torch.where(sees_TT, 0.0, -math.inf))
        first_BM1D = h_BTD[:, length - 1, None, None].expand(-1, pairs, -1, -1)
        return self.head(torch.cat([first_BM1D, h_BTD[:, length:].unflatten(1, (pairs, 2))], 2)).float()
