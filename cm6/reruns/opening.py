"""Opens a run for a command that takes its steps again."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

import torch

from cm6.data.items import Datasets
from cm6.errors import UserError
from cm6.model.trained import Trained
from cm6.reruns.folder import WorkFolder
from cm6.reruns.progress import Progress
from cm6.run.failures import reporting_failure
from cm6.run.replay import Replay, open_replay
from cm6.store.checkpoint import Checkpoint
from cm6.store.checkpoint_folder import newest_sound
from cm6.store.folder import RunFolder


@dataclass(frozen=True)
class Opened:
    again: Replay
    progress: Progress
    folder: WorkFolder


def newest_of(trained: Trained, command: str, least_step: int = 1) -> Checkpoint:
    folder = RunFolder(trained.model)
    if not folder.status.exists():
        raise UserError(
            f"{folder.path} is not a run folder. {command} needs the run itself, not an export or a checkpoint."
        )
    if not (end := newest_sound(folder)) or end["step"] < least_step:
        raise UserError(f"{folder.path} has no checkpoint of a step that it has trained.")
    return end


@contextmanager
def open_run(trained: Trained, datasets: Datasets | None, ran_on: str, command: str) -> Iterator[Opened]:
    """Under torchrun, the processes that call it share the work. `ran_on` is the run's device."""
    folder, device = (
        RunFolder(trained.model),
        "cuda" if ran_on.startswith("cuda") and torch.cuda.is_available() else "cpu",
    )
    opened = folder, datasets or trained.data, trained.task, trained.trust_code, device
    with open_replay(*opened, processes="all that come") as again, ExitStack() as stack:
        world = again.trainer.context.world
        if world.size > 1:  # The others would only see a broken connection.
            stack.enter_context(reporting_failure(world, None))
        progress = stack.enter_context(closing(Progress(world.leader, command)))
        yield Opened(again, progress, WorkFolder(folder.path / command, world))
