"""cm6's whole training loop beside a bare step and a plain DDP loop. Start it with python or with torchrun.

They take turns in the same processes, by default with one lane each. With more, a rival adds up as many micro-batches.
The rivals run with deterministic algorithms off. cm6 saves every 250 steps, and neither validates nor probes.
"""

import argparse
import itertools
import tempfile
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks.inputs import TENTH_SIZE, curriculum_of, kept_arrays
from benchmarks.plain import Rows, plain_step
from benchmarks.tasks import Photos, digits, random_images, random_tokens
from benchmarks.turns import OURS, Rivals, speed_table, take_turns, turn_settings
from cm6.config.loading import load_config
from cm6.config.settings import Config, TrainSettings
from cm6.data.items import Datasets
from cm6.distributed.world import join_world
from cm6.feed.dataset_schedule import write_schedule
from cm6.run.context import RunContext, build_context
from cm6.store.folder import RunFolder
from cm6.types import Array

_TASKS: dict[str, tuple[Callable[[], dict[str, Array]], int, list[str]]] = {  # Each one's rows, passes and settings.
    "images": (partial(random_images, 50_000), 20, ["model.kind=benchmarks.tasks:Images"]),
    "masked": (partial(random_tokens, 50_000), 20, ["model.kind=benchmarks.tasks:Tagger", "train.micro_batch=32"]),
    "digits": (digits, 255, ["model.kind=benchmarks.tasks:Digits", "train.lanes=4", "train.micro_batch=16"]),
}
_JPEG = ["model.kind=benchmarks.tasks:Images", "train.micro_batch=32"]


def _rivals(config: Config, context: RunContext) -> Rivals:
    given, device = context.loader.datasets, context.hardware.device
    rows, cuda = given.training if given else Rows(context.curriculum), device.type == "cuda"
    workers = config.run.workers if given else 4 * cuda  # On a CPU, they would only take the trainer's cores.
    sampler: DistributedSampler[int] = DistributedSampler(rows)
    lanes, size, ddp = (
        len(context.world.own_lanes(config.train.lanes)),
        config.train.micro_batch,
        context.world.size > 1,
    )

    def batches(size: int) -> Iterator[dict[str, torch.Tensor]]:
        return iter(DataLoader(rows, size, sampler=sampler, num_workers=workers, pin_memory=cuda))

    loaded, name = batches(size), f"{'plain DDP' if ddp else 'a bare loop'} with a DataLoader"
    resident = itertools.repeat({name: tensor.to(device) for name, tensor in next(loaded).items()})
    return {
        "a bare step, on one resident batch": plain_step(config, context, resident, ddp=False, parts=lanes),
        name: plain_step(config, context, loaded, ddp, lanes),
    } | ({f"{name}, in one batch": plain_step(config, context, batches(lanes * size), ddp, 1)} if lanes > 1 else {})


def _data(task: str | None) -> Path:
    if task is None:
        return curriculum_of(TENTH_SIZE)
    rows, passes, _ = _TASKS[task]
    return kept_arrays(task, rows(), passes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="cpu")
    parser.add_argument("--task", choices=[*_TASKS, "jpeg"], help="a task of one's own, instead of a config")
    parser.add_argument("--turns", type=int, default=25)
    parser.add_argument("--steps", type=int, default=20, help="in a turn; on a GPU, many more than a loader has ready")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    with join_world(timedelta(minutes=10)) as world, tempfile.TemporaryDirectory() as scratch:
        folder, on_files = RunFolder(Path(scratch, "run")), arguments.task == "jpeg"
        datasets = Datasets.of(Photos(Path(scratch)), None, None) if on_files else None
        if datasets:
            write_schedule(folder, datasets, TrainSettings())
        settings = [
            f"run.data={folder.schedule if datasets else world.from_leader(lambda: _data(arguments.task))}",
            *turn_settings(arguments.turns, arguments.steps),
        ]
        own = _JPEG if on_files else _TASKS[arguments.task][2] if arguments.task else []
        config = load_config(
            None if own else arguments.config, [f"train.lanes={world.size}", *own, *arguments.set, *settings]
        )
        if getattr(config.model, "loops", None):
            parser.error("The rivals have no short trajectory, so they would do less work for a looped model.")
        context = build_context(config, world, datasets=datasets)
        turns = take_turns(context, config, folder, partial(_rivals, config, context), arguments.steps)
        if world.leader:
            print(speed_table(context, arguments.steps, turns.seconds))
            for what, seconds in (
                ("vote on whether to stop", turns.vote_seconds),
                ("dashboard", turns.dashboard_seconds),
            ):
                print(f"The {what} takes {seconds / sum(turns.seconds[OURS]):.2%} of cm6's time.")


if __name__ == "__main__":
    main()
