import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset, random_split

import cm6


class Digits(cm6.Task):
    def __init__(self, data, hidden=128):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, hidden), nn.GELU(), nn.Dropout(0.1), nn.Linear(hidden, 10))

    def forward(self, batch):
        images, labels = batch
        logits = self.net(images.float() / 16)
        return cm6.cross_entropy(logits, labels, metrics={"accuracy": logits.argmax(1) == labels})


if __name__ == "__main__":
    digits = TensorDataset(*map(torch.tensor, load_digits(return_X_y=True)))
    training, held_out = random_split(digits, [0.8, 0.2], torch.Generator().manual_seed(0))
    settings = {"train.lanes": 4, "train.micro_batch": 16}
    cm6.fit(Digits, training, "runs/digits", settings, validation=held_out, passes=20)
