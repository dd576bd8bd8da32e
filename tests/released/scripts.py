"""Users' datasets and tasks, as written for commit 95b7253."""

import numpy as np
import torch
from torch import nn

import cm6

ROWS = np.random.default_rng(2).normal(size=(2500, 3)).astype("float32")  # more than that release compared
SETTINGS = {"train.lanes": 2, "train.micro_batch": 4, "train.max_steps": 8, "run.device": "cpu"}


class Noisy(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {"x": self.rows[index] + np.float32(np.random.normal(scale=0.1)), "name": f"row {index}"}


class NoisyInBatches(Noisy):
    def __getitems__(self, indexes):
        return [self[index] for index in indexes]


class Copying(cm6.Task):
    def __init__(self, data):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.1), nn.Linear(8, 3))

    def forward(self, batch):
        return (self.net(batch["x"]) - batch["x"]).square()


class WithTable(Copying):
    """Its frozen table is large enough to be stored in a file of its own."""

    def __init__(self, data):
        super().__init__(data)
        self.table = nn.Parameter(torch.ones(1 << 22, dtype=torch.uint8), requires_grad=False)


def collate(items):
    return {"x": torch.tensor(np.stack([item["x"] for item in items]))}


# The task, the data and the keywords of each call of `fit`.
FITS = {
    "items": (Copying, Noisy(ROWS), {"validation": Noisy(-ROWS[:9])}),
    "batched": (Copying, NoisyInBatches(ROWS[:40]), {"collate": collate, "passes": 2}),
    "arrays": (WithTable, {"x": ROWS[:40]}, {"validation": {"x": ROWS[36:45]}, "passes": 2}),
}


def fit(name, folder, settings=()):
    task, data, keywords = FITS[name]
    return cm6.fit(task, data, folder, SETTINGS | dict(settings), **keywords)
