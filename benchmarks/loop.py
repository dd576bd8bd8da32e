"""cm6's whole training loop beside a bare step and a plain DDP loop. Start it with python or with torchrun.

They take turns in the same processes, by default with one lane each. With more, a rival adds up as many micro-batches.
The rivals run with deterministic algorithms off. cm6 saves every 250 steps, and neither validates nor probes.
"""

import argparse
import itertools
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks.inputs import TENTH_SIZE, curriculum_of, kept_arrays
from benchmarks.plain import Rows, plain_step
from benchmarks.tasks import Photos, digits, random_images, random_tokens
from cm6.checks.flops import peak_flops
from cm6.config.loading import load_config
from cm6.config.settings import Config
from cm6.data.items import Datasets
from cm6.distributed.world import join_world
from cm6.feed.dataset_schedule import write_schedule
from cm6.run.checkpointer import Checkpointer
from cm6.run.context import RunContext, build_context
from cm6.run.loop import train
from cm6.run.reporter import Reporter
from cm6.run.resume import begin, find_start
from cm6.run.stopping import Decision, StopVotes
from cm6.run.trainer import Trainer
from cm6.signals import Signals
from cm6.store.folder import RunFolder
from cm6.tables import table
from cm6.types import Array

_FIRST_TURN = 25  # After a warm-up. A turn never ends on a save, whose background work would slow a rival.
_TASKS: dict[str, tuple[Callable[[], dict[str, Array]], int, list[str]]] = {  # Each one's rows, passes and settings.
    "images": (partial(random_images, 50_000), 20, ["model.kind=benchmarks.tasks:Images"]),
    "masked": (partial(random_tokens, 50_000), 20, ["model.kind=benchmarks.tasks:Tagger", "train.micro_batch=32"]),
    "digits": (digits, 255, ["model.kind=benchmarks.tasks:Digits", "train.lanes=4", "train.micro_batch=16"]),
}
_JPEG = ["model.kind=benchmarks.tasks:Images", "train.micro_batch=32"]
_OURS = "cm6's whole loop"


class _Turns(StopVotes):
    """Lets the rivals run between two of cm6's steps, and keeps everyone's time."""

    def __init__(self, trainer: Trainer, folder: RunFolder, config: Config, steps: int) -> None:
        super().__init__(trainer, folder, config.run, Signals(), time.time)
        self._rivals, self._steps, self._since = _rivals(config, trainer.context), steps, 0.0
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.vote_seconds = 0.0

    def cast(self) -> None:
        with self._voting():
            super().cast()

    @contextmanager
    def _voting(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        if self._trainer.step > _FIRST_TURN:
            self.vote_seconds += time.perf_counter() - started

    def decide(self) -> Decision:
        with self._voting():
            decision = super().decide()
        step = self._trainer.step
        if step >= _FIRST_TURN and (step - _FIRST_TURN) % self._steps == 0:
            self._end_turn(_OURS)
            torch.use_deterministic_algorithms(False)
            for name, rival in self._rivals.items():
                for _ in range(self._steps):
                    rival()
                self._end_turn(name)
            torch.use_deterministic_algorithms(True)
        return decision

    def _end_turn(self, name: str) -> None:
        if self._trainer.context.hardware.device.type == "cuda":
            torch.cuda.synchronize()
        self._trainer.context.world.begin_maximum([0])()  # A turn ends with its slowest process.
        if self._trainer.step > _FIRST_TURN:
            self.seconds[name].append(time.perf_counter() - self._since)
        if self._settings.workers:
            time.sleep(0.2)  # They would finish loading ahead in the next one's time.
        self._since = time.perf_counter()


def _rivals(config: Config, context: RunContext) -> dict[str, Callable[[], None]]:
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


def _report(context: RunContext, steps: int, seconds: dict[str, list[float]]) -> str:
    speeds = {name: context.plan.step_size * steps * len(turns) / sum(turns) for name, turns in seconds.items()}
    ours, peak = next(iter(speeds.values())), peak_flops(context.hardware, context.world)
    flops = context.row_flops or 0
    rows = [
        (name, round(speed), f"{ours / speed:.3f}", f"{flops * speed / peak:.1%}" if peak else "-")
        for name, speed in speeds.items()
    ]
    where = f"{context.world.size} process(es) over {context.hardware.gradient_backend}"
    return table(rows, (where, "rows a second", "cm6's ratio to it", "MFU"))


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
            write_schedule(folder, datasets, seed=0)
        settings = [
            f"run.data={folder.schedule if datasets else world.from_leader(lambda: _data(arguments.task))}",
            f"run.stop_after_step={_FIRST_TURN + arguments.steps * arguments.turns}",
            *("run.checkpoint_every=250", "run.validate_every=", "run.probe_every="),
        ]
        own = _JPEG if on_files else _TASKS[arguments.task][2] if arguments.task else []
        config = load_config(
            None if own else arguments.config, [f"train.lanes={world.size}", *own, *arguments.set, *settings]
        )
        if getattr(config.model, "loops", None):
            parser.error("The rivals have no short trajectory, so they would do less work for a looped model.")
        context = build_context(config, world, datasets=datasets)
        with folder.locked():
            trainer, resume_check = begin(context, start := find_start(context, folder, None), None, time.time())
            turns = _Turns(trainer, folder, config, arguments.steps)
            with (
                closing(Reporter(trainer, folder, config.run)) as seen,
                closing(Checkpointer(trainer, folder, seen, start, resume_check, config)) as checkpointer,
            ):
                train(trainer, seen, checkpointer, turns)
        if world.leader:
            print(_report(context, arguments.steps, turns.seconds))
            print(
                f"The vote on whether to stop takes {turns.vote_seconds / sum(turns.seconds[_OURS]):.2%} of cm6's time."
            )


if __name__ == "__main__":
    main()
