"""What `cm6 diagnose` finds in runs with planted samples, in runs whose rate is too high, and in calm ones.

python -m benchmarks.spikes [--seed 3000]

The runs train a small network on scikit-learn's digits. A planted sample has far too large pixels and a wrong label.
A decoy has the highest loss of its run, but no gradient.
"""

import argparse
import contextlib
import io
import itertools
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

import cm6
from benchmarks.tasks import digits
from cm6.tables import table
from cm6.types import Report, Rows

STEPS, _SIZE, _EVERY = 200, 32, 50  # of a run, of a step, and between checkpoints


class Net(cm6.Task):
    def __init__(self, data: object, optimizer: str = "sgd", norm: bool = False) -> None:
        super().__init__()
        hidden = [
            nn.Linear(64, 64),
            nn.ReLU(),
            nn.Dropout(0.05),
            nn.Linear(64, 64),
            *[nn.LayerNorm(64)] * norm,
            nn.ReLU(),
        ]
        self.net, self.optimizer = nn.Sequential(*hidden, nn.Linear(64, 10)), optimizer

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        return functional.cross_entropy(self.net(batch["image"]), batch["label"], reduction="none") + batch["extra"]

    def optimizers(self, settings: Any) -> Any:
        return torch.optim.SGD(self.parameters(), settings.lr, 0.9) if self.optimizer == "sgd" else None


def some_rows(seed: int) -> Rows:
    """Each is trained on once."""
    rng, (images, labels) = np.random.default_rng(seed), digits().values()
    ids = rng.integers(len(labels), size=STEPS * _SIZE)
    noisy = images[ids] / 16 + rng.normal(0, 0.1, (len(ids), 64))
    return {"image": noisy.astype(np.float32), "label": labels[ids], "extra": np.zeros(len(ids), np.float32)}


def train(rows: Rows, folder: Path, seed: int, settings: dict[str, Any]) -> cm6.Run:
    own = {"train.micro_batch": _SIZE // 2, "train.seed": seed, "run.checkpoint_every": _EVERY, "run.keep_last": 9}
    with contextlib.suppress(cm6.RunFailure), contextlib.redirect_stdout(io.StringIO()):
        cm6.fit(Net, rows, folder, own | {"run.pictures": False} | settings, config="plain")
    return cm6.Run(folder, rows, Net)


def planted(clean: cm6.Run, seed: int) -> tuple[Rows, list[int], int]:
    """The rows of that run, the ids of the planted ones, and the step of the first. They lie within four steps."""
    rng, rows = np.random.default_rng(seed), some_rows(seed)
    order = clean.exposures()["state"].reshape(STEPS, _SIZE)
    step, count = int(rng.integers(60, STEPS - 20)), seed % 3 + 1
    decoy, *ids = (
        int(order[step - 1 + offset, place])
        for offset, place in zip([0, 0, *rng.integers(0, 4, count - 1)], rng.permutation(_SIZE), strict=False)
    )
    rows["image"][ids] *= rng.uniform(40, 120, (count, 1))
    rows["label"][ids] = (rows["label"][ids] + rng.integers(1, 10, count)) % 10
    rows["extra"][decoy] = 1e4 * (seed % 2)
    return rows, sorted(ids), step


def jumps(run: cm6.Run, step: int) -> bool:
    """By a rule of its own, so that no case is left out for diagnose having missed it."""
    if run.status and run.status["state"] == "failed":
        return True
    fed = run.exposures()
    medians = np.array([np.median(fed["loss"][fed["step"] == one]) for one in range(1, STEPS + 1)])
    later = np.sort(medians[step:][:12])[-2] if step else np.max(medians[30:] - np.minimum.accumulate(medians)[30:])
    return bool(later > (np.median(medians[step - 11 : step - 1]) if step else 0) + 0.7)


def _cases(folder: Path, first_seed: int) -> Iterator[tuple[str, cm6.Run, list[int]]]:
    seeds, found = itertools.count(first_seed), Counter[str]()
    while found["planted"] < 30:
        seed = next(seeds)
        rows, ids, step = planted(train(some_rows(seed), folder / f"clean {seed}", seed, {}), seed)
        run = train(rows, folder / f"planted {seed}", seed, {"train.lr": 0.03})
        fed = run.exposures()  # If the model happens to predict a planted label, that sample has no gradient.
        if jumps(run, step) and (fed["loss"][np.isin(fed["state"], ids)] > 1).all():
            found["planted"] += 1
            yield "planted", run, ids
    while found["rate too high"] < 10:
        seed = next(seeds)
        optimizer, lr = ("sgd", 0.6) if found["rate too high"] % 2 else ("adamw", 0.3)
        settings = {"model.options.optimizer": optimizer, "train.lr": lr, "train.warmup_steps": STEPS}
        if jumps(run := train(some_rows(seed), folder / f"fast {seed}", seed, settings), 0):
            found["rate too high"] += 1
            yield "rate too high", run, []
    for number, seed in zip(range(20), seeds, strict=False):
        rows, (optimizer, lr) = some_rows(seed), (("sgd", 0.03) if number % 2 else ("adamw", 0.003))
        rows["extra"][np.random.default_rng(seed).integers(len(rows["extra"]), size=number % 4)] = 1e4
        yield (
            "calm",
            train(rows, folder / f"calm {seed}", seed, {"model.options.optimizer": optimizer, "train.lr": lr}),
            [],
        )


def _cost(report: Report) -> float:
    """As a share of three times the steps since its checkpoint, and 300 more."""
    return report["steps_taken"] / (
        3 * ((report["jump_step"] or 0) - (report["checkpoint"] or 0)) + 300 if report["jump_step"] else 300
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=3000, help="the first; diagnose was tuned on lower ones")
    counts, causes, costs = Counter[tuple[str, str]](), dict[str, Counter[str]](), dict[str, float]()
    with tempfile.TemporaryDirectory() as scratch:
        for kind, run, ids in _cases(Path(scratch), parser.parse_args().seed):
            with contextlib.redirect_stderr(io.StringIO()):
                report = run.diagnose()
            counts[kind, "exact"] += report["states"] == ids
            counts[kind, "among"] += set(ids) <= set(report["states"])
            causes.setdefault(kind, Counter())[report["cause"]] += 1
            costs[kind] = max(costs.get(kind, 0), _cost(report))
            if report["states"] != ids:
                print(f"{run.path.name}: planted {ids}, named {report['states']}. {report['verdict']}")
    rows = [
        (
            kind,
            ", ".join(f"{count} {cause}" for cause, count in found.items()),
            counts[kind, "exact"],
            counts[kind, "among"],
            f"{costs[kind]:.2f}",
        )
        for kind, found in causes.items()
    ]
    print(
        table(rows, ("runs", "causes", "exactly the planted samples", "all of them named", "largest cost ÷ the budget"))
    )


if __name__ == "__main__":
    main()
