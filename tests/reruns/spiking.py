"""Runs of 80 steps on the digits, whose samples always come in the same order."""

import contextlib
import functools
import os
import tempfile
from pathlib import Path

import torch

import cm6
from benchmarks import spikes

STEP = 55


class Flaky(spikes.Net):
    """Its hardware spoils the weights once, if the environment says so."""

    def after_step(self, step):
        if os.environ.get("FLIP_AT") == str(step):
            torch.neg_(self.net[3].weight.data)


@functools.cache
def _order():
    with tempfile.TemporaryDirectory() as folder:
        return cm6.Run(trained(Path(folder), spikes.some_rows(0))).exposures()["state"].reshape(-1, 32)


def ids_at(step, places):
    return _order()[step - 1, list(places)].tolist()


def planted_rows():
    """Two spoil the model, and a third has a far higher loss."""
    rows, ids = spikes.some_rows(0), [*ids_at(STEP, [7]), *ids_at(STEP + 2, [30])]
    rows["image"][ids] *= 80
    rows["label"][ids] = (rows["label"][ids] + 5) % 10
    rows["extra"][ids_at(STEP, [9])] = 1e5
    return rows, sorted(ids)


def trained(folder, rows, settings=(), task=spikes.Net):
    cm6.prepare_arrays(rows, folder / "data")
    own = {"train.micro_batch": 16, "train.max_steps": 80, "train.lr": 0.03, "run.checkpoint_every": 30}
    with contextlib.suppress(cm6.RunFailure):
        cm6.fit(task, folder / "data", folder / "run", own | {"run.pictures": False} | dict(settings), config="plain")
    return folder / "run"
