"""Tasks as users write them, for rows of an `image` (float32, 1x6x6), three `words` and a `label`."""

import random
import types

import numpy as np
import torch
from torch import nn
from torch.ao.quantization import PerChannelMinMaxObserver
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import cm6


def some_arrays(rows, seed=0):
    rng = np.random.default_rng(seed)
    label = rng.integers(0, 4, rows)
    image = rng.normal(size=(rows, 1, 6, 6)).astype(np.float32) + label[:, None, None, None].astype(np.float32)
    return {"image": image, "words": rng.integers(0, 9, (rows, 3)).astype(np.int32), "label": label}


class Plain(cm6.Task):
    def __init__(self, data, hidden=8):
        super().__init__()
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(36, hidden), nn.GELU(), nn.Linear(hidden, 4))

    def forward(self, batch):
        return functional.cross_entropy(self.net(batch["image"]), batch["label"], reduction="none")


class Awkward(cm6.Task):
    """A convolution, a tied embedding, and weights that are frozen, lazy, sometimes unused and never used."""

    def __init__(self, data, dtype="float32"):
        super().__init__()
        self.convolution, self.words = nn.Conv2d(1, 8, 6), nn.Embedding(9, 8)
        self.frozen, self.hidden, self.rare, self.never = (nn.Linear(8, 8) for _ in range(4))
        self.frozen.requires_grad_(False)
        self.head = nn.Linear(8, 9, bias=False)
        self.head.weight = self.words.weight
        self.register_buffer("mask", torch.tensor([0.0] * 8 + [-torch.inf]))
        self.to(getattr(torch, dtype))
        self.lazy = nn.LazyLinear(1)
        self.jitter = np.random.rand() + random.random()

    def forward(self, batch):
        h = self.convolution(batch["image"].to(self.head.weight.dtype)).flatten(1) + self.words(batch["words"]).sum(1)
        h = self.hidden(functional.dropout(self.frozen(h), 0.1, self.training))
        if random.random() < 0.3:  # in validation too
            h = h + self.rare(h) * np.random.rand()
        logits = (self.head(h) + self.mask).float() * (1 + self.jitter / 9 + self.lazy(h.float()).tanh() / 9).detach()
        loss = functional.cross_entropy(logits, batch["label"], reduction="none")
        return cm6.Losses(loss, metrics={"right": logits.argmax(1) == batch["label"]})


class Strided(cm6.Task):
    """Weights that are channels_last, transposed, sliced and complex, and a frozen part that stays in eval mode."""

    def __init__(self, data):
        super().__init__()
        self.norm = nn.BatchNorm2d(1).eval().requires_grad_(False)
        self.convolutions = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Conv2d(2, 8, 4)).to(memory_format=torch.channels_last)
        self.register_buffer("sparse", torch.eye(4).to_sparse(), persistent=False)
        self.register_buffer("expanded", torch.ones(1).expand(4))
        self.turned, self.sliced = nn.Parameter(torch.randn(4, 8).T), nn.Parameter(torch.randn(4, 16).T[::2])
        self.complex = nn.Parameter(torch.randn(4, 8, dtype=torch.cfloat).T)

    def forward(self, batch):
        h = self.convolutions(self.norm(batch["image"])).flatten(1)
        logits = h @ (self.turned + self.sliced) + (h.cfloat() @ self.complex).abs()
        return functional.cross_entropy(logits, batch["label"], reduction="none")

    def optimizers(self, settings):
        return torch.optim.SGD(self.parameters(), 1)


class Masked(cm6.Task):
    def __init__(self, data):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 8, batch_first=True), 2)

    def forward(self, batch):
        padding = torch.arange(6, device=batch["label"].device) > batch["label"][:, None]
        return self.encoder(batch["image"][:, 0], src_key_padding_mask=padding)[:, 0].square()


class NoisyDescent(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        super().step()
        for weight in self.param_groups[0]["params"]:
            weight.add_(torch.randn_like(weight), alpha=1e-4)


class Particular(Plain):
    """It weights its targets, minimizes something else, augments, and has an optimizer that draws."""

    def augment(self, batch):
        return batch | {"image": batch["image"] + 0.1 * torch.randn_like(batch["image"])}

    def forward(self, batch):
        loss = (self.net(batch["image"])[:, :3] - batch["words"]).square()
        return cm6.Losses(loss, weights=batch["words"] > 2, objective=loss + self.net[1].weight.square().sum() / 100)

    def optimizers(self, settings):
        return NoisyDescent(self.parameters(), 3 * settings.lr, momentum=0.9)


class Broken(Plain):
    def __init__(self, data, fault):
        super().__init__(data)
        self.fault, self.calls, self.rng, self.generator = fault, 0, np.random.default_rng(0), torch.Generator()
        self.register_buffer("mean", torch.zeros(()))
        self.observer = PerChannelMinMaxObserver(1) if fault == "observer" else nn.Identity()
        self.helper = types.SimpleNamespace(calls=0)
        self.norm = nn.SyncBatchNorm(1) if fault == "sync" else nn.Identity()
        self.table = nn.Embedding(9, 2, sparse=fault == "sparse", max_norm=9 if fault == "max_norm" else None)
        self.constant_buffers = fault == "constant buffer"
        if fault == "frozen":
            self.requires_grad_(False)
        if fault == "missing file":
            open("/no/such/weights")  # noqa: PTH123, SIM115

    def forward(self, batch):
        loss = super().forward(batch | {"image": self.observer(self.norm(batch["image"]))})
        match self.fault:
            case "growing buffer":
                self.mean = torch.cat([self.mean.flatten(), loss.detach()])
            case "new buffer":
                self.register_buffer("first", loss.detach().mean())
            case "new running buffer":
                self.register_buffer("last", loss.detach().mean(), persistent=False)
            case "constant buffer":
                self.mean += 1
            case "counter":
                self.calls += 1
                return loss * (self.calls < 1000)
            case "helper":
                self.helper.calls += 1
                return loss * (self.helper.calls < 1000)
            case "validation" if not self.training:
                return loss[1:]
            case "rank":
                return loss * (1 + torch.distributed.get_rank())
            case "learned weights":
                return cm6.Losses(loss, weights=loss)
            case "reentrant":
                image = batch["image"].requires_grad_()
                return loss + checkpoint(self.net, image, use_reentrant=True).sum(1)
            case "detached":
                return loss.detach()
            case "detached and asked for":
                return loss.detach().requires_grad_()
            case "late weights" if (batch["image"] > 99).any():
                return cm6.Losses(loss, weights=torch.ones_like(loss))
            case "negative weight":
                return cm6.Losses(loss, weights=99 - batch["image"].flatten(1).amax(1))
            case "weights":
                self.net[1].weight.data *= 0.99
            case "numpy generator":
                loss = loss * self.rng.random()
            case "torch generator":
                loss = loss * torch.rand(1, generator=self.generator)
            case "fresh generator":
                loss = loss * np.random.default_rng().random()
            case "mean with weights":
                return cm6.Losses(loss.mean(), weights=torch.ones_like(loss))
            case "tuple":
                return loss, loss
            case "short metric":
                return cm6.Losses(loss, metrics={"some": loss[1:]})
            case "metric name":
                return cm6.Losses(loss, metrics={"loss": loss})
            case "weights as a column":
                return cm6.Losses(loss, weights=loss[:, None])
            case "nan":
                return loss / (batch["image"].flatten(1).amax(1) < 99) * (batch["image"].flatten(1).amax(1) < 99)
            case "typo":
                return batch["imgae"]
        return loss

    def optimizers(self, settings):
        return torch.optim.LBFGS(self.parameters()) if self.fault == "LBFGS" else None


class Afterwards(Plain):
    def __init__(self, data, change):
        super().__init__(data)
        self.change, self.heat, self.frozen = change, 1.0, nn.Linear(1, 1).requires_grad_(False)

    def after_step(self, step):
        match self.change:
            case "attribute":
                self.heat = self.heat / 2
            case "rank":
                self.frozen.bias += torch.distributed.get_rank()


class NotATask(nn.Module):
    pass


def clear(count, seed):
    """Each label lights one line of its image."""
    rows = some_arrays(count, seed)
    rows["image"] = 0.3 * (rows["image"] - rows["label"][:, None, None, None].astype("f4"))
    rows["image"][np.arange(count), 0, rows["label"]] += 1
    return rows
