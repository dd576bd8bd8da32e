"""A GPT over a row's raw slots. It assumes nothing about what the context means."""

import torch
from torch import Tensor, nn

from cm6.config.settings import ModelSettings
from cm6.model.trunk import Trunk
from cm6.rows import INPUT_SLOTS, TARGET_CLASSES, TARGETS


class CausalModel(nn.Module):
    def __init__(self, settings: ModelSettings, vocabulary: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, settings.width)
        nn.init.normal_(self.tokens.weight, std=0.2)
        self.slots = nn.Parameter(0.2 * torch.randn(INPUT_SLOTS, settings.width))
        self.trunk = Trunk(settings)
        self.head = nn.Linear(settings.width, TARGET_CLASSES)

    def forward(self, x_BT: Tensor) -> Tensor:
        """The outputs at the last context slot and the two teacher-forcing slots predict the three targets."""
        return self.head(self.trunk(self.tokens(x_BT) + self.slots)[:, -TARGETS:]).float()
