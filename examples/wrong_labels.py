"""Trains on Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017; MIT licence) with 10% wrong labels, for blame to find.

sudo apt install dataset-fashion-mnist
python examples/wrong_labels.py [FOLDER]    # docs/branches.md goes on from here.
"""

import sys
from pathlib import Path

import numpy as np
from fashion import FILES, read
from torch import nn

import cm6


class Clothes(cm6.Task):
    def __init__(self, data):
        super().__init__()
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(784, 256), nn.GELU(), nn.Dropout(0.1), nn.Linear(256, 10))

    def forward(self, batch):
        logits = self.net(batch["image"] / 255)
        return cm6.cross_entropy(logits, batch["label"], metrics={"accuracy": logits.argmax(1) == batch["label"]})


if __name__ == "__main__":
    folder, rng = Path(sys.argv[1] if sys.argv[1:] else FILES), np.random.default_rng(0)
    rows = read(folder, "train")
    count = len(rows["label"]) * 11 // 12
    training = {name: array[:count].copy() for name, array in rows.items()}
    validation = {name: array[count:] for name, array in rows.items()}
    wrong = rng.choice(count, count // 10, replace=False)
    training["label"][wrong] = (training["label"][wrong] + rng.integers(1, 10, len(wrong))) % 10

    cm6.prepare_arrays(training, "data/wrong", validation=validation, passes=10)
    run = cm6.fit(Clothes, "data/wrong", "runs/wrong", {"train.micro_batch": 128})

    fed = run.exposures()
    total_loss = np.bincount(fed["state"], fed["loss"])
    np.savetxt("runs/wrong/highest-loss.txt", np.argsort(-total_loss)[: len(wrong)], "%d")
    np.savetxt("runs/wrong/really-wrong.txt", wrong, "%d")
    np.savez("runs/wrong/test.npz", **read(folder, "t10k"))
