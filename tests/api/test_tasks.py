"""A user's task trains exactly, or is refused by name with nothing written."""

import re
import subprocess
import sys

import numpy as np
import pytest
import torch

import cm6
from benchmarks.job import CHECKOUT
from cm6.data.plan import Plan
from cm6.errors import RunFailure, UserError
from cm6.step.forward import TaskRunner
from cm6.step.optim.optimizer_set import OptimizerSet
from cm6.store.checkpoint import read_checkpoint
from cm6.users_code import TaskError
from tests.api import tasks
from tests.harness import DEVICES, Run


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "settings",
    ["Awkward", "Awkward train.optimizer=muon model.options.dtype=bfloat16", "Particular train.precision=bf16"],
)
def test_a_task_gives_the_same_bytes_on_one_two_and_four_processes(run_of, settings, device):
    straight, moved = (run_of(*settings.split(), f"run.device={device}") for _ in range(2))
    moved.torchrun("run.stop_after_step=3").train("run.stop_after_step=4", "run.validate_every=1")
    assert moved.torchrun(processes=4).result == straight.train().result
    assert moved.losses.read_bytes() == straight.losses.read_bytes()


@pytest.mark.parametrize("optimizer", ["muon", "batched_muon", "adamw"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
def test_each_optimizer_trains_every_used_weight_and_leaves_the_frozen_ones(run_of, optimizer, dtype):
    settings = f"train.optimizer={optimizer}", f"model.options.dtype={dtype}", "train.weight_decay=0", "train.lr=0.03"
    run = run_of("Awkward", *settings).train()
    first, last = (read_checkpoint(run.checkpoint(step))["model"] for step in (0, 10))
    unchanged = {name.partition(".")[0] for name in first if torch.equal(first[name], last[name])}
    assert unchanged == {"frozen", "never", "lazy", "mask"}
    losses = run.newest()["metrics"]["steps"]["loss"]
    assert losses[-3:].mean() < 0.8 * losses[0]

    model = cm6.Run(run.path).model(tasks.Awkward)
    assert (model.head.weight is model.words.weight, model.head.weight.dtype) == (True, getattr(torch, dtype))
    torch.testing.assert_close(model.state_dict(), last, rtol=0, atol=0)


def test_lanes_add_up_whatever_a_weights_layout_and_a_frozen_part_stays_in_eval_mode(run_of):
    one_step = "train.max_steps=1", "train.warmup_steps=0"
    whole, split = run_of("Strided", "train.lanes=1", "train.micro_batch=16"), run_of("Strided")
    torch.testing.assert_close(*(run.train(*one_step).newest()["model"] for run in (whole, split)))
    assert run_of("Strided").train("run.validate_every=2").result == run_of("Strided").torchrun().result


def test_a_module_that_notes_its_mode_is_told_when_a_validation_ends():
    class Noting(tasks.Plain):
        def train(self, mode=True):
            self.hashes_of_step = mode
            return super().train(mode)

    with TaskRunner(task := Noting(None), torch.device("cpu"), bf16=False).evaluating():
        assert task.hashes_of_step is False
    assert task.hashes_of_step is True


def test_torchs_own_transformer_validates_with_a_mask_in_bf16(run_of):
    assert run_of("Masked", "train.precision=bf16").train().report["metrics"]["validation"]["all"]["states"] == 10


def test_fit_returns_an_ended_run_and_refuses_autocast_and_missing_files(arrays, tmp_path):
    first, again = (cm6.fit(tasks.Plain, arrays, tmp_path / "run") for _ in range(2))
    assert first.results == again.results
    with torch.autocast("cpu"), pytest.raises(UserError, match=r"called under torch\.autocast"):
        cm6.fit(tasks.Plain, arrays, tmp_path / "other")
    with pytest.raises(UserError, match="No such file"):
        cm6.prepare_arrays(tmp_path / "no.npz", tmp_path / "data")
    with pytest.raises(UserError, match="--passes must"):
        cm6.prepare_arrays({"x": [1]}, tmp_path / "data", passes="2")


def test_a_lazy_norm_starts_from_fresh_statistics(arrays, tmp_path):
    class Lazy(tasks.Plain):
        def __init__(self, data):
            super().__init__(data)
            self.net.insert(0, torch.nn.LazyBatchNorm2d())

    run = cm6.fit(Lazy, arrays, tmp_path / "run", {"train.micro_batch": 25})
    first, last = (run.model(step=step).net[0] for step in (0, 3))
    assert (first.running_mean.item(), first.running_var.item(), first.num_batches_tracked) == (0, 1, 0)
    assert (last.running_mean.item() > 0.2, last.num_batches_tracked) == (True, 3)


def test_muon_takes_the_hidden_linear_layers_that_are_trained():
    task = tasks.Awkward(None)
    task.lazy = torch.nn.Linear(8, 1)
    names = {weight: name for name, weight in task.named_parameters()}
    settings = cm6.config.settings.TrainSettings(optimizer="muon")
    optimizers = OptimizerSet(task, settings, Plan(1, settings), bf16=False)
    muon, adamw = (
        [[names[w] for w in group["params"]] for group in one.param_groups] for one in optimizers.by_name.values()
    )
    assert muon == [["hidden.weight", "rare.weight", "never.weight"]]
    assert adamw[1] == ["convolution.weight", "lazy.weight"]
    assert "words.weight" in adamw[0]


def test_weights_an_objective_and_an_own_optimizer_give_the_step_of_plain_torch(tmp_path):
    class Steady(tasks.Particular):
        augment = cm6.Task.augment

        def optimizers(self, settings):
            return torch.optim.SGD(self.parameters(), 0.5)

    rows = tasks.some_arrays(13)
    rows["words"][0] = 0  # a row that is all padding
    cm6.prepare_arrays(rows, tmp_path / "data")
    settings = {"train": {"micro_batch": 8, "clip_norm": None, "warmup_steps": 0, "precision": "fp32"}}
    run = cm6.fit(Steady, tmp_path / "data", tmp_path / "run", settings | {"run.device": "cpu"})

    plain, batch = run.model(step=0), {name: torch.tensor(array) for name, array in rows.items()}
    answer = plain(batch)
    answer.objective[answer.weights].mean().backward()
    shares = answer.weights / answer.weights.sum(1, keepdim=True)
    torch.optim.SGD(plain.parameters(), 0.5).step()
    torch.testing.assert_close(run.model().state_dict(), plain.state_dict())
    exposures = run.exposures()
    np.testing.assert_allclose(exposures["loss"], (answer.loss * shares).sum(1).detach()[exposures["state"]], rtol=1e-5)


def test_a_built_in_task_by_its_import_path_gives_the_same_weights(run, reference):
    options = {"width": 16, "layers": 1, "heads": 2, "dropout": 0.1}
    run.train(
        "model.kind=cm6.chess.model.board:BoardTask",
        "train.optimizer=batched_muon",
        *(f"model.options.{k}={v}" for k, v in options.items()),
    )
    assert run.result[0] == reference.result[0]


def test_a_task_of_ones_own_trains_on_chess_rows_and_is_probed_and_inspected(data, tmp_path, cm6):
    from cm6 import Task, fit

    class Bag(Task):
        def __init__(self, data):
            super().__init__()
            self.bag = torch.nn.EmbeddingBag(data.vocabulary, data.classes)

        def forward(self, batch):
            return -self.bag(batch["x"][:, :120]).log_softmax(1).gather(1, batch["y"])

    fit(Bag, data, tmp_path / "run", {"run.device": "cpu"})
    assert "Theory probe, loss" in cm6("inspect", tmp_path / "run", "--html", tmp_path / "report.html")
    assert "--trust-code" in cm6("eval", tmp_path / "run", status=2)


FAULTS = {
    "sync": "norm is a SyncBatchNorm",
    "growing buffer": "changes the shape or type of its buffer mean",
    "new buffer": r"changes its first \(Broken\)",
    "new running buffer": r"changes its last \(Broken\)",
    "constant buffer": r"changes its mean \(Broken\)",
    "learned weights": "weights have a gradient",
    "reentrant": "in several backward passes.*use_reentrant=False",
    "observer": "changes the shape or type of its buffer observer.min_val",
    "detached": "gave no parameter a gradient",
    "detached and asked for": "gave no parameter a gradient",
    "counter": r"changes its calls \(Broken\)",
    "helper": r"changes its helper \(Broken\)",
    "validation": r'loss has the shape \(1,\) for a batch of 2 samples.*reduction="none"',
    "LBFGS": "LBFGS computes the loss several times",
    "weights": r"changes its net\.1\.weight \(Linear\)",
    "numpy generator": r"changes its rng \(Broken\)",
    "torch generator": r"changes its generator \(Broken\)",
    "fresh generator": "other losses for the same batch",
    "sparse": "table has sparse or max_norm",
    "max_norm": "table has sparse or max_norm",
    "frozen": "no parameter to train",
    "mean with weights": "loss is one number, so its weights must be one too",
    "tuple": "loss is of the type tuple",
    "short metric": r"metric some has the shape \(3,\)",
    "metric name": "can't be named 'loss'",
    "weights as a column": r"weights have the shape \(4, 1\) and its loss \(4,\)",
}
MISTAKES = {
    **{("Broken", f"model.options.fault={fault}"): message for fault, message in FAULTS.items()},
    ("Broken",): "missing a required argument: 'fault'",
    ("Plain", "model.options.hiden=3"): "unexpected keyword argument 'hiden'. Its options are: hidden",
    ("Plian",): "has no class Plian",
    ("Plain", "train.init_from=nowhere"): "holds no weights",
    ("NotATask",): "is not a subclass of cm6.Task",
    ("Plain", "model.kind=nowhere.py:Plain"): "there is no file .*nowhere.py",
    ("Plain", "model.kind=no.where:Plain"): "there is no module no",
    ("Plain", "model.kind=Plain"): "expected board, causal, hf, package.module:Class or file.py:Class",
    ("Plain", "model.kind=board"): "layout is arrays. Name a task of your own",
    ("Plain", "model.kind=causal"): "not arrays. Name a task of your own",
    ("Plain", "model.kind=causal", "model.options.width=8"): "model.options.width is unknown to model.kind: causal",
}


@pytest.mark.parametrize("mistake", MISTAKES, ids=" ".join)
def test_a_mistake_is_named_in_one_line_and_nothing_is_written(run_of, mistake):
    run = run_of(*mistake)
    with pytest.raises(UserError, match=MISTAKES[mistake]) as caught:
        run.train()
    assert "\n" not in str(caught.value)
    assert not run.path.exists()


@pytest.mark.parametrize(
    ("fault", "message"), [("counter", "changes its calls"), ("rank", "gives other losses on rank 1")]
)
def test_under_torchrun_every_rank_refuses_and_one_says_why(run_of, fault, message):
    run = run_of("Broken", f"model.options.fault={fault}")
    with run.start() as job:
        assert job.wait() == 1
        assert job.output.count(f"cm6: error: The task {message}") == 1
        assert "tasks.py" not in job.output
    assert not run.path.exists()


@pytest.mark.parametrize(("fault", "error"), [("typo", KeyError), ("missing file", TaskError)])
def test_an_error_in_the_users_code_keeps_its_traceback(run_of, fault, error):
    run = run_of("Broken", f"model.options.fault={fault}")
    with pytest.raises(error):
        run.train()
    with run.start(processes=1) as job:
        assert job.wait() == 1
        assert re.search(r'tasks\.py", line \d+, in (forward|__init__)', job.output)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("nan", "loss is not finite at step 3"),
        ("late weights", "returned loss weights, but returned none"),
        ("negative weight", "weight of a sample is negative or not finite at step 3"),
    ],
)
def test_what_shows_only_later_stops_the_run_before_a_checkpoint_holds_it(run_of, arrays, tmp_path, fault, message):
    rows = tasks.some_arrays(50)
    rows["image"][cm6.Run(run_of("Plain").train().path).exposures()["state"][40]] = 100
    cm6.prepare_arrays(rows, tmp_path / "odd")
    run = Run(tmp_path / "odd run", tmp_path / "odd", run_of("Broken", f"model.options.fault={fault}").settings)
    with pytest.raises(RunFailure, match=message):
        run.train()
    assert (run.state[0], run.checkpoint_steps()) == ("failed", [0])


def test_what_after_step_changes_outside_the_state_is_refused_before_step_1(run_of):
    run = run_of("Afterwards", "model.options.change=attribute")
    with pytest.raises(UserError, match="changes its heat"):
        run.train()
    assert not run.path.exists()


def test_an_after_step_that_depends_on_the_rank_is_found(run_of):
    with run_of("Afterwards", "model.options.change=rank").start() as job:
        assert job.wait() == 1
        assert "The processes hold different weights after the task's first steps" in job.output


def test_a_run_folder_makes_cm6_import_no_code_unless_it_is_trusted(arrays, tmp_path, cm6):
    from cm6 import Run as open_run

    code, sign = tmp_path / "mine.py", tmp_path / "imported"
    code.write_text(f"open({str(sign)!r}, 'w').close()\nfrom tests.api.tasks import Plain\n")
    run = Run(tmp_path / "run", arrays, (f"model.kind={code}:Plain",)).train()
    sign.unlink()
    cm6("inspect", run.path, "--html", tmp_path / "report.html")
    cm6("trace", run.path, "--csv")
    cm6("export", run.path)
    for command in (["replay"], ["eval"], ["sample"], ["export", "--onnx", "--out", tmp_path / "onnx"]):
        cm6(*command, run.path, status=2)
    for path in (run.path, run.path / "export"):
        with pytest.raises(UserError, match="trust_code=True"):
            open_run(path).model()
        open_run(path).model(task=tasks.Plain)
    assert not sign.exists()
    assert "PASS" in cm6("replay", run.path, "--trust-code")
    assert sign.exists()
    assert type(open_run(run.path).model(trust_code=True)) is tasks.Plain


def test_arrays_and_tokens_need_no_python_chess_and_chess_says_what_to_install(games, tmp_path):
    np.savez(tmp_path / "rows.npz", **tasks.some_arrays(20))
    (tmp_path / "rhyme.txt").write_text("one two, buckle my shoe\n" * 20)
    code = f"""
import sys
sys.modules["chess"] = None
import cm6.cli, cm6.train
for name, prepare, kind in (
    ("arrays", "arrays rows.npz", "tests.api.tasks:Plain"), ("tokens", "tokens rhyme.txt --block-size 8", "causal")
):
    assert cm6.cli.main(f"prepare {{prepare}} --out {{name}}".split()) == 0
    assert cm6.train.main(f"--data {{name}} --run-dir {{name}}-run --set model.kind={{kind}}".split()) == 0
    for command in ("inspect {{}}", "inspect {{}}-run --html", "trace {{}}-run --step 1", "export {{}}-run"):
        assert cm6.cli.main(command.format(name).split()) == 0
assert cm6.cli.main(["prepare", "chess", "--source0", {str(games)!r}, "--out", "chess-data"]) == 2
"""
    done = subprocess.run(
        ["env", f"PYTHONPATH={CHECKOUT}", sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.endswith("from the extra cm6[chess]. In cm6's checkout, run: pip install '.[chess]'\n")
