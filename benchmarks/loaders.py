"""A GAN, and batches bucketed by length, each beside its plain loop. Start it with python or with torchrun.

They take turns in the same processes, on the same batches, as in `benchmarks.loop`.
"""

import argparse
import itertools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from benchmarks.job import CHECKOUT
from benchmarks.tasks import random_tokens
from benchmarks.turns import FIRST_TURN, Rivals, speed_table, take_turns, turn_settings
from cm6.config.loading import read_request
from cm6.config.settings import Config
from cm6.feed.batches import moved
from cm6.feed.data_loaders import datasets_of
from cm6.feed.dataset_schedule import write_schedule
from cm6.model.building import build_task
from cm6.run.context import RunContext, build_context
from cm6.run.settings import world_and_settings
from cm6.store.folder import RunFolder


def _images(size: int) -> DataLoader[Any]:
    images: Any = torch.randint(256, (12_800, 1, 28, 28), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    return DataLoader(images, batch_size=size)


def _padded(items: Sequence[tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
    tokens, labels = map(list, zip(*items, strict=True))
    return {"tokens": pad_sequence(tokens, True), "labels": pad_sequence(labels, True, -100)}


def _buckets(size: int) -> DataLoader[Any]:
    """A batch has up to so many tokens, with its padding."""
    rows, batches = random_tokens(4000), [list[int]()]
    lengths = (rows["labels"] >= 0).sum(1)
    items: Any = [tuple(torch.tensor(one[at, :length]) for one in rows.values()) for at, length in enumerate(lengths)]
    for index in lengths.argsort().tolist():
        if (len(batches[-1]) + 1) * lengths[index] > size:
            batches.append([])
        batches[-1].append(index)
    np.random.default_rng(0).shuffle(batches)
    return DataLoader(items, batch_sampler=batches, collate_fn=_padded)


def _own_share(loader: DataLoader[Any], context: RunContext, skipped: int) -> Iterator[Any]:
    """This process's part of each batch, for ever."""
    rank, size = context.world.rank, context.world.size
    batches = [np.array_split(batch, size)[rank].tolist() for batch in loader.batch_sampler or ()]
    shares = DataLoader(loader.dataset, batch_sampler=batches, collate_fn=loader.collate_fn)
    endless = itertools.chain.from_iterable(itertools.repeat(shares))
    return (moved(batch, context.hardware.device) for batch in itertools.islice(endless, skipped, None))


def _wrapped(module: nn.Module, context: RunContext) -> nn.Module:
    if context.world.size == 1:
        return module
    group = torch.distributed.new_group(backend=context.hardware.gradient_backend)
    # A GAN's critic runs twice before a backward pass, which fails if DDP sends buffers in between.
    return DistributedDataParallel(module, process_group=group, broadcast_buffers=False)


def _plain_gan(gan: Any, batches: Iterator[Any], context: RunContext) -> Callable[[], None]:
    turns = list(zip((gan.critic_loss, gan.forward), gan.optimizers(None), strict=True))
    gan.generator, gan.critic = _wrapped(gan.generator, context), _wrapped(gan.critic, context)

    def step() -> None:
        images = next(batches)
        for loss, optimizer in turns:
            optimizer.zero_grad()
            loss(images).mean().backward()
            optimizer.step()

    return step


def _plain_tagger(tagger: Any, batches: Iterator[Any], context: RunContext) -> Callable[[], None]:
    model, optimizer = _wrapped(tagger, context), torch.optim.AdamW(tagger.parameters(), fused=True)

    def step() -> None:
        optimizer.zero_grad()
        losses = model(next(batches))
        (losses.loss.sum() / losses.weights.sum()).backward()
        optimizer.step()

    return step


_KINDS = {  # Each one's task, DataLoader, plain loop and usual size of a batch.
    "gan": (f"{CHECKOUT}/examples/gan.py:Gan", _images, _plain_gan, 128),
    "buckets": ("benchmarks.tasks:Tagger", _buckets, _plain_tagger, 4096),
}


def _rivals(kind: str, loader: DataLoader[Any], steps: int, config: Config, context: RunContext) -> Rivals:
    task = build_task(config.model, context.curriculum.manifest.rows, config.train.seed).to(context.hardware.device)
    batches = _own_share(loader, context, skipped=FIRST_TURN - steps)  # Its warm-up is one turn.
    return {"plain DDP" if context.world.size > 1 else "a plain loop": _KINDS[kind][2](task, batches, context)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=_KINDS)
    parser.add_argument("--size", type=int, help="of a batch, in images or in tokens")
    parser.add_argument("--turns", type=int, default=25)
    parser.add_argument("--steps", type=int, default=20, choices=range(1, FIRST_TURN + 1), metavar="STEPS")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    task, loader_of, _, usual_size = _KINDS[arguments.kind]
    loader = loader_of(arguments.size or usual_size)
    datasets = datasets_of(loader, None, None, passes=2 + arguments.turns * arguments.steps // len(loader))
    assert datasets
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder(Path(scratch, "run"))
        settings = [f"model.kind={task}", f"run.dir={folder.path}", *turn_settings(arguments.turns, arguments.steps)]
        settings += ["run.log_every=100"] * (arguments.kind == "gan")  # as in the example, which then draws samples
        with world_and_settings(read_request("plain", settings + arguments.set), None, datasets) as (world, config):
            assert config.run.dir
            folder = RunFolder(config.run.dir)  # the leader's
            world.from_leader(lambda: write_schedule(folder, datasets, config.train))
            context = build_context(config, world, datasets=datasets)
            rivals = partial(_rivals, arguments.kind, loader, arguments.steps, config, context)
            turns = take_turns(context, config, RunFolder(Path(scratch, "own")), rivals, arguments.steps)
            if world.leader:
                print(speed_table(context, arguments.steps, turns.seconds))


if __name__ == "__main__":
    main()
