"""Tasks whose state a checkpoint could miss. All of them feel it only late in a run, if at all."""

import io
import itertools
import types

import numpy as np
import torch
from torch import nn
from tqdm import tqdm

from tests.api.tasks import Plain

CALLS, TALLY, SETTINGS, LOG, PRINTED = 0, [0], types.SimpleNamespace(calls=0), [], False
COUNT = itertools.count()


class MasterWeights(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    state.update(master=weight.float(), steps=torch.zeros((), dtype=torch.int64), rule="plain")
                assert state["rule"] == "plain"
                state["steps"] += 1
                weight.copy_(state["master"].sub_(weight.grad, alpha=group["lr"]))


class Counting(torch.optim.SGD):
    steps = 0

    def step(self):
        self.steps += 1
        if self.steps % 7:
            super().step()


class Saving(Counting):
    def state_dict(self):
        return super().state_dict() | {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state.pop("steps")
        super().load_state_dict(state)


class Forgetting(Counting):
    def state_dict(self):
        return super().state_dict()


class Unloadable(torch.optim.SGD):
    def load_state_dict(self, state):
        raise NotImplementedError


class Lossy(torch.optim.SGD):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.param_groups[0]["momentum"] = 0


class Slow(torch.optim.SGD):
    """Like a Lookahead that saves only its inner optimizer."""

    def step(self):
        super().step()
        for weight in self.param_groups[0]["params"]:
            self.state[weight].setdefault("slow", weight.detach().clone())

    def state_dict(self):
        return super().state_dict() | {"state": {}}


def with_hook(optimizer):
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 7)
    optimizer.register_step_post_hook(lambda *_: scheduler.step())
    return optimizer


def with_rate_hook(optimizer):
    optimizer.register_step_post_hook(lambda *_: optimizer.param_groups[0].update(lr=0.001))
    return optimizer


OPTIMIZERS = {
    "master weights": MasterWeights,
    "NAdam": torch.optim.NAdam,
    "NumPy": lambda weights: torch.optim.SGD(weights, 0.1, np.float64(0.9), weight_decay=np.float32(0.01)),
    "saving": lambda weights: Saving(weights, 0.1),
    "counting": lambda weights: Counting(weights, 0.1),
    "forgetting": lambda weights: Forgetting(weights, 0.1),
    "slow": lambda weights: Slow(weights, 0.1),
    "no rate": lambda weights: torch.optim.Optimizer(weights, {"lr": None}),
    "unloadable": lambda weights: Unloadable(weights, 0.1),
    "lossy": lambda weights: Lossy(weights, 0.1, 0.9),
    "function": lambda weights: torch.optim.SGD([{"params": weights, "rule": abs}], 0.1),
    "hook": lambda weights: with_hook(torch.optim.SGD(weights, 0.1)),
    "rate hook": lambda weights: with_rate_hook(torch.optim.SGD(weights, 0.1)),
}


class Optimized(Plain):
    def __init__(self, data, kind, dtype="float32"):
        super().__init__(data)
        self.to(getattr(torch, dtype))
        self.kind = kind

    def forward(self, batch):
        return super().forward(batch | {"image": batch["image"].to(self.net[1].weight.dtype)})

    def optimizers(self, settings):
        return OPTIMIZERS[self.kind](list(self.parameters()))


class Keeping(Plain):
    calls = 0

    def __init__(self, data, where):
        super().__init__(data)
        self.where, self.count, self.mean = where, itertools.count(), None
        self.register_buffer("step", torch.zeros(()))
        calls = 0

        def in_a_closure():
            nonlocal calls
            return (calls := calls + 1)

        self.in_a_closure, self.generator, self.scale = in_a_closure, (n for n in range(10**6)), torch.ones(())

    def forward(self, batch):
        global CALLS, PRINTED
        loss = super().forward(batch)
        match self.where:
            case "class":
                type(self).calls += 1
            case "global":
                CALLS += 1
            case "list":
                TALLY[0] += 1
            case "namespace":
                SETTINGS.calls += 1
            case "count":
                next(self.count)
            case "global count":
                next(COUNT)
            case "late mean" if self.step >= 3:
                self.mean = loss.mean().item() if self.mean is None else (self.mean + loss.mean().item()) / 2
            case "first mean" if self.step >= 3 and self.mean is None:
                self.mean = loss.mean().item()
            case "late table" if self.step >= 3 and self.mean is None:
                self.mean = torch.arange(3)
            case "closure":
                loss = loss * (self.in_a_closure() < 1000)
            case "late closure" if self.step >= 3:
                loss = loss * (1 + self.in_a_closure() / 100)
            case "generator":
                loss = loss * (next(self.generator) < 1000)
            case "scale":
                self.scale.mul_(1.01)
                loss = loss + 0 * self.scale.log()
            case "log":
                LOG.append(loss.mean().item())
                PRINTED = True
            case "clamp" if self.step >= 3:
                self.net[3].bias.data.clamp_(-1e-3, 1e-3)
        return loss * (max(self.calls, CALLS, TALLY[0], SETTINGS.calls) < 1000)

    def after_step(self, step):
        self.step += 1


class Fussy(Plain):
    def after_step(self, step):
        if step == 6:
            raise ValueError("not today")


class Stray(Plain):
    def __init__(self, data):
        super().__init__(data)
        self.scales = [nn.Parameter(torch.ones(()))]

    def forward(self, batch):
        return super().forward(batch) * self.scales[0]

    def optimizers(self, settings):
        return torch.optim.SGD([*self.parameters(), *self.scales], 0.1)


BEST = float("inf")


class Meter:
    def __init__(self):
        self.total = self.count = 0

    def update(self, value):
        self.total += value
        self.count += 1


class Noting(Plain):
    """All that it changes is only written, or only read by `report`."""

    def __init__(self, data):
        super().__init__(data)
        self.outputs, self.calls, self.meter, self.bar = [], 0, Meter(), tqdm(file=io.StringIO())

    def forward(self, batch):
        loss = super().forward(batch)
        self.last_loss = loss.mean().item()
        self.outputs.append(loss.detach())
        self.calls += 1
        self.meter.update(self.last_loss)
        return loss

    def after_step(self, step):
        self.bar.update()

    def report(self, step, scores):
        global BEST
        if step % 2 == 0:
            BEST = min(BEST, scores.get("train/loss", BEST))
            print(BEST, self.calls, self.last_loss, len(self.outputs), self.meter.total / self.meter.count)
            self.outputs.clear()
