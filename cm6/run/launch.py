"""One launch of a run: take the folder, start afresh or resume, train, and record how it went."""

import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import torch

from cm6.config.loading import Request, config_text
from cm6.data.gate import explaining_truncation
from cm6.data.items import Datasets
from cm6.distributed.world import World, join_world
from cm6.errors import RunFailure, UserError, explain, is_out_of_memory
from cm6.feed.dataset_schedule import write_schedule
from cm6.run.checkpointer import Checkpointer
from cm6.run.context import build_context
from cm6.run.loop import train
from cm6.run.reporter import Reporter
from cm6.run.resume import begin, find_start
from cm6.run.settings import patience, settle_settings
from cm6.run.stopping import Stop, StopVotes
from cm6.signals import Signals
from cm6.store.folder import RunFolder
from cm6.store.results import complete_results
from cm6.tables import share_text
from cm6.task import Task


def launch(
    request: Request,
    resume: Path | None = None,
    signals: Signals | None = None,
    clock: Callable[[], float] = time.time,
    task: type[Task] | None = None,
    datasets: Datasets | None = None,
) -> Stop | None:
    """Train until the run ends or pauses. None means that it had ended before. Every process calls this."""
    asked = request.config().run
    if asked.dir is None:
        raise UserError("No run folder is named. Pass --run-dir RUN, or set run.dir.")
    folder = RunFolder(asked.dir)
    with join_world(patience(request)) as world, ExitStack() as held:
        with reporting_failure(world, None):
            config = world.from_leader(lambda: settle_settings(request, resume))
            settings, is_new = config.run, False
            if datasets:
                write = partial(write_schedule, folder, datasets, config.train.seed, settings.workers, resume)
                is_new = world.from_leader(write)
            context = build_context(config, world, task, datasets, just_surveyed=is_new)
        if world.leader and context.items.share < 1:
            print(
                f"cm6: note: a launch compares {share_text(context.items.share)} of the dataset with what the run began "
                "on, and won't notice a change to the rest. run.verify() compares every item that was trained on.",
                file=sys.stderr,
            )
        world.from_leader(lambda: held.enter_context(folder.locked()))
        if not world.leader:
            folder.share_lock()
        start = find_start(context, folder, resume)
        if start.ended:
            world.from_leader(lambda: complete_results(folder))
            if world.leader:
                print(f"The run in {folder.path} has ended, so there is nothing to train. Results: {folder.results}")
            return None
        with (
            reporting_failure(world, folder),
            explaining_truncation(context.data, partial(_record_failure, world, folder)),
        ):
            trainer, resume_check = begin(context, start, settings.deadline, clock())
            reporter = held.enter_context(closing(Reporter(trainer, folder, settings)))
            checkpointer = Checkpointer(trainer, folder, reporter, start, resume_check, settings, config_text(config))
            held.callback(checkpointer.close)
            del start  # While its checkpoint is mapped, deleting that would free no room.
            return train(
                trainer, reporter, checkpointer, StopVotes(trainer, folder, settings, signals or Signals(), clock)
            )


@contextmanager
def reporting_failure(world: World, folder: RunFolder | None) -> Iterator[None]:
    """Turn a fault into one reason, the first process's, and put it in the status. A refusal changes no status."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            traceback.clear_frames(error.__traceback__)  # They hold what filled it.
        expected = _expected_reason(error, world.rank)
        own = expected or f"Rank {world.rank} failed: {explain(error)}"
        first = _record_failure(world, folder, own)
        if first == own and not expected:
            raise  # A fault in the code: show where.
        raise RunFailure(first) from error


def _record_failure(world: World, folder: RunFolder | None, reason: str) -> str:
    first = world.first_failure(reason)
    if folder:
        with suppress(OSError, UserError, RunFailure):  # On a full disk, the message on standard error is all there is.
            folder.write_failure(first)
    return first


def _expected_reason(error: Exception, rank: int) -> str | None:
    if isinstance(error, RunFailure):
        return explain(error)
    if is_out_of_memory(error):
        return (
            f"Rank {rank} ran out of memory. Lower train.micro_batch, the model's size (such as model.width and "
            "model.layers), train.lanes or train.threads, or ask for more memory."
        )
    if isinstance(error, OSError):
        return f"Rank {rank} failed: {explain(error)}"
    if isinstance(error, torch.OutOfMemoryError):
        return (
            f"Rank {rank} ran out of GPU memory. Free the GPU, or start a new run with half the train.micro_batch "
            "and twice the train.lanes, which keeps the size of a step."
        )
    if isinstance(error, RuntimeError) and "gloo" in str(error).lower():
        return f"Rank {rank} lost contact with another process, which was killed or hangs. The same command carries on."
    return None
