"""The smallest task and datasets, for tests of how items are fetched and known again."""

import numpy as np
import torch
from torch.utils.data import Dataset

import cm6

SETTINGS = {"train.lanes": 2, "train.micro_batch": 4, "run.device": "cpu"}


def some_rows(count=32, seed=0):
    """Three inputs and a target in each."""
    return np.random.default_rng(seed).normal(size=(count, 4)).astype("float32")


class Line(cm6.Task):
    def __init__(self, data):
        super().__init__()
        self.net = torch.nn.Linear(3, 1)

    def forward(self, batch):
        rows = batch["x"] if isinstance(batch, dict) else batch[0] if isinstance(batch, list) else batch
        return (self.net(rows[:, :3])[:, 0] - rows[:, 3]) ** 2


class Rows(Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


def fit_line(data, folder, settings=(), **keywords):
    return cm6.fit(Line, data, folder, SETTINGS | dict(settings), **keywords)


def weights_of(run):
    return run.results["final_state_sha256"]
