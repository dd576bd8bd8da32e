"""Where a launch begins: afresh, from a checkpoint, or not at all because the run has ended."""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from cm6.config.times import deadline_time
from cm6.errors import UserError
from cm6.files import read_json
from cm6.run.checkpoint import Checkpoint, read_checkpoint
from cm6.run.folder import RunFolder
from cm6.run.identity import Identity, run_identity
from cm6.run.results import write_results
from cm6.run.resume import NoSoundCheckpoint, check_identity, check_resumable, newest_sound
from cm6.run.weights import Weights, load_parent
from cm6.train.training import Setup, Training


@dataclass(frozen=True)
class Start:
    identity: Identity
    checkpoint: Checkpoint | None = None
    weights: dict[str, Tensor] | None = None  # a parent's, for a new run
    deadline: float | None = None


def find_start(setup: Setup, folder: RunFolder, resume: Path | None, now: float) -> Start | None:
    """Where to begin, or None if the run has ended."""
    config = setup.config
    named = read_checkpoint(resume) if resume else None
    newest = _newest(folder, required=named is None)
    results = read_json(folder.results) if newest is None and folder.results.exists() else None
    earlier = [record["identity"] for record in (named, newest, results) if record]
    identity, parent = identify(setup, folder, earlier)

    if named:
        return Start(identity, named)
    if newest and not newest["terminal"]:
        return Start(identity, newest)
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
    deadline = deadline_time(config.run.deadline, now) if config.run.deadline else None
    return Start(identity, None, parent.tensors if parent else None, deadline)


def identify(setup: Setup, folder: RunFolder, earlier: list[Identity]) -> tuple[Identity, Weights | None]:
    """This launch's identity, which must equal the `earlier` ones that the folder holds."""
    config = setup.config
    path = config.train.init_from
    # A parent that has since been deleted doesn't stop its child from resuming.
    parent = load_parent(path) if path and (path.exists() or not earlier) else None
    parent_sha256 = parent.sha256 if parent else None
    if path and not parent:
        parent_sha256 = earlier[0]["train"]["init_from"] or "missing"
    identity = run_identity(config, setup.curriculum.manifest, parent_sha256)
    for saved in earlier:
        check_identity(saved, identity, folder)
    if parent:
        parent.check_fits(identity)
    return identity, parent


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


def resume_from(training: Training, checkpoint: Checkpoint, path: Path) -> None:
    try:
        training.inexact = check_resumable(checkpoint, training.setup.config, training.setup.hardware.environment())
        training.restore(checkpoint)
    except UserError as error:
        raise UserError(f"Can't resume from {path}: {error}.") from error
