"""Blame under torchrun: the same answer on any number of processes, sharded or not, and through a real kill."""

import os
import shutil
import sys
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import cm6 as api
from benchmarks.warm import WarmJob
from tests.api.tasks import clear
from tests.harness import contents, slow
from tests.reruns.killing import kill_if_asked


class Averaged(api.Task):
    """Blocks for Muon and for sharding, with dropout and BatchNorm. In eval mode, it reads only its EMA."""

    def __init__(self, data):
        super().__init__()
        blocks = [nn.Sequential(nn.Linear(15, 15), nn.BatchNorm1d(15), nn.GELU(), nn.Dropout(0.01)) for _ in range(2)]
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(36, 15), *blocks, nn.Linear(15, 4))
        self.ema = AveragedModel(self.net, multi_avg_fn=get_ema_multi_avg_fn(0.5)).requires_grad_(False)

    def sharded_blocks(self):
        return [*self.net[2:4], *self.ema.module[2:4]]

    def forward(self, batch):
        return api.cross_entropy((self.net if self.training else self.ema)(batch["image"]), batch["label"])

    def after_step(self, step):
        for average, weight in zip(self.ema.parameters(), self.net.parameters(), strict=True):
            average.lerp_(weight, 0.5)
        for average, buffer in zip(self.ema.module.buffers(), self.net.buffers(), strict=True):
            average.copy_(buffer)


def trained(folder, settings):
    """The last step leaves a lane empty, and so does the last round of the validation set."""
    rows = clear(112, 0)
    rows["label"][::10] = (rows["label"][::10] + 1) % 4
    api.prepare_arrays(rows, folder / "data", validation=clear(40, 1), passes=3)
    shared = {"train.micro_batch": 16, "train.warmup_steps": 2, "train.optimizer": "batched_muon", "run.device": "cpu"}
    shared |= {"train.lr": 0.01, "train.muon_lr": 0.005}
    return api.fit(f"{__file__}:Averaged", folder / "data", folder / "run", shared | settings).path


def on_two(run, **environment):
    with WarmJob([run], script=Path(__file__), environment=environment) as job:
        return job.wait(), job.output


def on_one(run):
    """The forecasts and the check, which so short a run may fail."""
    try:
        check = api.Run(run).blame(top=10, trust_code=True).check
    except api.RunFailure as failure:
        check = failure.check
    return api.Run(run).blame(check=0, trust_code=True)["forecast"].tolist(), check


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("plain"), {})


@pytest.mark.parametrize(
    ("settings", "likeness"),
    [({}, 0.9999), slow({"train.shard": True}, 0.999), slow({"train.shard": True, "train.precision": "bf16"}, 0.9)],
    ids=["DDP", "FSDP", "bf16"],
)
def test_killed_on_two_processes_it_gives_the_answer_of_one(plain, tmp_path, settings, likeness, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)  # which only torchrun's processes then have
    run = trained(tmp_path, settings)
    alone, resumed = (shutil.copytree(run, tmp_path / name) for name in ("alone", "resumed"))
    expected, unsharded = on_one(alone), api.Run(plain).blame(check=0, trust_code=True)["forecast"]
    assert np.corrcoef(expected[0], unsharded)[0, 1] > likeness

    assert on_two(resumed, KILL_AT="17")[0] != 0
    assert list(resumed.glob("blame/unfinished-*/walk-0.safetensors"))
    states = list(resumed.glob("blame/states-*"))
    assert (on_one(resumed), list(resumed.glob("blame/states-*"))) == (expected, states)

    status, output = on_two(run)
    assert (status, output.count('"verdict"'), output.count("will take about")) == (not expected[1]["passed"], 1, 1), (
        output
    )
    left = contents(run / "blame")
    assert (on_one(run), contents(run / "blame")) == (expected, left)


def test_a_script_may_ask_on_rank_0_alone(plain):
    status, output = on_two(plain, ONLY_RANK="0")
    assert (status, output.count('"status": "PASS"')) == (0, 1), output


def blame_in_a_worker(run):
    from cm6.cli import main
    from cm6.run import replay

    kill_if_asked()
    if only := os.environ.get("ONLY_RANK"):
        replay._PATIENCE = timedelta(seconds=0.1)
        if os.environ["RANK"] != only:
            return 0
    return main(["blame", run, "--trust-code", "--top=10", "--json"])


if __name__ == "__main__":
    sys.exit(blame_in_a_worker(sys.argv[1]))
