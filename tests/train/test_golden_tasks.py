"""Losses of users' tasks that a refactor must leave alone. Between them, the tasks use each rule of the step."""

import numpy as np
import pytest
import torch
from torch import nn

import cm6

ROWS = np.random.default_rng(0).normal(size=(45, 6)).astype("float32")  # The last step of two passes is short.
SETTINGS = {"train.lanes": 4, "train.micro_batch": 4, "train.lr": 0.03, "train.warmup_steps": 2, "run.device": "cpu"}


class Dropout(cm6.Task):
    def __init__(self, data):
        super().__init__()
        blocks = (nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Dropout(0.2)) for _ in range(2))
        self.net = nn.Sequential(nn.Linear(4, 8), *blocks, nn.Linear(8, 2))

    def forward(self, batch):
        return (self.net(batch["x"][:, :4]) - batch["x"][:, 4:] - batch["x"][:, :2]).square()


class Masked(Dropout):
    """With a layer that only some lanes use."""

    def __init__(self, data):
        super().__init__(data)
        self.rare = nn.Linear(6, 2)

    def forward(self, batch):
        loss = super().forward(batch)
        penalty = self.rare(batch["x"]).square() if batch["x"][0, 0] > 1 else 0
        return cm6.Losses(loss, weights=batch["x"][:, 4:] > -0.5, objective=loss + penalty)


class Normalized(Dropout):
    """With augmentation, BatchNorm, an average of a weight, and its own optimizer and scheduler."""

    def __init__(self, data):
        super().__init__(data)
        self.net.insert(1, nn.BatchNorm1d(8))
        self.register_buffer("average", torch.zeros(2))

    def augment(self, batch):
        return {"x": batch["x"] + 0.1 * torch.randn_like(batch["x"])}

    def forward(self, batch):
        return super().forward(batch) + self.average

    def after_step(self, step):
        self.average.lerp_(self.net[-1].bias, 0.5)

    def optimizers(self, settings):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
        return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, settings.steps)


# The task and its settings; then the mean loss of the first step's rows and of all rows, and the validation loss.
GOLDEN = {
    "dropout": (Dropout, {}, (1.53841, 2.15639, 2.52256)),
    "muon": (Dropout, {"train.optimizer": "batched_muon"}, (1.53841, 2.1783, 2.58849)),
    "masked": (Masked, {}, (1.63517, 1.44785, 1.43984)),
    "normalized": (Normalized, {}, (1.64161, 2.27003, 2.79813)),
    "sharded": (Masked, {"train.shard": True}, (1.63517, 1.44785, 1.43984)),
}


def losses(folder, task, settings):
    cm6.prepare_arrays({"x": ROWS}, folder / "data", validation={"x": -ROWS[:9]}, passes=2)
    run = cm6.fit(task, folder / "data", folder / "run", SETTINGS | settings)
    fed = run.exposures()
    return np.nanmean(fed["loss"][:16]), np.nanmean(fed["loss"]), run.results["metrics"]["validation"]["all"]["loss"]


@pytest.mark.parametrize("name", GOLDEN)
def test_the_losses_are_the_recorded_ones(tmp_path, name):
    """Other CPUs round differently."""
    task, settings, expected = GOLDEN[name]
    assert losses(tmp_path, task, settings) == pytest.approx(expected, rel=1e-4)


def test_another_limit_for_clipping_is_noticed(tmp_path):
    task, settings, expected = GOLDEN["normalized"]
    assert losses(tmp_path, task, settings | {"train.clip_norm": 0.5}) != pytest.approx(expected, rel=1e-4)
