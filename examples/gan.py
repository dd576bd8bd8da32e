"""A DCGAN on Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017; MIT licence), whose samples show in TensorBoard.

sudo apt install dataset-fashion-mnist
torchrun --nproc_per_node=2 examples/gan.py [RUN [FOLDER]]    # Kill it, and resume with 1 or 2 processes.
"""

import gzip
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader

import cm6

FILES = "/usr/share/datasets/fashion-mnist"
NOISE = 64


class Gan(cm6.Task):
    def __init__(self, data, width=32):
        super().__init__()
        self.generator = nn.Sequential(
            *(nn.ConvTranspose2d(NOISE, 2 * width, 7, bias=False), nn.BatchNorm2d(2 * width), nn.ReLU()),
            *(nn.ConvTranspose2d(2 * width, width, 4, 2, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU()),
            *(nn.ConvTranspose2d(width, 1, 4, 2, 1), nn.Sigmoid()),
        )
        self.critic = nn.Sequential(
            *(nn.Conv2d(1, width, 4, 2, 1), nn.LeakyReLU(0.2)),
            *(nn.Conv2d(width, 2 * width, 4, 2, 1, bias=False), nn.BatchNorm2d(2 * width), nn.LeakyReLU(0.2)),
            *(nn.Conv2d(2 * width, 1, 7), nn.Flatten()),
        )
        self.register_buffer("shown", torch.randn(32, NOISE, 1, 1))

    def fakes(self, count):
        return self.generator(torch.randn(count, NOISE, 1, 1, device=self.shown.device))

    def forward(self, images):
        """The generator's loss."""
        return softplus(-self.critic(self.fakes(len(images))))

    def critic_loss(self, images):
        with torch.no_grad():
            fakes = self.fakes(len(images))
        return softplus(-self.critic(images / 255)) + softplus(self.critic(fakes))

    def optimizers(self, settings):
        return [torch.optim.Adam(player.parameters(), 2e-4, (0.5, 0.999)) for player in (self.critic, self.generator)]

    def optimize(self, step):
        critic, generator = step.optimizers
        step.backward(self.critic_loss)
        step.update(critic)
        step.backward()
        step.update(generator)

    def report(self, step, scores):
        return {"samples": self.generator(self.shown)}


if __name__ == "__main__":
    file = Path(sys.argv[2] if sys.argv[2:] else FILES, "train-images-idx3-ubyte.gz")
    images = torch.frombuffer(bytearray(gzip.decompress(file.read_bytes())), dtype=torch.uint8, offset=16)
    loader = DataLoader(images.view(-1, 1, 28, 28), batch_size=128, shuffle=True)
    settings = {"train.lanes": 2, "run.log_every": 100, "run.checkpoint_every": 100}
    cm6.fit(Gan, loader, sys.argv[1] if sys.argv[1:] else "runs/gan", settings, passes=3, config="plain")
