import numpy as np
from sklearn.datasets import load_digits
from torch import nn

import cm6


class Digits(cm6.Task):
    def __init__(self, data, hidden=128):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, hidden), nn.GELU(), nn.Dropout(0.1), nn.Linear(hidden, 10))

    def forward(self, batch):
        logits = self.net(batch["image"].float() / 16)
        loss = nn.functional.cross_entropy(logits, batch["label"], reduction="none")
        return cm6.Losses(loss, metrics={"accuracy": logits.argmax(1) == batch["label"]})


if __name__ == "__main__":
    images, labels = load_digits(return_X_y=True)
    held_out = np.arange(len(labels)) % 5 == 0
    training, validation = ({"image": images[rows], "label": labels[rows]} for rows in (~held_out, held_out))
    cm6.prepare_arrays(training, "data/digits", validation=validation, passes=20)
    cm6.fit(Digits, "data/digits", "runs/digits", {"train.lanes": 4, "train.micro_batch": 16})
