"""Users' tasks, as written for commit d60f8db. All but the first meet a fault of its step."""

import torch
from torch import nn
from torch.nn import functional

import cm6


class Sound(cm6.Task):
    def __init__(self, data, hidden=8):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, hidden), nn.Dropout(0.1), nn.Linear(hidden, hidden), nn.Linear(hidden, 3))

    def forward(self, batch):
        return (self.net(batch["x"]) - batch["x"]).square()


class Weighted(Sound):
    def forward(self, batch):
        return cm6.Losses(super().forward(batch), weights=batch["x"] > -0.5)


class Contrastive(Sound):
    def forward(self, batch):
        scores = self.net(batch["x"]) @ batch["x"].T
        return functional.cross_entropy(scores, torch.arange(len(scores)), reduction="none")


class Spare(Sound):
    def __init__(self, data):
        super().__init__(data)
        self.spare = nn.Linear(3, 3)


class Late(Spare):
    """Step 6 is the first to leave its spare layer unused."""

    def forward(self, batch):
        return super().forward(batch) + (0 if batch["late"].any() else self.spare(batch["x"]).square())
