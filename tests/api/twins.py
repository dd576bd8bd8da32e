"""Tasks for ordinary work. Each has a twin: `plain`, its loss as it would be written for a plain PyTorch loop."""

import copy

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives, all_gather
from torch.nn import functional
from torch.optim import lr_scheduler, swa_utils

import cm6

CLASS_WEIGHTS = torch.tensor([1.0, 20.0])


def some_rows(count, seed=0):
    """`tokens` has 3 to 23 targets, and then -100. One `label` in eight is 1."""
    rng = np.random.default_rng(seed)
    label = (np.arange(count) % 8 == 3).astype(np.int64)
    x = (rng.normal(size=(count, 6)) + label[:, None] * 0.8).astype(np.float32)
    tokens = np.where(np.arange(23) < rng.integers(3, 24, (count, 1)), rng.integers(0, 5, (count, 23)), -100)
    return {"id": np.arange(count), "x": x, "label": label, "tokens": tokens, "rare": rng.random(count) < 0.04}


class Twin(cm6.Task):
    def __init__(self, data, outputs=2):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, outputs))

    def forward(self, batch):
        return functional.cross_entropy(self.net(batch["x"]), batch["label"], reduction="none")

    def plain(self, batch):
        return self(batch).mean()

    def optimizers(self, settings):
        """Unlike Adam, it shows a gradient of the wrong size."""
        return torch.optim.SGD([one for one in self.parameters() if one.requires_grad], 0.05, 0.9, weight_decay=0.01)


class Tokens(Twin):
    def __init__(self, data):
        super().__init__(data, outputs=23 * 5)

    def logits(self, batch):
        return self.net(batch["x"]).view(-1, 23, 5)

    def forward(self, batch):
        loss = functional.cross_entropy(self.logits(batch).flatten(0, 1), batch["tokens"].flatten(), reduction="none")
        return cm6.Losses(loss.view(-1, 23), weights=batch["tokens"] >= 0)

    def plain(self, batch):
        return functional.cross_entropy(self.logits(batch).flatten(0, 1), batch["tokens"].flatten())


class Smoothed(Tokens):
    def __init__(self, data):
        super().__init__(data)
        self.register_buffer("weight", torch.tensor([1.0, 2, 3, 4, 50]))

    def forward(self, batch):
        return cm6.cross_entropy(self.logits(batch), batch["tokens"], self.weight, label_smoothing=0.1)

    def plain(self, batch):
        return functional.cross_entropy(self.logits(batch).mT, batch["tokens"], self.weight, label_smoothing=0.1)


class Penalized(Tokens):
    """Its objective has one value a row."""

    def forward(self, batch):
        losses = super().forward(batch)
        size = self.logits(batch).square().mean((1, 2))
        mean = (losses.loss * losses.weights).sum(1) / losses.weights.sum(1)
        return cm6.Losses(losses.loss, losses.weights, objective=mean + size, metrics={"size": size})

    def plain(self, batch):
        counts = (batch["tokens"] >= 0).sum(1)
        return super().plain(batch) + (self.logits(batch).square().mean((1, 2)) * counts).sum() / counts.sum()


class HalfMasked(Twin):
    """Every loss that counts is 1, and the others are not even finite."""

    def forward(self, batch):
        counts = (batch["id"] % 2 == 0)[:, None].expand(-1, 2)
        return cm6.Losses(torch.where(counts, 1 + 0 * self.net(batch["x"]), torch.nan), weights=counts)


class ClassWeights(Twin):
    def forward(self, batch):
        return cm6.Losses(super().forward(batch), weights=CLASS_WEIGHTS.to(batch["x"].device)[batch["label"]])

    def plain(self, batch):
        return functional.cross_entropy(self.net(batch["x"]), batch["label"], CLASS_WEIGHTS)


class Aliased(ClassWeights):
    """autograd gives its two shifts one tensor for a gradient."""

    def __init__(self, data):
        super().__init__(data)
        self.one, self.other = nn.Parameter(torch.zeros(6)), nn.Parameter(torch.zeros(6))

    def shifted(self, batch):
        return batch | {"x": batch["x"] + (self.one.view(1, 6) + self.other.view(1, 6))}

    def forward(self, batch):
        return super().forward(self.shifted(batch))

    def plain(self, batch):
        return super().plain(self.shifted(batch))


class Negatives(Twin):
    def __init__(self, data):
        super().__init__(data, outputs=6)

    def forward(self, batch):
        scores = self.net(batch["x"]) @ batch["x"].T
        return functional.cross_entropy(scores, torch.arange(len(scores), device=scores.device), reduction="none")


class Normed(Twin):
    """Its last layer starts at zero, which hides that its rows act on each other."""

    def __init__(self, data, statistics=True):
        super().__init__(data)
        self.net.insert(1, nn.BatchNorm1d(8, track_running_stats=statistics))
        nn.init.zeros_(self.net[-1].weight)


class Heads(Twin):
    def __init__(self, data, own=True):
        super().__init__(data)
        self.own, self.rare, self.last = own, nn.Linear(6, 2), nn.Linear(2, 2)

    def forward(self, batch):
        logits = self.net(batch["x"])
        if batch["rare"].any():
            logits = logits + self.rare(batch["x"]) * batch["rare"][:, None]
        return functional.cross_entropy(self.last(logits), batch["label"], reduction="none")

    def optimizers(self, settings):
        return super().optimizers(settings) if self.own else None


class Spare(Twin):
    def __init__(self, data):
        super().__init__(data)
        self.spare = nn.Linear(6, 2)


class LowRank(Twin):
    """A frozen layer with LoRA's two matrices, between others."""

    optimizers = cm6.Task.optimizers

    def __init__(self, data):
        super().__init__(data, outputs=8)
        self.down, self.up, self.head = nn.Linear(8, 2, bias=False), nn.Linear(2, 8, bias=False), nn.Linear(8, 2)
        nn.init.zeros_(self.up.weight)
        for frozen in (self.net, self.head):
            frozen.requires_grad_(False)

    def forward(self, batch):
        h = self.net(batch["x"])
        return functional.cross_entropy(self.head(h + self.up(self.down(h))), batch["label"], reduction="none")


class Large(cm6.Task):
    """It starts at the right answer, which bf16 can't hold."""

    def __init__(self, data):
        super().__init__()
        self.line = nn.Linear(1, 1)
        nn.init.ones_(self.line.weight), nn.init.zeros_(self.line.bias)

    def forward(self, batch):
        x = 2000 + batch["id"][:, None].float()
        return (self.line(x) - x).square()


SCHEDULERS = {
    "step": lambda one, steps: lr_scheduler.StepLR(one, 3, 0.5),
    "milestones": lambda one, steps: [lr_scheduler.MultiStepLR(one, [2, 7]), lr_scheduler.ExponentialLR(one, 0.9)],
    "one cycle": lambda one, steps: lr_scheduler.OneCycleLR(one, 0.2, steps),
    "numpy": lambda one, steps: lr_scheduler.LambdaLR(one, lambda step: np.cos(step / steps)),
    "sequence": lambda one, steps: lr_scheduler.SequentialLR(
        one, [lr_scheduler.LinearLR(one, total_iters=2), lr_scheduler.CosineAnnealingLR(one, steps)], [2]
    ),
    "plateau": lambda one, steps: lr_scheduler.ReduceLROnPlateau(one),
    "a function": lambda one, steps: lambda step: 1,
    "another's": lambda one, steps: lr_scheduler.StepLR(copy.deepcopy(one), 3),
}


class Scheduled(Twin):
    def __init__(self, data, kind="step", returned=True):
        super().__init__(data)
        self.kind, self.returned = kind, returned

    def optimizers(self, settings):
        optimizer = super().optimizers(settings)
        schedulers = SCHEDULERS[self.kind](optimizer, settings.steps)
        return (optimizer, schedulers) if self.returned else optimizer


class Averaged(Normed):
    """An EMA by hand, through lists that were made once, and one by torch."""

    def __init__(self, data):
        super().__init__(data)
        self.ema = copy.deepcopy(self.net).requires_grad_(False)
        self.pairs = list(zip(self.ema.state_dict().values(), self.net.state_dict().values(), strict=True))
        self.torchs = swa_utils.AveragedModel(self.net, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.8))

    def after_step(self, step):
        self.torchs.update_parameters(self.net)
        for average, value in self.pairs:
            average.copy_(average + (value - average) / min(step, 5))


class Counting(Twin):
    """Buffers that the loss feels: changed in place, bound anew, shared by two names, and left out of state_dict."""

    def __init__(self, data):
        super().__init__(data)
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))
        self.register_buffer("centre", torch.zeros(6), persistent=False)
        self.register_buffer("origin", self.centre, persistent=False)
        self.register_buffer("seen", torch.zeros(2, dtype=torch.bool))

    def forward(self, batch):
        self.calls.data += 1  # in validation too
        self.centre = 0.9 * self.centre + 0.1 * batch["x"].mean(0)
        self.seen |= functional.one_hot(batch["label"], 2).any(0)
        return super().forward(batch | {"x": batch["x"] - self.centre + self.origin + self.calls / 9 * self.seen[1]})


class ResNet(Twin):
    def __init__(self, data):
        import transformers

        cm6.Task.__init__(self)
        sizes = {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1], "num_channels": 1, "num_labels": 2}
        self.model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))

    def image(self, batch):
        return (batch["x"][:, :, None] * batch["x"][:, None]).repeat(1, 4, 4)[:, None]

    def forward(self, batch):
        return cm6.cross_entropy(self.model(self.image(batch)).logits, batch["label"])

    def plain(self, batch):
        return self.model(self.image(batch), labels=batch["label"]).loss


class LongRope(Twin):
    """Its table of frequencies depends on the batch's length, and that on its rows."""

    def __init__(self, data):
        import transformers

        cm6.Task.__init__(self)
        rope = {"rope_type": "longrope", "short_factor": [1.0] * 2, "long_factor": [4.0] * 2, "rope_theta": 100.0}
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        places = {"max_position_embeddings": 64, "original_max_position_embeddings": 20}
        tokens = {"vocab_size": 5, "pad_token_id": None, "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.5}
        config = transformers.Phi3Config(**sizes, **places, **tokens, rope_parameters=rope)
        self.model = transformers.Phi3ForCausalLM(config)

    def labels(self, batch):
        return batch["tokens"][:, : (batch["tokens"] >= 0).sum(1).max()]

    def forward(self, batch):
        labels = self.labels(batch)
        logits = self.model(labels.clamp(min=0), use_cache=False).logits
        return cm6.cross_entropy(logits[:, :-1], labels[:, 1:], class_dim=-1)

    def plain(self, batch):
        return self.model(self.labels(batch).clamp(min=0), labels=self.labels(batch), use_cache=False).loss


class Mixing(Twin):
    """One batch in ten."""

    def augment(self, batch):
        return batch | {"x": (batch["x"] + batch["x"].flip(0)) / 2} if torch.rand(()) < 0.1 else batch


class Dropping(Twin):
    def __init__(self, data, interact=None):
        super().__init__(data)
        self.net.insert(2, nn.Dropout(0.5))
        self.rows_interact = interact

    def optimizers(self, settings):
        return torch.optim.SGD(self.parameters(), 0)


class Talking(Twin):
    def __init__(self, data, where):
        super().__init__(data)
        self.where = where
        self.register_buffer("step", torch.zeros(()))

    def forward(self, batch):
        loss = super().forward(batch)
        if self.where == "forward" or (self.where == "later" and self.step > 2):
            all_gather([torch.empty_like(loss) for _ in range(dist.get_world_size())], loss.detach())
        if self.where == "functional":
            _functional_collectives.all_reduce(loss, "sum", dist.group.WORLD)
        if self.where == "backward" and self.training:
            loss.register_hook(dist.all_reduce)
        if self.where == "validation" and not self.training:
            dist.all_reduce(loss)
        return loss

    def after_step(self, step):
        self.step += 1
        if self.where == "after_step":
            dist.broadcast(self.step, 0)
