"""A task is the user's own code wherever it lies, and however its script was started."""

import importlib
import sys

import pytest

import cm6
from cm6.store.checkpoint import read_checkpoint
from tests.loops import kinds

SOURCE = """
import torch
import cm6


class Halving(cm6.Task):
    def __init__(self, data):
        super().__init__()
        self.net = torch.nn.Linear(6, 2)

    def forward(self, batch):
        return cm6.cross_entropy(self.net(batch[0]), batch[1])

    def optimizers(self, settings):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1, threshold=0.9)
        return optimizer

    def after_validation(self, step, scores):
        self.plateau.step(scores["validation/loss"])
"""


@pytest.fixture(params=["installed by pip", "under a profiler"])
def task(request, tmp_path, monkeypatch):
    (library := tmp_path / "site-packages").mkdir()
    (library / "of_the_lab.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(library)
    monkeypatch.delitem(sys.modules, "of_the_lab", raising=False)
    if request.param == "installed by pip":
        return importlib.import_module("of_the_lab").Halving
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(library / "profiler.py"), raising=False)
    exec(SOURCE, names := {"__name__": "__main__"})
    return names["Halving"]


def test_its_scheduler_is_saved_through_a_pause(task, tmp_path):
    def fit(name, stop=None):
        settings = {"run.device": "cpu", "run.stop_after_step": stop}
        data = {"validation": kinds.points(15, seed=1), "passes": 6, "config": "plain"}
        return cm6.fit(task, kinds.Classifier.loader(), tmp_path / name, settings, **data)

    straight, _ = fit("straight"), fit("paused", stop=9)
    assert fit("paused").results == straight.results
    assert straight.results["exact"]
    last = read_checkpoint(max((tmp_path / "paused/checkpoints").glob("*.pt")))
    assert last["optimizer"]["optimizer0"]["param_groups"][0]["lr"] == pytest.approx(0.1 / 4)
