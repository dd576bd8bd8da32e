"""A small network for the tests that need no chess. A run of it costs a third as much, and has the same steps."""

from torch import nn
from torch.nn import functional

import cm6


class Light(cm6.Task):
    """For `some_arrays`. Its dropout makes the result depend on each lane's random state."""

    def __init__(self, data):
        super().__init__()
        self.hidden, self.head = nn.Linear(36, 64), nn.Linear(64, 4)

    def forward(self, batch):
        h = functional.dropout(self.hidden(batch["image"].flatten(1)).tanh(), 0.1, self.training)
        return functional.cross_entropy(self.head(h), batch["label"], reduction="none")
