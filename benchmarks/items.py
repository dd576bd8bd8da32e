"""`cm6.fit` on a Dataset of millions of items: its start, its memory, and a resume near the end."""

import argparse
import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import cm6
from benchmarks.measure import Cost, median_costs, python
from cm6.tables import table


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
    parser.add_argument("--go-to", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.go_to:
        run, length, step, arrays = arguments.go_to
        return _go_to(Path(run), int(length), int(step), arrays == "1")
    with tempfile.TemporaryDirectory() as scratch:
        print(at_scale(Path(scratch), arguments.rounds))


if __name__ == "__main__":
    main()
