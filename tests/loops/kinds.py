"""Twelve kinds of training script. Each is a task, and in `plain` the loop that it would be without cm6.

A plain loop gets `epochs`: for each epoch its batches, and of each batch its `lanes` and the `whole` of it.
Run as a script, this takes each task that it is given a little further.
"""

import json
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.optim import LBFGS, SGD, lr_scheduler
from torch.utils.data import DataLoader, WeightedRandomSampler

import cm6

DRAWN = []  # all the noise that has been drawn, so that a plain loop can use the same


def points(count, seed=0):
    """One label in four is 1."""
    label = (torch.arange(count) % 4 == 1).long()
    x = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed)) + label[:, None] * 0.7
    return list(zip(x, label, strict=True))


def sentences(count):
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(2, 12, (count,), generator=generator).tolist()
    return [torch.randint(2, 9, (length,), generator=generator) for length in lengths]


class Classifier(cm6.Task):
    passes, settings, validation = 3, {}, None

    def __init__(self, data):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2))

    @staticmethod
    def loader():
        """An epoch has three batches of 12 and one of 5."""
        return DataLoader(points(41), batch_size=12, shuffle=True)

    def forward(self, batch):
        return cm6.cross_entropy(self.net(batch[0]), batch[1])

    def mean_loss(self, batch):
        return functional.cross_entropy(self.net(batch[0]), batch[1])

    def optimizers(self, settings):
        """Unlike Adam, it shows a gradient of the wrong size."""
        return SGD(self.parameters(), 0.1, 0.9, weight_decay=0.01)

    def plain(self, epochs):
        optimizer = self.optimizers(None)
        for epoch in epochs:
            self.plain_epoch(epoch, optimizer)

    def plain_epoch(self, epoch, optimizer):
        for batch in epoch:
            optimizer.zero_grad()
            self.mean_loss(batch.whole).backward()
            optimizer.step()

    def held_out(self):
        return torch.utils.data.default_collate(self.validation)


class Dcgan(Classifier):
    """As in pytorch/examples, the generator's output in the critic's turn is detached, and both have BatchNorm."""

    def __init__(self, data):
        cm6.Task.__init__(self)
        self.generator = nn.Sequential(
            nn.ConvTranspose2d(3, 4, 4, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.ConvTranspose2d(4, 1, 4, 2, 1)
        )
        self.critic = nn.Sequential(
            nn.Conv2d(1, 4, 4, 2, 1, bias=False), nn.BatchNorm2d(4), nn.LeakyReLU(0.2), nn.Conv2d(4, 1, 4), nn.Flatten()
        )

    @staticmethod
    def loader():
        return DataLoader(torch.rand(42, 1, 8, 8, generator=torch.Generator().manual_seed(0)), 12, shuffle=True)

    def noise(self, *shape):
        DRAWN.append(drawn := torch.randn(shape, device=next(self.parameters()).device))
        return drawn

    def forward(self, real):
        fake = self.generator(self.noise(len(real), 3, 1, 1))
        return functional.softplus(-self.critic(fake))

    def critic_loss(self, real):
        fake = self.generator(self.noise(len(real), 3, 1, 1)).detach()
        return functional.softplus(-self.critic(real)) + functional.softplus(self.critic(fake))

    def optimizers(self, settings):
        return [SGD(player.parameters(), 0.05, 0.5) for player in (self.critic, self.generator)]

    def optimize(self, step):
        critic, generator = step.optimizers
        step.backward(self.critic_loss)
        step.update(critic)
        step.backward()
        step.update(generator)

    def plain(self, epochs):
        turns = list(zip((self.critic_loss, self.forward), self.optimizers(None), strict=True))
        for batch in (batch for epoch in epochs for batch in epoch):
            for loss, optimizer in turns:
                optimizer.zero_grad()
                for lane in batch.lanes:  # BatchNorm sees one at a time, as under DDP.
                    (loss(lane).sum() / len(batch.whole)).backward()
                optimizer.step()


class WganGp(Dcgan):
    """The generator has one turn for five of the critic."""

    def __init__(self, data):
        cm6.Task.__init__(self)
        self.generator = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 64), nn.Unflatten(1, (1, 8, 8)))
        self.critic = nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, real):
        return -self.critic(self.generator(self.noise(len(real), 3))).mean()

    def critic_loss(self, real):
        fake, share = self.generator(self.noise(len(real), 3)).detach(), self.noise(len(real), 1, 1, 1).sigmoid()
        between = (share * real + (1 - share) * fake).requires_grad_()
        (slope,) = torch.autograd.grad(self.critic(between).sum(), between, create_graph=True)
        penalty = (slope.flatten(1).norm(dim=1) - 1).square().mean()
        return self.critic(fake).mean() - self.critic(real).mean() + 10 * penalty

    def optimizers(self, settings):
        return {name: SGD(getattr(self, name).parameters(), 0.01, 0.5) for name in ("critic", "generator")}

    def optimize(self, step):
        step.backward(self.critic_loss)
        step.update(step.optimizers["critic"])
        if step.number % 5 == 0:
            step.backward()
            step.update(step.optimizers["generator"])

    def plain(self, epochs):
        critic, generator = self.optimizers(None).values()
        for number, batch in enumerate((batch for epoch in epochs for batch in epoch), 1):
            for loss, optimizer in [(self.critic_loss, critic)] + [(self.forward, generator)] * (number % 5 == 0):
                optimizer.zero_grad()
                for lane in batch.lanes:
                    (loss(lane) * len(lane) / len(batch.whole)).backward()
                optimizer.step()


class Sam(Classifier):
    def optimize(self, step):
        step.backward()
        climb = self.climb()
        step.backward()
        self.descend(climb)
        step.update()

    @torch.no_grad()
    def climb(self):
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in self.parameters()])
        moves = [0.3 * weight.grad / norm for weight in self.parameters()]
        for weight, move in zip(self.parameters(), moves, strict=True):
            weight += move
        return moves

    @torch.no_grad()
    def descend(self, moves):
        for weight, move in zip(self.parameters(), moves, strict=True):
            weight -= move

    def plain_epoch(self, epoch, optimizer):
        for batch in epoch:
            optimizer.zero_grad()
            self.mean_loss(batch.whole).backward()
            climb = self.climb()
            optimizer.zero_grad()
            self.mean_loss(batch.whole).backward()
            self.descend(climb)
            optimizer.step()


class Lbfgs(Classifier):
    passes = 7

    def __init__(self, data):
        super().__init__(data)
        self.net = nn.Linear(6, 2)  # A convex loss, on which rounding doesn't grow.

    @staticmethod
    def loader():
        return DataLoader(points(41), batch_size=41)

    def optimizers(self, settings):
        return LBFGS(self.parameters(), lr=0.1, max_iter=2, history_size=4, line_search_fn="strong_wolfe")

    def optimize(self, step):
        step.optimizers.step(step.backward)

    def plain_epoch(self, epoch, optimizer):
        def closure():
            optimizer.zero_grad()
            (loss := self.mean_loss(epoch[0].whole)).backward()
            return loss

        optimizer.step(closure)


class Plateau(Classifier):
    passes, validation = 6, points(15, seed=1)

    def optimizers(self, settings):
        optimizer = super().optimizers(settings)
        self.plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1, threshold=0.5)
        return optimizer

    def after_validation(self, step, scores):
        self.plateau.step(scores["validation/loss"])

    def plain(self, epochs):
        optimizer = self.optimizers(None)
        for epoch in epochs:
            self.plain_epoch(epoch, optimizer)
            self.plateau.step(self.mean_loss(self.held_out()).item())
        assert optimizer.param_groups[0]["lr"] <= 0.025


class Unfreezing(Classifier):
    """One layer joins before the pause and one after it, each as a new group with a rate of its own."""

    passes, validation = 4, points(15, seed=1)

    def __init__(self, data):
        super().__init__(data)
        self.net = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
        self.net[:4].requires_grad_(False)

    def optimizers(self, settings):
        self.optimizer = SGD(self.net[4].parameters(), 0.1, 0.9)
        return self.optimizer

    def after_validation(self, step, scores):
        if step in (4, 12):
            layer = self.net[2 if step == 4 else 0].requires_grad_()
            self.optimizer.add_param_group({"params": layer.parameters(), "lr": 0.03})

    def plain(self, epochs):
        optimizer = self.optimizers(None)
        for number, epoch in enumerate(epochs, 1):
            self.plain_epoch(epoch, optimizer)
            self.after_validation(4 * number, {})


class Weighted(Classifier):
    """With the scheduler of torch's MNIST example."""

    @staticmethod
    def loader():
        data = points(41)
        return DataLoader(data, 12, sampler=WeightedRandomSampler([1 + 8 * label for _, label in data], 50))

    def optimizers(self, settings):
        optimizer = super().optimizers(settings)
        return optimizer, cm6.every_pass(lr_scheduler.StepLR(optimizer, 1, 0.7))

    def plain(self, epochs):
        optimizer = super().optimizers(None)
        scheduler = lr_scheduler.StepLR(optimizer, 1, 0.7)
        for epoch in epochs:
            self.plain_epoch(epoch, optimizer)
            scheduler.step()


class ByLength:
    """Batches of about 40 tokens, in a random order."""

    def __init__(self, data):
        self.batches = [[]]
        for index in sorted(range(len(data)), key=lambda index: len(data[index])):
            if (len(self.batches[-1]) + 1) * len(data[index]) > 40:
                self.batches.append([])
            self.batches[-1].append(index)

    def __iter__(self):
        return (self.batches[place] for place in torch.randperm(len(self.batches)))


def longest_first(items):
    return pad_sequence(sorted(items, key=len, reverse=True), batch_first=True)


class Buckets(Classifier):
    """Its collate function sorts, as pack_padded_sequence wants."""

    passes = 2

    def __init__(self, data):
        cm6.Task.__init__(self)
        self.embedding, self.gru, self.head = nn.Embedding(9, 4), nn.GRU(4, 5), nn.Linear(5, 9)

    @staticmethod
    def loader():
        return DataLoader(data := sentences(31), batch_sampler=ByLength(data), collate_fn=longest_first)

    def forward(self, tokens):
        packed = pack_padded_sequence(self.embedding(tokens), (tokens > 0).sum(1).cpu(), batch_first=True)
        return functional.cross_entropy(self.head(self.gru(packed)[1][0]), tokens[:, 0], reduction="none")

    def mean_loss(self, tokens):
        return self(tokens).mean()


class Lstm(Classifier):
    """Truncated backpropagation through time, as in the word language model of pytorch/examples."""

    passes, carried = 2, ("hidden",)

    def __init__(self, data):
        cm6.Task.__init__(self)
        self.embedding, self.lstm, self.head = nn.Embedding(9, 4), nn.LSTM(4, 5, batch_first=True), nn.Linear(5, 9)
        self.hidden = None

    @staticmethod
    def loader():
        """Six streams of text. Each batch has the next five tokens of each."""
        streams = torch.randint(9, (6, 31), generator=torch.Generator().manual_seed(0))
        return DataLoader([(at, stream[at : at + 6]) for at in range(0, 30, 5) for stream in streams], batch_size=6)

    def forward(self, batch):
        starts, tokens = batch
        outputs, self.hidden = self.lstm(self.embedding(tokens[:, :-1]), self.hidden if starts[0] else None)
        return cm6.cross_entropy(self.head(outputs), tokens[:, 1:])

    def plain_epoch(self, epoch, optimizer):
        hidden = None
        for batch in epoch:
            tokens = batch.whole[1]
            optimizer.zero_grad()
            outputs, hidden = self.lstm(self.embedding(tokens[:, :-1]), hidden)
            functional.cross_entropy(self.head(outputs).mT, tokens[:, 1:]).backward()
            optimizer.step()
            hidden = tuple(part.detach() for part in hidden)


class Ema(Classifier):
    def __init__(self, data):
        from diffusers.training_utils import EMAModel

        super().__init__(data)
        self.ema = EMAModel(self.net.parameters(), decay=0.9, use_ema_warmup=True)

    def after_step(self, step):
        self.ema.step(self.net.parameters())

    def plain_epoch(self, epoch, optimizer):
        for batch in epoch:
            super().plain_epoch([batch], optimizer)
            self.ema.step(self.net.parameters())


def for_t5(items):
    tokens = pad_sequence(items, batch_first=True)
    return {"input_ids": tokens, "attention_mask": tokens > 0, "labels": tokens.masked_fill(tokens == 0, -100)}


class T5(Classifier):
    passes = 2

    def __init__(self, data):
        from transformers import T5Config, T5ForConditionalGeneration

        cm6.Task.__init__(self)
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 9}
        self.model = T5ForConditionalGeneration(T5Config(**sizes, dropout_rate=0, decoder_start_token_id=0))

    @staticmethod
    def loader():
        return DataLoader(sentences(31), batch_size=8, shuffle=True, collate_fn=for_t5)

    def forward(self, batch):
        return cm6.Losses(self.model(**batch).loss, weights=(batch["labels"] != -100).sum())

    def mean_loss(self, batch):
        return self.model(**batch).loss


class Auroc(Classifier):
    passes, settings, validation = 30, {"train.monitor": "-auroc", "train.patience": 2}, points(40, seed=1)

    def forward(self, batch):
        logits = self.net(batch[0])
        loss = functional.cross_entropy(logits, batch[1], reduction="none")
        return cm6.Losses(loss, outputs={"chance": logits.softmax(1)[:, 1], "label": batch[1]})

    def score(self, outputs):
        from torchmetrics import AUROC

        return {"auroc": AUROC("binary")(outputs["chance"], outputs["label"])}

    def plain(self, epochs):
        from sklearn.metrics import roc_auc_score

        optimizer, (x, labels), scores = self.optimizers(None), self.held_out(), []
        for epoch in epochs:
            assert len(scores) < 3 or max(scores[-2:]) > max(scores[:-2]), "It should have stopped."
            self.plain_epoch(epoch, optimizer)
            scores.append(round(roc_auc_score(labels, self.net(x).softmax(1)[:, 1].detach()), 5))
        assert max(scores[-2:]) <= max(scores[:-2]), "It should have gone on."


KINDS = Dcgan, WganGp, Sam, Lbfgs, Plateau, Unfreezing, Weighted, Buckets, Lstm, Ema, T5, Auroc


def fit(kind, folder, device, stop_after_step=None):
    settings = {"train.lanes": 2, "run.device": device, "run.stop_after_step": stop_after_step} | kind.settings
    with torch.backends.cudnn.flags(torch.backends.cudnn.enabled, allow_tf32=False):  # The plain loops run on the CPU.
        return cm6.fit(
            kind, kind.loader(), folder, settings, validation=kind.validation, passes=kind.passes, config="plain"
        )


if __name__ == "__main__":
    from tests.loops import kinds

    for name, stop in json.loads(sys.argv[3]).items():
        fit(getattr(kinds, name), Path(sys.argv[1]) / name, sys.argv[2], stop)
