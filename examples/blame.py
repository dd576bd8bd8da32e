"""Flips 5% of the labels of scikit-learn's digits, finds them with blame, and trains again without the worst."""

import numpy as np
from sklearn.datasets import load_digits
from torch import nn

import cm6


class Digits(cm6.Task):
    def __init__(self, data):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Dropout(0.1), nn.Linear(128, 10))

    def forward(self, batch):
        logits = self.net(batch["image"].float() / 16)
        return cm6.cross_entropy(logits, batch["label"], metrics={"accuracy": logits.argmax(1) == batch["label"]})


if __name__ == "__main__":
    rng, (images, labels) = np.random.default_rng(0), load_digits(return_X_y=True)
    parts = np.split(rng.permutation(len(labels)), [1200, 1500])
    training, validation, test = ({"image": images[part], "label": labels[part]} for part in parts)
    flipped = rng.choice(1200, 60, replace=False)
    training["label"][flipped] = (training["label"][flipped] + rng.integers(1, 10, 60)) % 10

    cm6.prepare_arrays(training, "data/flipped", validation=validation, passes=15)
    settings = {"train.micro_batch": 32}
    run = cm6.fit(Digits, "data/flipped", "runs/flipped", settings)
    worst = run.blame(top=60).check["harmful"]["states"]
    print(f"Of the 60 most harmful samples, {np.isin(worst, flipped).sum()} are flipped.")

    np.savetxt("runs/worst.txt", worst, "%d")
    mended = cm6.fit(Digits, "data/flipped", "runs/mended", settings | {"train.without": "runs/worst.txt"})
    for name, one in (("all rows", run), ("without those", mended)):
        score = one.evaluate(test)
        print(
            f"On test digits that blame never saw, {name}: loss {score['loss']:.3f}, accuracy {score['accuracy']:.1%}"
        )
