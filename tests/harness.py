"""Ways to run the trainer on the tests' small curriculum: in this process, or under a real torchrun."""

import json
import re
import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.job import CHECKOUT, Job, wait_for
from benchmarks.warm import WarmJob
from cm6.config.loading import read_request
from cm6.data.manifest import ENTRY
from cm6.files import sha256_file
from cm6.run.launch import launch
from cm6.store.checkpoint import read_checkpoint, write_checkpoint
from cm6.store.folder import RunFolder

# 360 entries in steps of 16. The last step has 8, which leaves half of the lanes empty.
STATES, ENTRIES, STEPS = 300, 360, 23
SETTINGS = (
    *("model.width=16", "model.heads=2", "model.dropout=0.1", "train.lanes=2", "train.micro_batch=8"),
    *("train.precision=fp32", "run.device=cpu", "run.checkpoint_every=5", "run.keep_last=100", "run.pictures=false"),
    "run.probe_every=",  # Probes are a third of the work. Only the reference has them, and must give the same bytes.
)
FOUR_LANES = "train.lanes=4", "train.micro_batch=4"  # A lane costs the same however few its rows.
LIGHT = f"model.kind={CHECKOUT}/tests/light.py:Light"  # for the fixture `light_data`

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]

SHARED_DATA = CHECKOUT.parent / "shared" / "data"
needs_real_data = pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="needs real games in ../shared/data")


def slow(*values):
    """A case of a test that only `make test-slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


@dataclass(frozen=True)
class Run(RunFolder):
    data: Path
    settings: tuple = ()

    def overrides(self, *settings):
        return [*SETTINGS, f"run.data={self.data}", *self.settings, *settings]

    def arguments(self, *settings):
        return ["--config", "tiny", "--run-dir", str(self.path), *(f"--set={s}" for s in self.overrides(*settings))]

    def request(self, *settings):
        return read_request("tiny", [*self.overrides(*settings), f"run.dir={self.path}"])

    def load(self, *settings):
        return self.request(*settings).config()

    def train(self, *settings, **options):
        launch(self.request(*settings), **options)
        return self

    def start(self, *settings, fault=None, cold=False, **options):
        """A torchrun in the background. `fault` is a function of tests/faults.py and its arguments.

        With `cold`, it and its workers start as they do for a user.
        """
        if fault:
            options |= {"script": CHECKOUT / "tests/faults.py", "environment": {"FAULT": json.dumps(fault)}}
        return (Job if cold else WarmJob)(self.arguments(*settings), **options)

    def torchrun(self, *settings, **options):
        with self.start(*settings, **options) as job:
            assert job.wait() == 0, job.output
        return self

    def wait_for_step(self, step):
        def reached():
            with suppress(FileNotFoundError):
                status = json.loads(self.status.read_text())
                return status["state"] == "running" and status["step"] >= step

        wait_for(reached, f"step {step}")

    @property
    def state(self):
        status = self.read_status()
        return status["state"], status["step"]

    @property
    def result(self):
        return self.final_state.read_bytes(), self.results.read_bytes()

    @property
    def report(self):
        return json.loads(self.results.read_text())

    def newest(self):
        return read_checkpoint(self.checkpoint(self.checkpoint_steps()[-1]))

    def rewrite_newest(self, change):
        """Alter the newest checkpoint and give it checksums that match again."""
        path = self.checkpoint(self.checkpoint_steps()[-1])
        checkpoint = torch.load(path, weights_only=True)
        change(checkpoint)
        write_checkpoint(path, checkpoint)


class Tamper:
    """A curriculum's files, open for writing."""

    def __init__(self, folder):
        self.folder, self.manifest = folder, json.loads((folder / "manifest.json").read_text())
        self.schedule = np.memmap(folder / "schedule.bin", ENTRY)
        for path in folder.glob("*.npy"):
            setattr(self, path.stem, np.load(path, mmap_mode="r+"))

    def reseal(self):
        self.manifest["schedule_sha256"] = sha256_file(self.folder / "schedule.bin")
        for file in self.manifest["dependencies"]:
            file["sha256"] = sha256_file(self.folder / file["path"])
        (self.folder / "manifest.json").write_text(json.dumps(self.manifest))


def two_nodes():
    """The flags with which two torchruns on this machine meet."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        endpoint = f"--rdzv-endpoint=127.0.0.1:{free.getsockname()[1]}"
    return ["--nnodes=2", "--rdzv-backend=c10d", endpoint, "--local-addr=127.0.0.1"]


def run_example(page):
    """The one block of Python on a page of the manual."""
    (code,) = re.findall(r"```python\n(.*?)```", (CHECKOUT / "docs" / page).read_text(), re.DOTALL)
    exec(code, names := {"__name__": "__main__"})
    return names


def logits(model, x):
    """Of a built-in model, for whole rows."""
    return model.predict(model.trunk(model.embed(x)), x)


def spied(folder, rank):
    """What the fault `spy` wrote down: x, y and the losses of each call."""
    return list(map(json.loads, (folder / f"rank{rank}").read_text().splitlines()))


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def flip_bit(path, place=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if place is None else place] ^= 1
    path.write_bytes(data)
