"""One launch of a run: take the folder, start afresh or resume, train, and record how it went."""

import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from cm6.config.loading import Request
from cm6.config.settings import Config
from cm6.dashboard.groups import users_groupings
from cm6.data.gate import explaining_truncation
from cm6.data.items import Datasets
from cm6.distributed.world import World
from cm6.errors import UserError
from cm6.feed.dataset_schedule import write_schedule
from cm6.run.checkpointer import Checkpointer
from cm6.run.context import RunContext, build_context
from cm6.run.failures import record_failure, reporting_failure
from cm6.run.loop import train
from cm6.run.reporter import Reporter
from cm6.run.resume import begin, find_start
from cm6.run.settings import world_and_settings
from cm6.run.stopping import MEDDLING, Stop, StopVotes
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
    group_by: Mapping[str, Any] | None = None,
) -> Stop | None:
    """Train until the run ends or pauses. None means that it had ended before. Every process calls this."""
    if (run_dir := request.config().run.dir) is None:
        raise UserError("No run folder is named. Pass --run-dir RUN, or set run.dir.")
    folder = RunFolder(run_dir)
    with world_and_settings(request, resume, datasets) as (world, config), ExitStack() as held:
        with reporting_failure(world, None):
            is_new = _write_schedule(folder, datasets, config, resume, world) if datasets else False
            context = build_context(config, world, task, datasets, just_surveyed=is_new)
        curriculum = context.curriculum
        groupings = world.together(lambda: users_groupings(group_by, curriculum.states, curriculum.groupings))
        _tell_share_compared(context)
        world.from_leader(lambda: held.enter_context(folder.locked()))
        if not world.leader:
            folder.share_lock()
        start = find_start(context, folder, resume)
        if start.ended:
            world.from_leader(lambda: complete_results(folder))
            if world.leader:
                print(f"The run in {folder.path} has ended, so there is nothing to train. Results: {folder.results}")
            return None
        on_truncation = partial(record_failure, world, folder)
        with reporting_failure(world, folder), explaining_truncation(context.data, on_truncation):
            trainer, resume_check = begin(context, start, config.run.deadline, clock())
            reporter = held.enter_context(closing(Reporter(trainer, folder, config.run, groupings)))
            checkpointer = Checkpointer(trainer, folder, reporter, start, resume_check, config)
            held.callback(checkpointer.close)
            del start  # While its checkpoint is mapped, deleting that would free no room.
            votes = StopVotes(trainer, folder, config.run, signals or Signals(), clock)
            stop = train(trainer, reporter, checkpointer, votes)
        if stop.is_refusal:
            world.refuse(MEDDLING)
        return stop


def _write_schedule(folder: RunFolder, datasets: Datasets, config: Config, resume: Path | None, world: World) -> bool:
    return world.from_leader(lambda: write_schedule(folder, datasets, config.train, config.run.workers, resume))


def _tell_share_compared(context: RunContext) -> None:
    if context.world.leader and context.items.share < 1:
        print(
            f"cm6: note: each launch compares only {share_text(context.items.share)} of the dataset with what the run "
            "began on, and won't notice a change to the rest. run.verify() compares every item that was trained on.",
            file=sys.stderr,
        )
