"""Forecasts and their parts, beside plain PyTorch: a plain loop's finite differences, autograd and optimizers."""

import copy
import math
import shutil
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint

import cm6
from cm6.blame.walk import precision, scaling, trial
from cm6.blame.walk.logits import Logits, is_sum_of_cross_entropies
from cm6.blame.walk.statistics import statistics_loss
from cm6.config.settings import UpdateSettings
from cm6.step.forward import TaskRunner
from cm6.step.optim.lr_schedule import lr_scale
from tests.api.tasks import Plain, some_arrays
from tests.harness import DEVICES

STATES = 22
OPTIMIZERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, 0.2),
    "decay": lambda weights: torch.optim.SGD(weights, 0.1, weight_decay=0.3),
    "momentum": lambda weights: torch.optim.SGD(weights, 0.01, 0.8, dampening=0.3),
    "nesterov": lambda weights: torch.optim.SGD(weights, 0.01, 0.8, nesterov=True),
    "adamw": lambda weights: torch.optim.AdamW(weights, 0.3, eps=10, weight_decay=0.3),
}


def some_rows(count, seed):
    rng = np.random.default_rng(seed)
    weights = rng.integers(0, 3, (count, 2)) + np.array([0.5, 0])
    return {"x": rng.normal(size=(count, 4)), "y": rng.integers(0, 3, (count, 2)), "w": weights}


class Convex(cm6.Task):
    """Under plain SGD the brake never acts on it, so the walk gives the exact derivative."""

    def __init__(self, data, optimizer="sgd", weighted=False, penalty=0.0, below=9, average=False, dropout=0.0):
        super().__init__()
        self.net = nn.Sequential(nn.Dropout(dropout), nn.Linear(4, 6)).double()
        self.optimizer, self.weighted, self.penalty, self.below = optimizer, weighted, penalty, below
        if average:
            self.ema = AveragedModel(self.net, multi_avg_fn=get_ema_multi_avg_fn(0.7)).requires_grad_(False)

    def forward(self, batch):
        logits = (self.net if self.training else getattr(self, "ema", self.net))(batch["x"])
        loss = functional.cross_entropy(logits.view(-1, 2, 3).mT, batch["y"], reduction="none")
        penalties = self.penalty * logits.square().mean(1, True) * (batch["x"][:, :1] < self.below)
        objective = loss + penalties if penalties.any() else None
        return cm6.Losses(loss, batch["w"] if self.weighted else None, objective)

    def optimizers(self, settings):
        return OPTIMIZERS[self.optimizer](self.net.parameters())

    def after_step(self, step):
        if hasattr(self, "ema"):
            self.ema.update_parameters(self.net)


def plain_losses(run, start, order, rows, targets, state, p, from_step):
    """Of each target row, with its weight, once that state has had the weight p."""
    task, settings, steps = copy.deepcopy(start).train(), run.train, int(order["step"].max())
    optimizer = task.optimizers(None)
    peak = optimizer.param_groups[0]["lr"]
    for step in range(1, steps + 1):
        ids = order["state"][order["step"] == step]
        batch = {name: torch.tensor(array[ids]) for name, array in rows.items()}
        marks = torch.tensor(np.where((ids == state) & (step >= from_step), p, 1.0))
        losses, weights = task(batch), marks[:, None] * (batch["w"] if task.weighted else torch.ones(2))
        objective = losses.loss if losses.objective is None else losses.objective
        optimizer.zero_grad()
        ((weights * objective).sum() / weights.sum() * marks.mean()).backward()
        optimizer.param_groups[0]["lr"] = settings.changed_by(step).get("lr", peak) * lr_scale(step, steps, settings)
        optimizer.step()
        with torch.no_grad():
            task.after_step(step)
    weights = torch.tensor(targets["w"]) if task.weighted else torch.ones(len(targets["w"]), 2)
    loss = task.eval()({name: torch.tensor(array) for name, array in targets.items()}).loss.detach()
    return ((loss * weights).sum(1) / weights.sum(1)).numpy(), weights.sum(1).numpy()


CASES = {  # with the error that is allowed, as a share of the largest forecast
    "the Gauss-Newton product": ({}, 0.003),
    "two gradients, with token weights": ({"penalty": 0.1, "weighted": True}, 0.03),
    "a term that only some batches have": ({"penalty": 0.5, "below": -0.2}, 0.02),
    "a target that reads only an EMA": ({"average": True}, 0.003),
    "decay": ({"optimizer": "decay"}, 0.01),
    "changes": ({}, 0.003),
    **{name: ({"optimizer": name}, 0.03) for name in ("momentum", "nesterov", "adamw")},
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
def test_a_forecast_is_minus_the_derivative_of_a_plain_loop(tmp_path, case, device):
    (options, error), rows, targets = CASES[case], some_rows(STATES, 0), some_rows(2, 1)
    settings = {"train.lanes": 3, "train.micro_batch": 2, "train.warmup_steps": 2, "train.clip_norm": None}
    settings |= {"model.options": options, "run.device": device, "run.checkpoint_every": 3}
    if case == "changes":
        settings |= {"train.changes": [{"step": 4, "lr": 0.05, "micro_batch": 1}], "train.decay_fraction": 0}
    run = cm6.fit(Convex, rows, tmp_path, settings, passes=2)
    known, states = (run.config, run.model(step=0), run.exposures(), rows, targets), range(0, STATES, 4)
    for from_step, each in ((1, False), (5, True)):
        found, expected = run.blame(targets, from_step=from_step, check=0, each=each)["forecast"], []
        for state in states:
            (up, weights), (down, _) = (plain_losses(*known, state, 1 + h, from_step) for h in (1e-5, -1e-5))
            expected.append((down - up) / 2e-5 if each else np.average(down - up, weights=weights) / 2e-5)
        np.testing.assert_allclose(found[..., states].T, expected, atol=error * np.abs(expected).max())


def test_a_large_lane_of_a_bf16_run_is_divided_for_the_same_forecasts(tmp_path, monkeypatch):
    run = cm6.fit(Plain, some_arrays(40), tmp_path, {"train.micro_batch": 6, "train.precision": "bf16"})
    whole, sizes = run.blame(some_arrays(1), check=0)["forecast"], set()
    shutil.rmtree(tmp_path / "blame/answers")
    monkeypatch.setattr(trial, "MOST_LANE_BYTES", 0)
    with nn.modules.module.register_module_forward_hook(
        lambda module, _, out: (
            sizes.add(len(out)) if isinstance(module, nn.GELU) and out.dtype == torch.float32 else None
        )
    ):
        divided = run.blame(some_arrays(1), check=0)["forecast"]
    assert 3 in sizes
    np.testing.assert_allclose(divided, whole, atol=0.01 * abs(whole).max())


def test_with_a_control_the_forecast_is_the_difference_of_two(tmp_path):
    run = cm6.fit(Convex, some_rows(STATES, 0), tmp_path, {"train.micro_batch": 3, "train.warmup_steps": 0})
    this, that = some_rows(3, 1), some_rows(7, 2)
    ours, theirs = (run.blame(rows, check=0)["forecast"] for rows in (this, that))
    np.testing.assert_allclose(
        run.blame(this, control=that, check=0)["forecast"], ours - theirs, atol=0.01 * ours.max()
    )
    with pytest.raises(cm6.UserError, match="control needs one sample for each of the 3"):
        run.blame(this, control=that, each=True)


@pytest.mark.parametrize("device", DEVICES)
def test_under_dropout_it_foresees_small_real_changes(tmp_path, device):
    settings = {"train.micro_batch": 4, "model.options.dropout": 0.5, "run.device": device, "train.clip_norm": None}
    check = cm6.fit(Convex, some_rows(96, 0), tmp_path, settings).blame(some_rows(8, 1), check=12).check
    np.testing.assert_allclose(check["forecast"], check["real"], atol=0.05 * np.abs(check["real"]).max())


class Recurrent(Convex):
    def __init__(self, data):
        super().__init__(data)
        self.net, self.lstm = nn.Linear(5, 6).double(), nn.LSTM(2, 5, batch_first=True).double()

    def forward(self, batch):
        is_by_cudnn = torch.backends.cudnn.enabled  # as it would be on a GPU
        assert self.training or not (torch.is_grad_enabled() and is_by_cudnn), "cuDNN has no such backward pass."
        return super().forward(batch | {"x": self.lstm(batch["x"].view(-1, 2, 2))[0][:, -1]})

    def optimizers(self, settings):
        return OPTIMIZERS["sgd"](self.parameters())


@pytest.mark.parametrize("device", DEVICES)
def test_an_lstm_is_blamed_without_a_backward_pass_of_cudnn_in_eval_mode(tmp_path, device):
    settings = {"train.micro_batch": 4, "run.device": device, "train.clip_norm": None, "train.warmup_steps": 0}
    check = cm6.fit(Recurrent, some_rows(96, 0), tmp_path, settings).blame(some_rows(8, 1), check=12).check
    np.testing.assert_allclose(check["forecast"], check["real"], atol=0.05 * np.abs(check["real"]).max())


@pytest.mark.parametrize(
    "make",
    [
        OPTIMIZERS["momentum"],
        OPTIMIZERS["nesterov"],
        lambda weights: torch.optim.Adam(weights, 1e9, (0.7, 0.9), eps=1e9),
    ],
    ids=["momentum", "nesterov", "adam"],
)
def test_a_steps_rate_is_all_that_its_gradient_will_move_a_weight(make):
    """Weight n gets a gradient in step n alone, and the rate changes at every step."""
    weights, seen = nn.Parameter(torch.zeros(9, dtype=torch.float64)), []
    optimizer = make([weights])
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, optimizer.defaults["lr"], 10, cycle_momentum=False)
    group = scaling.Group("adam" if "eps" in optimizer.defaults else "sgd", optimizer, 0, [0])
    for gradient in torch.eye(10, dtype=torch.float64)[:, 1:]:
        seen.append([scaling.settings_of(group, UpdateSettings())])
        weights.grad = gradient
        optimizer.step()
        scheduler.step()
    rates = scaling.step_factors([group], torch.tensor(seen[1:], dtype=torch.float64), 2).rates[:, 0]
    torch.testing.assert_close(rates / optimizer.defaults.get("eps", 1), -weights.detach())


@pytest.mark.parametrize("shape", [(6, 15), (15, 6)])
def test_muons_gain_turns_its_momentum_into_torchs_update(shape):
    weight = nn.Parameter(torch.zeros(shape))
    weight.grad = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    torch.optim.Muon([weight], 1, weight_decay=0, momentum=0, nesterov=False).step()
    wide = weight.grad.T if shape[0] > shape[1] else weight.grad
    gain = scaling.rounds_as_a_matrix(wide @ wide.T) * math.sqrt(max(1, shape[0] / shape[1]))
    update = weight.grad @ gain if shape[0] > shape[1] else gain @ weight.grad
    torch.testing.assert_close(update, -weight.detach(), atol=0.05, rtol=0)  # torch works in bf16.


def test_the_gauss_newton_product_is_autograds():
    torch.manual_seed(0)
    x, y = torch.randn(5, 4, dtype=torch.float64), torch.tensor([0, 2, -100, 1, 1])
    weight, way = torch.randn(2, 4, 3, dtype=torch.float64)

    def network(weight):
        return 3 * (x @ weight).sin()

    def losses(logits):
        return functional.cross_entropy(logits, y, reduction="none", label_smoothing=0.1)

    logits, moved = torch.autograd.functional.jvp(network, weight, way)
    bent = torch.autograd.functional.hvp(lambda logits: losses(logits).sum(), logits, moved)[1]
    kept = Logits()
    with kept.keeping():
        losses(network(weight + 1e-7 * way))
    with kept.comparing():
        found = checkpoint(lambda weight: losses(network(weight)), weight.requires_grad_(), use_reentrant=False)
    found.sum().backward()
    torch.testing.assert_close(
        weight.grad / 1e-7, torch.autograd.functional.vjp(network, weight, bent)[1], atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("combine", "is_linear"),
    [
        (lambda losses, logits: torch.cat([losses[:1] / 3, 2 * losses[1:]]).view(2, 2).mean(1), True),
        (lambda losses, logits: -functional.logsigmoid(losses[:2] - losses[2:]), False),
        (lambda losses, logits: losses + logits.sum(1), False),
        (lambda losses, logits: losses * losses, False),
        (lambda losses, logits: torch.ones(4) / losses, False),
        (lambda losses, logits: losses.detach(), False),
    ],
)
def test_only_a_weighted_sum_of_cross_entropies_gets_that_product(combine, is_linear):
    logits, kept = torch.zeros(4, 3, requires_grad=True), Logits()
    for occasion in (kept.keeping(), kept.comparing()):
        with occasion:
            objective = combine(cm6.cross_entropy(logits, torch.tensor([0, 1, 2, 0])).loss, logits)
    assert is_sum_of_cross_entropies(objective) == is_linear


class Normed(cm6.Task):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 5), nn.BatchNorm1d(5, momentum=1), nn.Linear(5, 1)
        nn.init.normal_(self.norm.weight)

    def forward(self, batch):
        return self.last(self.norm(self.first(batch)).tanh())[:, 0]


def test_a_targets_gradient_allows_for_batch_norms_statistics():
    torch.manual_seed(0)
    task, training, target = Normed(), torch.randn(16, 4), torch.randn(3, 4)
    task(training)
    weights, hidden = list(task.parameters()), task.first(training)
    normal = (task.first(target) - hidden.mean(0)) / (hidden.var(0) + task.norm.eps).sqrt()
    expected = torch.autograd.grad(task.last((normal * task.norm.weight + task.norm.bias).tanh()).sum(), weights)
    direct = torch.autograd.grad(task.eval()(target).sum(), weights)
    with statistics_loss(task.train(), dict(zip(weights, direct, strict=True))) as loss:
        through = torch.autograd.grad(loss(training).mean(), weights)
    torch.testing.assert_close([a + b for a, b in zip(direct, through, strict=True)], list(expected))
    assert not torch.allclose(direct[0], expected[0], atol=0.01)


class Adapted(cm6.Task):
    def __init__(self, checkpointed):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32)) for _ in range(3))
        self.head = nn.Linear(32, 1)
        self.requires_grad_(False).bfloat16()
        self.shift, self.checkpointed = nn.Parameter(torch.randn(32)), checkpointed

    def forward(self, batch):
        hidden = batch + self.shift
        for block in self.blocks:
            hidden = checkpoint(block, hidden, use_reentrant=False) if self.checkpointed else block(hidden)
        return self.head(hidden)[:, 0]


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_bf16_base_is_widened_a_block_at_a_time_and_gives_the_gradient_of_fp32(monkeypatch, checkpointed):
    monkeypatch.setattr(precision, "WIDENED_AT_ONCE", 0)
    task, batch, storages = Adapted(checkpointed), torch.randn(2, 32), []
    plain, runner = copy.deepcopy(task).float(), TaskRunner(task, torch.device("cpu"), bf16=True)
    plain(batch).sum().backward()
    for block in task.blocks:
        block[1].register_forward_pre_hook(
            lambda layer, _: storages.append(weakref.ref(layer.weight.untyped_storage()))
        )
    with precision.in_fp32(runner):
        losses = runner(batch)
        assert [storage() for storage in storages] == [None] * 3
        losses.sum().backward()
    assert torch.equal(task.shift.grad, plain.shift.grad)
    assert {weight.dtype for weight in task.parameters() if not weight.requires_grad} == {torch.bfloat16}
