"""`cm6.fit` on a Dataset: JPEG files beside plain DDP with a DataLoader, and a resume and memory at scale."""

import argparse
import json
import shutil
import statistics
import tempfile
import time
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import cm6
from benchmarks.measure import Cost, alternating, median_costs, python
from benchmarks.tasks import Images
from cm6.tables import table

_ROWS, _STEPS, _WARM_UP = 32, 80, 10
_TIMES: list[float] = []


class Photos(Dataset[dict[str, Any]]):
    def __init__(self, folder: Path) -> None:
        self.files = sorted(folder.glob("*.jpg"))

    def __len__(self) -> int:
        return 2 * _ROWS * _STEPS

    def __getitem__(self, index: int) -> dict[str, Any]:
        image = Image.open(self.files[index % len(self.files)])
        left, top = (int(torch.randint(side - 127, ())) for side in image.size)
        pixels = np.array(image.resize((32, 32), box=(left, top, left + 128, top + 128)), np.float32)
        channels = torch.from_numpy(pixels).permute(2, 0, 1)
        return {"image": channels.flip(2) if torch.rand(()) < 0.5 else channels, "label": index % 10}


class Timed(Images):
    def after_step(self, step: int) -> None:
        _TIMES.append(time.perf_counter())


class Numbers:
    def __init__(self, length: int) -> None:
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> dict[str, int]:
        return {"x": index}


class Line(cm6.Task):
    def __init__(self, data: object) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        return (self.weight * (batch["x"] % 7)).square()


def _with_cm6(photos: Photos, workers: int, run: Path) -> None:
    cm6.fit(Timed, photos, run, {"train.micro_batch": _ROWS, "run.workers": workers, "run.device": "cpu"})


def _plainly(photos: Photos, workers: int, run: Path) -> None:
    torch.distributed.init_process_group("gloo")
    model = DistributedDataParallel(Images(None))  # type: ignore[arg-type]
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for batch in DataLoader(photos, _ROWS, sampler=DistributedSampler(photos), num_workers=workers):
        optimizer.zero_grad()
        model(batch).loss.mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        _TIMES.append(time.perf_counter())
    torch.distributed.destroy_process_group()


def _rate(rival: str, folder: Path, workers: int) -> float:
    """Rows a second, up to where the workers begin to run out of work."""
    shutil.rmtree(folder / "run", ignore_errors=True)
    torchrun = "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2", "-m", __spec__.name
    lines = python(*torchrun, "--rival", rival, folder, workers).output.splitlines()
    times = json.loads(next(line for line in lines if line.startswith("[")))[_WARM_UP:-_WARM_UP]
    return 2 * _ROWS / statistics.fmean(after - before for before, after in pairwise(times))


def beside_a_loader(folder: Path, rounds: int) -> str:
    rng, rows = np.random.default_rng(0), []
    for number in range(256):
        pixels = rng.integers(0, 256, (*rng.integers(20, 50, 2), 3), np.uint8)
        Image.fromarray(pixels).resize(tuple(rng.integers(200, 400, 2).tolist())).save(folder / f"{number}.jpg")
    for workers in (0, 1):
        ours, theirs = alternating(rounds, *(partial(_rate, name, folder, workers) for name in ("cm6", "plain")))
        rows.append((workers, round(ours), round(theirs), f"{ours / theirs:.3f}"))
    return table(rows, ("workers for each of two ranks", "cm6's rows a second", "plain DDP's", "ratio"))


def _go_to(run: Path, length: int, step: int, arrays: bool) -> None:
    data = {"x": np.arange(length)} if arrays else Numbers(length)
    settings = {"train.micro_batch": 5000 if arrays else 64, "run.stop_after_step": step, "run.device": "cpu"}
    cm6.fit(Line, data, run, settings)


def at_scale(folder: Path, rounds: int) -> str:
    """The resumes are of a dict of arrays, which reaches 90% in seconds. Fetching costs the same wherever it is."""

    def launch(name: str, length: int, step: int, source: Path | None = None) -> Cost:
        shutil.rmtree(folder / name, ignore_errors=True)
        if source:
            shutil.copytree(source, folder / name)
        return python("-m", __spec__.name, "--go-to", folder / name, length, step, int(name != "items"))

    for step in (100, 900):
        launch(f"{step}", 10**7, step)
    costs = median_costs(
        rounds,
        *(partial(launch, "items", length, 1) for length in (10**6, 10**7)),
        *(partial(launch, "resumed", 10**7, step + 1, folder / f"{step}") for step in (100, 900)),
    )
    names = "start, 1 million items", "start, 10 million", "resume, 10% into 10 million", "resume, 90% into them"
    rows = [(name, f"{c.seconds:.2f}", round(c.private_bytes / 1e6)) for name, c in zip(names, costs, strict=True)]
    return table(rows, ("a launch with one step", "seconds", "MB"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=("loader", "scale"))
    parser.add_argument("--rival", nargs=3, help=argparse.SUPPRESS)
    parser.add_argument("--go-to", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rival:
        name, folder, workers = arguments.rival
        (_with_cm6 if name == "cm6" else _plainly)(Photos(Path(folder)), int(workers), Path(folder, "run"))
        print(json.dumps(_TIMES) + "\n", end="")
    elif arguments.go_to:
        run, length, step, arrays = arguments.go_to
        _go_to(Path(run), int(length), int(step), arrays == "1")
    else:
        for name, part in {"loader": beside_a_loader, "scale": at_scale}.items():
            with tempfile.TemporaryDirectory() as scratch:
                print(part(Path(scratch), arguments.rounds) if arguments.only in (None, name) else "", flush=True)


if __name__ == "__main__":
    main()
