"""A convolutional network with BatchNorm and an EMA, on Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017; MIT licence).

sudo apt install dataset-fashion-mnist
torchrun --nproc_per_node=2 examples/fashion.py [RUN [FOLDER]]    # Kill it, and resume with 1, 3 or 6 processes.
"""

import gzip
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import cm6

FILES = "/usr/share/datasets/fashion-mnist"


def convolution(inputs, outputs):
    return nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()


class Fashion(cm6.Task):
    def __init__(self, data):
        super().__init__()
        self.net = nn.Sequential(
            *convolution(1, 32),
            nn.MaxPool2d(2),
            *convolution(32, 64),
            *convolution(64, 64),
            nn.MaxPool2d(2),
            *convolution(64, 96),
            nn.Flatten(),
            nn.Dropout(0.4),
            nn.Linear(96 * 7 * 7, 10),
        ).to(memory_format=torch.channels_last)
        self.ema = AveragedModel(self.net, multi_avg_fn=get_ema_multi_avg_fn(0.995), use_buffers=True)
        self.ema.requires_grad_(False)

    def augment(self, batch):
        image = batch["image"]
        mirrored = torch.rand(len(image), 1, 1, 1, device=image.device) < 0.5
        return batch | {"image": torch.where(mirrored, image.flip(3), image)}

    def forward(self, batch):
        logits = (self.net if self.training else self.ema)(batch["image"] / 255)
        right = logits.argmax(1) == batch["label"]
        return cm6.cross_entropy(logits, batch["label"], label_smoothing=0.1, metrics={"accuracy": right})

    def after_step(self, step):
        self.ema.update_parameters(self.net)


def read(folder, part):
    files = folder / f"{part}-images-idx3-ubyte.gz", folder / f"{part}-labels-idx1-ubyte.gz"
    images, labels = (gzip.decompress(file.read_bytes()) for file in files)
    image = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 1, 28, 28)
    return {"image": image, "label": np.frombuffer(labels, np.uint8, offset=8)}


if __name__ == "__main__":
    folder = Path(sys.argv[2] if sys.argv[2:] else FILES)
    cm6.prepare_arrays(read(folder, "train"), "data/fashion", validation=read(folder, "t10k"), passes=10)
    settings = {"train.lanes": 6, "train.micro_batch": 32, "train.weight_decay": 0.1, "run.checkpoint_every": 100}
    settings["run.validate_every"] = None  # The test set is scored once, at the end.
    cm6.fit(Fashion, "data/fashion", sys.argv[1] if sys.argv[1:] else "runs/fashion", settings)
