"""How well blame foresees real reruns and what it costs, and how often it and `cm6 effect` find what isn't there."""

import argparse
import contextlib
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.stats import spearmanr
from torch import nn

import cm6
from benchmarks import blamed_runs
from benchmarks.blamed_runs import Case, Inputs
from benchmarks.measure import python
from cm6.api.blaming import about_rows
from cm6.api.callers_process import in_a_callers_process
from cm6.blame.answer import Options, open_inquiry
from cm6.blame.check import Check
from cm6.blame.inquiry import Inquiry
from cm6.data.opening import open_curriculum
from cm6.effect.verdict import judged
from cm6.model.trained import Trained
from cm6.run.replay import open_replay
from cm6.step.optim.lr_schedule import lr_scale
from cm6.store.folder import RunFolder
from cm6.tables import Cell, table
from cm6.types import Array, Rows

Lines = Iterator[tuple[Cell, ...]]

# For bergson, whose exact derivative needs a large epsilon and no dropout.
_SMOOTH = {
    **{"train.lanes": 1, "train.micro_batch": 20, "train.max_steps": 6, "train.precision": "fp32", "train.lr": 2e-4},
    **{"train.warmup_steps": 2, "train.weight_decay": 0, "train.clip_norm": None, "train.adam_epsilon": 1e-3},
    "model.options.config": dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0),
}
_RUNS: dict[str, Callable[[Inputs], Case]] = {
    "chat": blamed_runs.chat,
    "hf": blamed_runs.wikitext,
    "convnet": blamed_runs.fashion,
    "text": blamed_runs.text,
    "chess": blamed_runs.chess,
    "convnet-squared": partial(blamed_runs.fashion, squared_error=True),
    "digits": blamed_runs.digits,
    "wikitext-smooth": partial(blamed_runs.wikitext, settings=_SMOOTH),
}


def _cases(inputs: Inputs, names: list[str]) -> Iterator[tuple[str, Case]]:
    for name in names:
        (folder := inputs.folder / name).mkdir()
        yield name, _RUNS[name](replace(inputs, folder=folder))
        shutil.rmtree(folder)


@contextlib.contextmanager
def _asked(case: Case) -> Iterator[tuple[Inquiry, Array]]:
    """With the forecasts, by target and state."""
    trained = Trained(case.run.path, trust_code=True)
    question = partial(about_rows, trained=trained, rows=case.targets, each=True)
    with in_a_callers_process(), open_inquiry(trained, question, Options()) as (inquiry, _):
        yield inquiry, np.array([credits.by_state(1) for credits in inquiry.credits()])


def lists(inputs: Inputs, arguments: argparse.Namespace) -> Lines:
    """Each target's helpful list, beside a search's list of that length. The figures are means over the targets."""
    yield "", "steps", "listed", "pass", "forecast", "real rise", "search's", "ratio", "placebos' spread"
    for name, case in _cases(inputs, arguments.runs or list(_RUNS)[:6]):
        with _asked(case) as (inquiry, forecasts):
            check = Check(inquiry.context.curriculum, inquiry.context.plan, 1, Options.check, None)
            rows, size = check.report(forecasts, partial(inquiry.real_changes, 1), each=True)["rows"], check.list_size()
            searched = enumerate(np.sort(case.searched()[:, :size]))
            theirs = np.mean([inquiry.real_changes(1, ids, [target]) for target, ids in searched])
        passed, forecast, real = (
            np.mean([row["helpful"][key] for row in rows]) for key in ("passed", "forecast", "real")
        )
        spread = np.mean([np.std(row["real"], ddof=1) for row in rows])
        figures = (f"{figure:.3g}" for figure in (forecast, real, theirs, real / theirs, spread))
        yield name, case.run.steps[-1], size, f"{passed * len(rows):.0f} of {len(rows)}", *figures


def lds(inputs: Inputs, arguments: argparse.Namespace) -> Lines:
    """Each rerun is without a random 1% of the states that were trained on."""
    yield "", "steps", "targets", f"LDS over {arguments.reruns} reruns", "the lowest"
    for name, case in _cases(inputs, arguments.runs or ["digits", "wikitext-smooth"]):
        fed, rng = np.unique(case.run.exposures()["state"]), np.random.default_rng(inputs.seed)
        sets = [np.sort(rng.choice(fed, max(1, round(len(fed) / 100)), replace=False)) for _ in range(arguments.reruns)]
        with _asked(case) as (inquiry, forecasts):
            real = np.array([inquiry.real_changes(1, ids, range(len(forecasts))) for ids in sets])
        scores = [
            spearmanr([row[ids].sum() for ids in sets], real[:, at]).statistic for at, row in enumerate(forecasts)
        ]
        yield name, case.run.steps[-1], len(scores), f"{np.mean(scores):.3f}", f"{min(scores):.3f}"


def shuffled(inputs: Inputs, arguments: argparse.Namespace) -> Lines:
    """The check with real reruns, on forecasts that have been dealt out to the wrong states."""
    case, rng = blamed_runs.digits(inputs, passes=2), np.random.default_rng(inputs.seed)
    with _asked(case) as (inquiry, forecasts):
        check = Check(inquiry.context.curriculum, inquiry.context.plan, 1, Options.check, None)

        def passes(target: int, values: Array) -> bool:
            return check.report(values[None], lambda ids, _: inquiry.real_changes(1, ids, [target]))["passed"]

        yield "forecasts", "trials", "passes"
        yield "as they are", len(forecasts), sum(passes(*pair) for pair in enumerate(forecasts))
        targets = np.arange(200) % len(forecasts)
        yield "shuffled", len(targets), sum(passes(at, rng.permutation(forecasts[at])) for at in targets.tolist())


def _seconds(work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _steps_seconds(run: cm6.Run) -> float:
    """Of the run's steps alone, with nothing recorded, scored or saved."""
    with in_a_callers_process(), open_replay(RunFolder(run.path), None, None, trust_code=True) as again:
        return _seconds(lambda: sum(1 for _ in again.take(range(1, run.steps[-1] + 1))))


def _question(case: Case, number: int) -> float:
    return _seconds(partial(case.run.blame, {name: array[[number]] for name, array in case.targets.items()}, check=0))


def cost(inputs: Inputs, arguments: argparse.Namespace) -> Lines:
    """Of a whole call of `Run.blame` without the check. The later questions and the steps take turns."""
    yield "", "the steps take", "the first question", "a later one", "÷ the steps"
    for name, case in _cases(inputs, arguments.runs or list(_RUNS)[:6]):
        first = _question(case, 0)
        steps, later = np.median([(_steps_seconds(case.run), _question(case, number)) for number in (1, 2)], axis=0)
        yield name, *(f"{seconds:.1f} s" for seconds in (steps, first, later)), f"{later / steps:.2f}"


def bergson(inputs: Inputs, arguments: argparse.Namespace) -> Lines:
    """With bergson on the path. Its MAGIC takes the same steps, and each starts from nothing but the run."""
    yield "", "seconds", "÷ bergson", "rank correlation of the two"
    for _, case in _cases(inputs, ["wikitext-smooth"]):
        target, answers = {name: array[:1] for name, array in case.targets.items()}, []
        ours = _seconds(lambda: answers.append(case.run.blame(target, check=0)["forecast"]))  # noqa: B023
        theirs = _seconds(lambda: answers.append(_bergson(case.run, target, case.run.path.with_name("bergson"))))  # noqa: B023
        agreement = spearmanr(*(one[case.run.exposures()["state"]] for one in answers)).statistic
        yield "cm6", f"{ours:.1f}", f"{ours / theirs:.2f}", f"{agreement:.3f}"
        yield "bergson", f"{theirs:.1f}", "1", ""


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


def memory(inputs: Inputs, arguments: argparse.Namespace) -> Lines:
    """The peak of one process that trains a run, and of one that blames it."""
    yield "", "trained weights, MB", "training, MB", "blame, MB"
    for name, case in _cases(inputs, arguments.runs or ["chat", "hf"]):
        run, again = case.run.path, case.run.path.with_name("again")
        training = python("-m", "cm6", "train", f"--config={run / 'config.yaml'}", f"--run-dir={again}")
        np.savez(rows := run.with_name("rows.npz"), allow_pickle=False, **case.targets)
        blaming = python("-m", "cm6", "blame", run, f"--rows={rows}", "--check=0", "--trust-code")
        trained = sum(weight.nbytes for weight in case.run.model().parameters() if weight.requires_grad)
        yield name, trained // 10**6, training.private_bytes // 10**6, blaming.private_bytes // 10**6


def effect(inputs: Inputs, arguments: argparse.Namespace) -> Lines:
    """A random list has 199 placebos. Each of those 200 reruns is the branch of one trial, beside some others."""
    rng, run = np.random.default_rng(inputs.seed), blamed_runs.digits(inputs, passes=4).run
    report = run.effect(without=rng.choice(1400, 28, replace=False), placebos=199)
    reruns, target = [report, *report["placebos"]], report["target"]
    changes = [target["change"], *target["placebo_changes"]]
    yield "placebos", "false verdicts on the target, in 200 trials", "on either of the two sets"
    for count in (3, 4, 10):
        verdicts = []
        for branch in range(len(reruns)):
            trial = np.append(branch, rng.choice(np.delete(np.arange(len(reruns)), branch), count, replace=False))
            own = target | {"change": changes[trial[0]], "placebo_changes": [changes[at] for at in trial[1:]]}
            verdicts.append(judged([reruns[at] for at in trial], list(trial[:, None]), own))
        on_target = sum(verdict["target"]["beyond_placebos"] for verdict in verdicts)
        yield count, on_target, sum(any(verdict["beyond_placebos"].values()) for verdict in verdicts)


def main() -> None:
    parts = {one.__name__: one for one in (lists, lds, shuffled, cost, bergson, memory, effect)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", nargs="?", type=Path, default=Path(), metavar="DATA", help="see docs/measurements.md")
    parser.add_argument("--runs", nargs="+", choices=_RUNS)
    parser.add_argument("--targets", type=int, default=5)
    parser.add_argument("--reruns", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        inputs = Inputs(Path(folder), arguments.data, arguments.seed, arguments.targets)
        header, *rows = parts[arguments.part](inputs, arguments)
    print(table(rows, list(map(str, header))))


if __name__ == "__main__":
    main()
