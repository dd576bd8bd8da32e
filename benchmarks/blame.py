"""How well blame foresees real reruns and what it costs, and how often `cm6 effect` finds what isn't there."""

import argparse
import contextlib
import io
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.stats import spearmanr
from sklearn.datasets import load_digits
from torch import Tensor, nn

import cm6
from benchmarks.measure import CORES, logged, python
from cm6.branch.branching import branch
from cm6.branch.effect import judged
from cm6.data.opening import open_curriculum
from cm6.step.lr_schedule import lr_scale
from cm6.store.folder import RunFolder
from cm6.tables import Cell, table
from cm6.text.tokenizing import prepare_text
from cm6.types import Array, Rows

# Passes over 1,400 digits, and what differs from the defaults and a batch of 64.
_RUNS: dict[str, tuple[float, dict[str, Any]]] = {
    "as it is": (9, {}),
    "bf16": (9, {"train.precision": "bf16"}),
    "Muon": (9, {"train.optimizer": "batched_muon"}),
    "ReLU": (9, {"model.options.relu": True}),
    "5 times as long": (45, {}),
    "batch 8": (4.5, {"train.micro_batch": 8}),
    "rate 0.03": (9, {"train.lr": 0.03}),
    "rate 0.03, batch 256": (36, {"train.lr": 0.03, "train.micro_batch": 256}),
    "rate 0.03, epsilon 0.01": (9, {"train.lr": 0.03, "train.adam_epsilon": 0.01}),
}
_BATCH = {"train.lanes": 1, "train.micro_batch": 64}
_TEST_ROWS = 12


class Digits(cm6.Task):
    def __init__(self, data: object, width: int = 128, relu: bool = False) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(64, width), nn.ReLU() if relu else nn.GELU(), nn.Dropout(0.1), nn.Linear(width, 10)
        )

    def matrices(self) -> list[nn.Parameter]:
        return [self.get_parameter("net.0.weight")]

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self.net(batch["x"]), batch["y"], reduction="none")


def _fit(*arguments: Any) -> cm6.Run:
    with contextlib.redirect_stdout(io.StringIO()):
        return cm6.fit(*arguments)


def _on_digits(folder: Path, passes: float, settings: dict[str, Any]) -> tuple[cm6.Run, Rows]:
    (x, y), order = load_digits(return_X_y=True), np.random.default_rng(0).permutation(1797)
    training, test = ({"x": x[part].astype("f4") / 16, "y": y[part]} for part in np.split(order, [1400]))
    cm6.prepare_arrays(training, folder / "data", validation=test, passes=passes)
    run = _fit(Digits, folder / "data", folder / "run", _BATCH | settings)
    return run, {name: array[:_TEST_ROWS] for name, array in test.items()}


def _checked(run: cm6.Run, rows: Rows, reruns: int) -> tuple[dict[str, Any], int | None]:
    """And the step from which the forecasts hold."""
    try:
        return run.blame(rows, each=True, check=reruns).check or {}, 1
    except cm6.RunFailure as failure:
        return vars(failure)["check"], vars(failure)["from_step"]


def _lds(check: dict[str, Any]) -> str:
    return "chaotic" if check["lds"] is None else f"{check['lds']:.3f}"


def digits(folder: Path, arguments: argparse.Namespace) -> Iterator[tuple[Cell, ...]]:
    yield "", "steps", "LDS", "holds from step"
    for name, (passes, settings) in _RUNS.items():
        run, rows = _on_digits(folder / name, passes, settings)
        check, first = _checked(run, rows, arguments.reruns)
        yield name, run.steps[-1], _lds(check), first or "none"


def memory(folder: Path, arguments: argparse.Namespace) -> Iterator[tuple[Cell, ...]]:
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])  # The command imports this file for its task.
    yield "steps", "peak MB"
    for passes in (2, 20):
        run = _on_digits(folder / f"{passes}", passes, {"model.options.width": 8192, "train.lr": 1e-4})[0]
        cost = python("-m", "cm6", "blame", run.path, f"--task={__file__}:Digits", "--check=0", cwd=folder)
        yield run.steps[-1], cost.private_bytes // 10**6


def effect(folder: Path, arguments: argparse.Namespace) -> Iterator[tuple[Cell, ...]]:
    """Of 40 placebos of one list, each trial takes one for the branch."""
    run, rng, paths = _on_digits(folder, 4, {})[0], np.random.default_rng(0), [folder / f"{n}" for n in range(40)]
    np.savetxt(folder / "list.txt", rng.choice(1400, 28, replace=False), "%d")
    for seed, path in enumerate(paths):
        branch(run.path, path, folder / "list.txt", seed)
        _fit(Digits, folder / "data", path, _BATCH)
    report, lists = run.effect(*paths), [np.loadtxt(path / "without.txt", int) for path in paths]
    changes = [report, *report["placebos"]]
    yield "placebos", "false verdicts in 200 trials"
    for count in (3, 5, 10):
        trials = (rng.choice(len(paths), 1 + count, replace=False) for _ in range(200))
        verdicts = (judged([changes[at] for at in preflight], [lists[at] for at in preflight]) for preflight in trials)
        yield count, sum(any(verdict["beyond_placebos"].values()) for verdict in verdicts)


def _timed(work: Callable[[], Any]) -> tuple[Any, float]:
    started = time.perf_counter()
    return work(), time.perf_counter() - started


def text(folder: Path, arguments: argparse.Namespace) -> Iterator[tuple[Cell, ...]]:
    """With bergson on the path, its MAGIC differentiates the same steps and is held to the same reruns.

    Dropout is off, as in bergson.
    """
    prepare_text([arguments.text], folder / "data", arguments.model, 16, validation_share=0.001, workers=1)
    settings = {"model.options.name": arguments.model, "train.lanes": 1, "train.micro_batch": 20, "train.max_steps": 6}
    settings |= {"train.precision": "fp32", "train.warmup_steps": 2, "train.weight_decay": 0, "train.clip_norm": None}
    settings |= {
        "run.log_every": 1,
        "model.options.config": dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0),
    }
    settings |= {"train.threads": len(CORES), "train.lr": arguments.lr, "train.adam_epsilon": arguments.epsilon}
    run, training = _timed(partial(_fit, "hf", folder / "data", folder / "run", settings))
    held_out = open_curriculum(folder / "data").validation()
    one, several = ({name: array[::-1][:count].copy() for name, array in held_out.items()} for count in (1, 3))
    ours, single = _timed(partial(run.blame, one, check=0))
    further = (_timed(partial(run.blame, several, each=True, check=0))[1] - single) / 2
    yield "", "seconds", "trainings", "LDS"
    steps = 120 / logged(RunFolder(run.path), "speed/rows_per_second")
    yield f"training, of which the steps take {steps:.1f}", f"{training:.1f}", "1", ""
    theirs, seconds = _timed(partial(_bergson, run, one, folder / "bergson")) if arguments.bergson else (np.empty(0), 0)
    check = _checked(run, several, arguments.reruns)[0]
    yield (
        f"each further target; the LDS is of {len(several['x'])}",
        f"{further:.1f}",
        f"{further / training:.1f}",
        _lds(check),
    )
    for name, forecast, taken in (("cm6", ours["forecast"], single), ("bergson", theirs, seconds))[
        : 1 + arguments.bergson
    ]:
        lds = spearmanr([forecast[states].sum() for states in check["sets"]], check["real_by_row"][0]).statistic
        yield f"{name}, one target", f"{taken:.1f}", f"{taken / training:.1f}", f"{lds:.3f}"


def _bergson(run: cm6.Run, target: Rows, folder: Path) -> Array:
    import datasets
    import torchopt
    import transformers
    from bergson.magic.data_stream import DataStream
    from bergson.magic.trainer import BackwardState, Trainer
    from bergson.utils.math import weighted_causal_lm_ce

    settings, order, windows = run.config.train, run.exposures()["state"], open_curriculum(folder.parent / "data")
    torch.set_num_threads(settings.threads)
    rows = windows.rows(order, 0 * order)
    tokens, wanted = (np.column_stack([some["x"], some["y"][:, -1]]).astype(int) for some in (rows, target))
    stream = DataStream(datasets.Dataset.from_dict({"input_ids": tokens.tolist()}), settings.micro_batch)
    name: Any = run.config.model.options["name"]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    model.loss_function = weighted_causal_lm_ce

    def rate(done: Any) -> float:
        return settings.lr * lr_scale(int(done) + 1, len(stream), settings)

    betas = settings.beta1, settings.beta2
    trainer, state = Trainer.initialize(model, torchopt.adamw(rate, betas, settings.adam_epsilon, 0, eps_root=1e-24))
    state = trainer.train(state, stream, inplace=True, save_dir=str(folder))
    weights = {name: weight.detach().requires_grad_() for name, weight in state.params.items()}
    logits = torch.func.functional_call(model, weights, (torch.tensor(wanted[:, :-1]),)).logits
    gradients = torch.autograd.grad(
        nn.functional.cross_entropy(logits.mT, torch.tensor(wanted[:, 1:])), list(weights.values())
    )
    moments = [
        one for one in torchopt.pytree.tree_iter(state.opt_state) if torch.is_tensor(one) and one.is_floating_point()
    ]
    stream.requires_grad = True
    first = BackwardState(
        dict(zip(weights, gradients, strict=True)),
        list(map(torch.zeros_like, moments)),
        torch.zeros_like(stream.weights),
    )
    by_entry = trainer.backward(str(folder), stream, first, state, inplace=True).weight_grads
    return np.bincount(order, -by_entry.detach().numpy(), windows.states)


def main() -> None:
    parser, parts = (
        argparse.ArgumentParser(description=__doc__),
        {one.__name__: one for one in (digits, text, memory, effect)},
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("text", nargs="?", type=Path, metavar="WIKITEXT")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--lr", type=float, default=2e-4)
    parser.add_argument("--epsilon", type=float, default=1e-3)
    parser.add_argument("--reruns", type=int, default=50)
    parser.add_argument("--bergson", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        header, *rows = parts[arguments.part](Path(folder), arguments)
    print(table(rows, list(map(str, header))))


if __name__ == "__main__":
    main()
