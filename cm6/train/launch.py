"""One launch of a run: take the folder, start afresh or resume, train, and record how it went."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from datetime import timedelta
from pathlib import Path

from cm6.config.settings import Config
from cm6.errors import RunFailure, UserError, explain
from cm6.run.folder import RunFolder
from cm6.step.team import join_team
from cm6.train.loop import train
from cm6.train.observer import Observer
from cm6.train.recorder import Recorder
from cm6.train.signals import Signals
from cm6.train.start import find_start, resume_from
from cm6.train.training import Training, set_up
from cm6.train.votes import Votes


def launch(
    config: Config, resume: Path | None = None, signals: Signals | None = None, clock: Callable[[], float] = time.time
) -> None:
    """Train until the run ends or pauses. Under torchrun, every process calls this."""
    if config.run.dir is None:
        raise UserError("No run folder is named. Pass --run-dir RUN, or set run.dir.")
    folder, config = RunFolder(config.run.dir), config.with_absolute_paths()
    with join_team(timedelta(minutes=config.run.timeout_minutes)) as team, ExitStack() as held:
        setup = set_up(config, team)
        team.from_leader(lambda: held.enter_context(folder.locked()))
        start = team.from_leader(lambda: find_start(setup, folder, resume, clock()))
        if start is None:
            return
        training = Training(setup, start.identity, start.weights)
        training.deadline = start.deadline
        if (checkpoint := start.checkpoint) is not None:
            team.together(lambda: resume_from(training, checkpoint, resume or folder.checkpoint(checkpoint["step"])))
        observer = held.enter_context(closing(Observer(training, folder)))
        recorder = held.enter_context(closing(Recorder(training, folder, observer)))
        try:
            train(training, observer, recorder, Votes(training, folder, signals or Signals(), clock))
        except Exception as error:
            own = _reason(error, team.rank)
            first = team.first_failure(own)
            recorder.fail(first)
            if first == own and not isinstance(error, RunFailure | OSError) and not _lost_contact(error):
                raise  # A fault in the code: show where.
            raise RunFailure(first) from error


def _lost_contact(error: Exception) -> bool:
    return isinstance(error, RuntimeError) and "gloo" in str(error).lower()


def _reason(error: Exception, rank: int) -> str:
    if _lost_contact(error):
        return f"Rank {rank} lost contact with another process, which was killed or hangs. The same command carries on."
    return explain(error) if isinstance(error, RunFailure) else f"Rank {rank} failed: {explain(error)}"
