"""Forecasts beside finite differences of a plain PyTorch loop in fp64, in which a state's loss has a weight p."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import cm6
from cm6.step.lr_schedule import lr_scale
from tests.harness import DEVICES

STATES, MICRO = 22, 3
OPTIMIZERS = {
    "adamw": lambda weights: torch.optim.AdamW(weights, 0.03, (0.8, 0.9), weight_decay=0.3),
    "adam": lambda weights: torch.optim.Adam(weights, 0.03, weight_decay=0.1),
    "sgd": lambda weights: torch.optim.SGD(weights, 0.2),
    "dampened": lambda weights: torch.optim.SGD(weights, 0.2, 0.8, dampening=0.3, weight_decay=0.1),
    "nesterov": lambda weights: torch.optim.SGD(weights, 0.2, 0.8, nesterov=True),
}


def some_rows(count, seed):
    rng = np.random.default_rng(seed)
    weights = rng.integers(0, 3, (count, 2)) + np.array([0.5, 0])
    return {
        "x": rng.normal(size=(count, 4)),
        "word": rng.integers(0, 30, count),
        "y": rng.integers(0, 3, (count, 2)),
        "w": weights,
    }


class Net(cm6.Task):
    """Most words never come, so Adam's root is 0 for them. One layer is used only now and then."""

    def __init__(self, data, optimizer=None, norm=False, weighted=False, cycle=False):
        super().__init__()
        self.first, self.words, self.hidden = (
            nn.Linear(4, 5, bias=False),
            nn.Embedding(30, 5),
            nn.Linear(5, 7, bias=False),
        )
        self.norm = nn.BatchNorm1d(7, momentum=0.3) if norm else nn.Identity()
        self.rare, self.head = nn.Parameter(torch.zeros(6)), nn.Linear(7, 6)
        self.optimizer, self.weighted, self.cycle, self.rows_interact = optimizer, weighted, cycle, True
        self.double()

    def forward(self, batch):
        logits = self.head(self.norm(self.hidden((self.first(batch["x"]) + self.words(batch["word"])).tanh())).tanh())
        logits = logits + self.rare if batch["word"][0] < 9 else logits
        loss = functional.cross_entropy(logits.view(-1, 3), batch["y"].flatten(), reduction="none").view(-1, 2)
        return cm6.Losses(loss, batch["w"] if self.weighted else None, loss + 0.1 * logits.square().mean(1, True))

    def matrices(self):
        return [self.hidden.weight]

    def optimizers(self, settings):
        if self.optimizer:
            own = OPTIMIZERS[self.optimizer](self.parameters())
            return (own, torch.optim.lr_scheduler.OneCycleLR(own, 0.05, settings.steps)) if self.cycle else own


class PlainMuon(torch.optim.Optimizer):
    """torch's rounds to bf16, which finite differences can't bear."""

    @torch.no_grad()
    def step(self):
        ((group,), (weight,)) = self.param_groups, self.param_groups[0]["params"]
        momentum = self.state[weight]["momentum"] = 0.95 * self.state[weight].get("momentum", 0) + 0.05 * weight.grad
        lead = 0.05 * weight.grad + 0.95 * momentum
        left, values, right = torch.linalg.svd(lead / lead.norm(), full_matrices=False)
        for _ in range(5):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        weight -= group["lr"] * (0.01 * weight + (7 / 5) ** 0.5 * (left * values) @ right)


def optimizers_of(net, settings, steps):
    """With a scheduler, if the task has one."""
    if net.optimizer:
        own = net.optimizers(type("Settings", (), {"steps": steps}))
        return ([own[0]], own[1]) if net.cycle else ([own], None)
    decayed, plain = (
        [net.first.weight, net.head.weight],
        [net.words.weight, net.rare, net.head.bias, *net.norm.parameters()],
    )
    groups = [{"params": decayed, "weight_decay": 0.01}, {"params": plain, "weight_decay": 0}]
    adamw = torch.optim.AdamW(groups, settings.lr, (0.9, 0.95), settings.adam_epsilon)
    return [adamw, PlainMuon([net.hidden.weight], {"lr": 0.02})], None


def plain_losses(config, order, start, rows, targets, state, p, from_step):
    """Of each target row, with its weight, once that state has had the weight p."""
    net, settings = Net(None, **config.model.options), config.train
    net.load_state_dict(start)
    optimizers, scheduler = optimizers_of(net, settings, steps := int(order["step"].max()))
    groups = [(group, group["lr"]) for one in optimizers for group in one.param_groups]
    for step in range(1, steps + 1):
        ids, lanes = (order[name][order["step"] == step] for name in ("state", "lane"))
        before, after, total, weight = {name: one.clone() for name, one in net.named_buffers()}, [], 0, 0
        marks = torch.tensor(np.where((ids == state) & (step >= from_step), p, 1.0))
        for lane in np.unique(lanes):
            after.append({name: one.clone() for name, one in before.items()})
            batch = {name: torch.tensor(array[ids[lanes == lane]]) for name, array in rows.items()}
            losses = torch.func.functional_call(net, after[-1], (batch,))
            weights = marks[lanes == lane, None] * (batch["w"] if net.weighted else torch.ones(2))
            total, weight = total + (weights * losses.objective).sum(), weight + weights.sum()
        net.zero_grad()
        (total / weight * marks.mean()).backward()
        nn.utils.clip_grad_norm_(net.parameters(), settings.clip_norm)
        for group, peak in groups if not scheduler else ():
            group["lr"] = peak * lr_scale(step, steps, settings)
        for one in filter(None, [*optimizers, scheduler]):
            one.step()
        for name, buffer in net.named_buffers():
            buffer.copy_(sum(one[name] for one in after) / len(after))
    weights = torch.tensor(targets["w"]) if net.weighted else torch.ones(len(targets["w"]), 2)
    loss = net.eval()({name: torch.tensor(array) for name, array in targets.items()}).loss.detach()
    return ((loss * weights).sum(1) / weights.sum(1)).numpy(), weights.sum(1).numpy()


CASES = {
    **{name: ({"optimizer": name}, {}) for name in OPTIMIZERS},
    "a schedule of momentum": ({"optimizer": "adamw", "cycle": True}, {}),
    "token weights": ({"optimizer": "adamw", "weighted": True}, {}),
    "BatchNorm": ({"optimizer": "nesterov", "norm": True}, {}),
    "Muon, with all of those": (
        {"norm": True, "weighted": True},
        {"train.optimizer": "batched_muon", "train.adam_epsilon": 1e-3},
    ),
    "torch's Muon": ({}, {"train.optimizer": "muon"}),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
def test_a_forecast_is_minus_the_derivative_by_p(tmp_path, case, device):
    (options, more), rows, targets = CASES[case], some_rows(STATES, 0), some_rows(2, 1)
    settings = {"train.lanes": 3, "train.micro_batch": MICRO, "train.warmup_steps": 2, "train.clip_norm": 0.4}
    settings |= {"model.options": options, "run.device": device, "run.checkpoint_every": 3} | more
    run = cm6.fit(Net, rows, tmp_path, settings, passes=2)
    norms = torch.load(tmp_path / "checkpoints/step-00000005.pt")["metrics"]["steps"]["gradient_norm"]
    assert norms.max() > 0.4
    start, rounding = run.model(step=0).state_dict(), 0.05 if case == "torch's Muon" else 1e-4
    config, order = run.config, run.exposures()
    for from_step, each in ((1, False), (3, True)):
        found, expected = run.blame(targets, from_step=from_step, check=0, each=each)["forecast"], []
        for state in (states := range(0, STATES, 4)):
            (up, weights), (down, _) = (
                plain_losses(config, order, start, rows, targets, state, 1 + h, from_step) for h in (1e-5, -1e-5)
            )
            expected.append((down - up) / 2e-5 if each else np.average(down - up, weights=weights) / 2e-5)
        np.testing.assert_allclose(found[..., states].T, expected, atol=rounding * np.abs(expected).max())
