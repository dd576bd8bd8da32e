"""Datasets and their tasks as users write them. As a script: FOLDER RUN SETTINGS, which fits `Pictures`."""

import json
import os
import random
import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import cm6
from cm6.store.folder import RunFolder

SETTINGS = {
    "train.lanes": 6,
    "train.micro_batch": 2,
    "run.device": "cpu",
    "run.checkpoint_every": 2,
    "run.keep_last": 9,
}


def result(run):
    folder = RunFolder(run if isinstance(run, Path) else run.path)
    return folder.final_state.read_bytes(), folder.results.read_bytes(), folder.losses.read_bytes()


def write_pictures(folder, count=34):
    folder.mkdir()
    rng = np.random.default_rng(0)
    for number in range(count):
        pixels = rng.integers(0, 120, (*rng.integers(9, 30, 2), 3), np.uint8) + np.uint8(100 * (number % 2))
        Image.fromarray(pixels).save(folder / f"{number:02d}.{'png' if number % 3 else 'jpg'}")


class Pictures(torch.utils.data.Dataset):
    """It draws from all three generators. Once the `run` has begun, the item that `HANG` names never comes."""

    def __init__(self, folder, part=slice(None), run=None):
        self.files, self.run = sorted(folder.iterdir())[part], run

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        while os.environ.get("HANG") == str(index) and self.run and (self.run / "identity.json").exists():
            time.sleep(1)
        image = Image.open(self.files[index])
        left, top = random.randrange(image.width - 7), np.random.randint(image.height - 7)
        pixels = torch.tensor(np.array(image.crop((left, top, left + 8, top + 8)))).permute(2, 0, 1) / 255
        return pixels + torch.randn(3, 8, 8) / 99, int(self.files[index].stem) % 2


class Seeing(cm6.Task):
    def __init__(self, data):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Dropout(0.1), nn.Linear(144, 2)
        )

    def forward(self, batch):
        images, labels = batch
        return cm6.cross_entropy(self.net(images), labels)


def fit_pictures(folder, run, settings=(), task=Seeing):
    """Three passes over 29 pictures are 8 steps. The last has 3 rows."""
    training, validation = Pictures(folder, slice(29), run), Pictures(folder, slice(29, None), run)
    return cm6.fit(task, training, run, SETTINGS | dict(settings), validation=validation, passes=3)


if __name__ == "__main__":
    fit_pictures(Path(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3]))
