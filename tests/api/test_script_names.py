"""A script may have any name that a file may."""

import runpy
import sys

import pytest
import torch

import cm6 as api

SCRIPT = """
import torch
import cm6

class Line(cm6.Task):
    def __init__(self, data):
        super().__init__()
        self.net = torch.nn.Linear(1, 1)

    def forward(self, batch):
        return (self.net(batch) - 2 * batch) ** 2

if __name__ == "__main__":
    run = cm6.fit(Line, [torch.tensor([i / 8]) for i in range(8)], "run", {"train.micro_batch": 2, "run.device": "cpu"})
    weight = run.model().net.weight
"""


@pytest.mark.parametrize("stem", ["train-line", "train line (2)", "01.train.v2", ".line", "a:b+ü"])
def test_its_run_and_its_export_give_the_model(cm6, stem, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    weights = []
    for name in ("train_line", stem):
        (script := tmp_path / name / f"{name}.py").parent.mkdir()
        script.write_text(SCRIPT)
        monkeypatch.chdir(script.parent)
        weights.append(runpy.run_path(str(script), run_name="__main__")["weight"])
    cm6("export", "run", "--out", "export")
    weights += [api.Run(path).model(trust_code=True).net.weight for path in ("run", "export")]
    assert all(torch.equal(weight, weights[0]) for weight in weights[1:])
    assert cm6("compare", "run", "../train_line/run", "--json", status=1)["parting"]["settings"].keys() == {
        "model.kind"
    }


@pytest.mark.parametrize("kind", ["no-such:Line", ".relative:Line"])
def test_a_module_that_is_not_there_is_named(kind, tmp_path):
    with pytest.raises(api.UserError, match="there is no module"):
        api.fit(kind, [torch.zeros(1)], tmp_path / "run")
