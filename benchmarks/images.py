"""A task as a user would bring it: a small convolutional network on generated 32 by 32 images."""

import numpy as np
from torch import Tensor, nn
from torch.nn import functional

from cm6 import Losses, Task
from cm6.data.manifest import RowFormat
from cm6.types import Rows

_CLASSES = 10


class Images(Task):
    def __init__(self, data: RowFormat, width: int = 32) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs in ((3, width), (width, 2 * width), (2 * width, 4 * width)):
            layers += nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(1, outputs), nn.ReLU(), nn.AvgPool2d(2)
        self.net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(4 * width * 4 * 4, _CLASSES))

    def forward(self, batch: dict[str, Tensor]) -> Losses:
        return Losses(functional.cross_entropy(self.net(batch["image"] / 255), batch["label"], reduction="none"))


def random_images(count: int) -> Rows:
    rng = np.random.default_rng(0)
    return {"image": rng.integers(0, 256, (count, 3, 32, 32), np.uint8), "label": rng.integers(0, _CLASSES, count)}
