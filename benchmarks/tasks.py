"""Tasks as users would bring them, with generated rows."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.data import Dataset

from cm6 import Losses, Task, cross_entropy
from cm6.config.settings import PlannedSettings
from cm6.data.manifest import RowFormat
from cm6.types import Rows

_CLASSES, _VOCABULARY, _LENGTH = 10, 256, 64


class Images(Task):
    """A small convolutional network with BatchNorm, on 32 by 32 images."""

    def __init__(self, data: RowFormat, width: int = 32) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs in ((3, width), (width, 2 * width), (2 * width, 4 * width)):
            layers += nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.AvgPool2d(2)
        self.net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(4 * width * 4 * 4, _CLASSES))

    def forward(self, batch: dict[str, Tensor]) -> Losses:
        return Losses(functional.cross_entropy(self.net(batch["image"] / 255), batch["label"], reduction="none"))


class AveragedImages(Images):
    """With an EMA and a scheduler."""

    def __init__(self, data: RowFormat, width: int = 32) -> None:
        super().__init__(data, width)
        self.ema = copy.deepcopy(self.net).requires_grad_(False)

    def after_step(self, step: int) -> None:
        for average, weight in zip(self.ema.parameters(), self.net.parameters(), strict=True):
            average.lerp_(weight, 0.01)

    def optimizers(self, settings: PlannedSettings) -> tuple[Optimizer, OneCycleLR]:
        optimizer = torch.optim.AdamW(self.net.parameters())
        return optimizer, OneCycleLR(optimizer, settings.lr, settings.steps)


class Tagger(Task):
    """A transformer that labels each token of padded rows. `spare` adds a head that no step uses."""

    def __init__(self, data: RowFormat, width: int = 128, spare: bool = False) -> None:
        super().__init__()
        self.tokens, self.head = nn.Embedding(_VOCABULARY, width), nn.Linear(width, _CLASSES)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(width, 4, 4 * width, 0, batch_first=True) for _ in "12")
        self.spare = nn.Linear(width, _CLASSES) if spare else None

    def forward(self, batch: dict[str, Tensor]) -> Losses:
        h = self.tokens(batch["tokens"])
        for layer in self.layers:
            h = layer(h, src_key_padding_mask=torch.lt(batch["labels"], 0))
        return cross_entropy(self.head(h), batch["labels"])


class Digits(Task):
    """So small that a step is mostly what surrounds it."""

    def __init__(self, data: RowFormat) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Dropout(0.1), nn.Linear(128, _CLASSES))

    def forward(self, batch: dict[str, Tensor]) -> Losses:
        logits = self.net(batch["image"].float() / 16)
        loss = functional.cross_entropy(logits, batch["label"], reduction="none")
        return Losses(loss, metrics={"accuracy": logits.argmax(1) == batch["label"]})


class Photos(Dataset[dict[str, Any]]):
    """JPEG files of mixed sizes, with a random crop and flip."""

    def __init__(self, folder: Path) -> None:
        rng, self.files = np.random.default_rng(0), [folder / f"{number}.jpg" for number in range(256)]
        for file in self.files:
            pixels = rng.integers(0, 256, (*rng.integers(20, 50, 2), 3), np.uint8)
            Image.fromarray(pixels).resize(tuple(rng.integers(200, 400, 2).tolist())).save(file)

    def __len__(self) -> int:
        return 1_000_000

    def __getitem__(self, index: int) -> dict[str, Any]:
        image = Image.open(self.files[index % len(self.files)])
        left, top = (int(torch.randint(side - 127, ())) for side in image.size)
        pixels = np.array(image.resize((32, 32), box=(left, top, left + 128, top + 128)), np.float32)
        channels = torch.from_numpy(pixels).permute(2, 0, 1)
        return {"image": channels.flip(2) if torch.rand(()) < 0.5 else channels, "label": index % _CLASSES}


def random_images(count: int, seed: int = 0) -> Rows:
    rng = np.random.default_rng(seed)
    return {"image": rng.integers(0, 256, (count, 3, 32, 32), np.uint8), "label": rng.integers(0, _CLASSES, count)}


def random_tokens(count: int) -> Rows:
    rng, shape = np.random.default_rng(0), (count, _LENGTH)
    real = np.arange(_LENGTH) < rng.integers(3, _LENGTH, (count, 1))
    labels = np.where(real, rng.integers(0, _CLASSES, shape), -100)
    return {"tokens": rng.integers(0, _VOCABULARY, shape), "labels": labels}


def digits() -> Rows:
    from sklearn.datasets import load_digits

    return dict(zip(("image", "label"), load_digits(return_X_y=True), strict=True))
