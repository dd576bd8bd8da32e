"""One launch of a run: take the folder, start afresh or resume, train, and record how it went."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from torch import Tensor

from cm6.config.settings import Config
from cm6.config.times import deadline_time
from cm6.errors import RunFailure, UserError, explain
from cm6.files import read_json
from cm6.run.checkpoint import Checkpoint, read_checkpoint
from cm6.run.folder import RunFolder
from cm6.run.identity import Identity, run_identity
from cm6.run.parent import load_parent
from cm6.run.results import write_results
from cm6.run.resume import NoSoundCheckpoint, check_identity, check_resumable, newest_sound
from cm6.step.team import join_team
from cm6.train.loop import train
from cm6.train.recorder import Recorder
from cm6.train.signals import Signals
from cm6.train.training import Setup, Training, set_up
from cm6.train.votes import Votes


@dataclass(frozen=True)
class _Start:
    identity: Identity
    checkpoint: Checkpoint | None = None
    weights: dict[str, Tensor] | None = None  # a parent's, for a new run
    deadline: float | None = None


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
        start = team.from_leader(lambda: _find_start(setup, folder, resume, clock()))
        if start is None:
            return
        training = Training(setup, start.identity, start.weights)
        training.deadline = start.deadline
        if (checkpoint := start.checkpoint) is not None:
            team.together(lambda: _resume(training, checkpoint, resume or folder.checkpoint(checkpoint["step"])))
        recorder = held.enter_context(closing(Recorder(training, folder)))
        try:
            train(training, recorder, Votes(training, folder, signals or Signals(), clock))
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


def _find_start(setup: Setup, folder: RunFolder, resume: Path | None, now: float) -> _Start | None:
    """Where to begin, or None if the run has ended."""
    config = setup.config
    named = read_checkpoint(resume) if resume else None
    newest = _newest(folder, required=named is None)
    results = read_json(folder.results) if newest is None and folder.results.exists() else None
    earlier = [record["identity"] for record in (named, newest, results) if record]

    path = config.train.init_from
    # A parent that has since been deleted doesn't stop its child from resuming.
    parent = load_parent(path) if path and (path.exists() or not earlier) else None
    parent_sha256 = parent.sha256 if parent else path and (earlier[0]["train"]["init_from"] or "missing")
    identity = run_identity(config, setup.curriculum.manifest, parent_sha256)
    for saved in earlier:
        check_identity(saved, identity, folder)

    if named:
        return _Start(identity, named)
    if newest and not newest["terminal"]:
        return _Start(identity, newest)
    if newest:
        _heal(folder, newest)
    if newest or results:
        print(f"The run in {folder.path} has ended, so there is nothing to train. Results: {folder.results}")
        return None
    if folder.status.exists() and folder.read_status().get("step"):
        raise UserError(
            f"{folder.path} has trained before, but its checkpoints are gone. "
            "Restore one from a copy, or start again in another --run-dir."
        )
    if parent:
        parent.check_fits(identity)
    deadline = deadline_time(config.run.deadline, now) if config.run.deadline else None
    return _Start(identity, None, parent.weights if parent else None, deadline)


def _newest(folder: RunFolder, required: bool) -> Checkpoint | None:
    try:
        return newest_sound(folder, set_aside=True)
    except NoSoundCheckpoint:
        if required:
            raise
        return None


def _heal(folder: RunFolder, terminal: Checkpoint) -> None:
    """Write whatever a kill after the terminal checkpoint left unwritten."""
    write_results(folder, terminal, only_missing=True)
    if not folder.status.exists() or folder.read_status().get("state") != terminal["ended"]:
        cursor = terminal["exposures"]["cursor"]
        folder.write_status(terminal["ended"], terminal["step"], cursor, "the terminal checkpoint is written")


def _resume(training: Training, checkpoint: Checkpoint, path: Path) -> None:
    try:
        training.inexact = check_resumable(checkpoint, training.setup.config, training.setup.hardware.environment())
        training.restore(checkpoint)
    except UserError as error:
        raise UserError(f"Can't resume from {path}: {error}.") from error
