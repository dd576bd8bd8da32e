"""Where a launch begins: afresh, from a checkpoint, or not at all because the run has ended."""

import sys
from dataclasses import dataclass
from pathlib import Path

from cm6.config.times import deadline_time
from cm6.errors import UserError
from cm6.files import read_json
from cm6.store.checkpoint import Checkpoint, read_checkpoint
from cm6.store.folder import RunFolder
from cm6.store.identity import Identity, run_identity
from cm6.store.resume import check_identity, check_resumable, newest_sound, was_resumed_from
from cm6.store.weights import Weights, load_parent
from cm6.train.setup import Setup
from cm6.train.training import Training


@dataclass(frozen=True)
class Start:
    identity: Identity
    ended: bool = False
    checkpoint: Checkpoint | None = None
    named: Path | None = None  # the checkpoint's file, if --resume chose it
    parent: Weights | None = None  # for a new run
    deadline: float | None = None


def find_start(setup: Setup, folder: RunFolder, resume: Path | None, now: float, set_aside: bool = True) -> Start:
    """Refuse, or say where to begin. This changes nothing in the folder, except to set damaged checkpoints aside."""
    if resume and was_resumed_from(folder, resume):
        # A requeue repeats the command, and must not take the run back again.
        print(f"cm6: note: --resume has been applied. To go back again, delete {folder.resumed_from}.", file=sys.stderr)
        resume = None
    if folder.results.exists():
        if resume:
            _read_resumable(resume)
            raise UserError(f"The run in {folder.path} has ended. To resume from {resume}, choose another --run-dir.")
        return Start(_identify(setup, folder, [folder.read_results()["identity"]])[0], ended=True)

    checkpoint = _read_resumable(resume) if resume else newest_sound(folder, set_aside)
    earlier = [checkpoint["identity"]] if checkpoint else []
    if resume and folder.identity.exists():
        earlier.append(read_json(folder.identity))
    identity, parent = _identify(setup, folder, earlier)
    if not folder.identity.exists() and folder.config.exists():
        raise UserError(f"The run would overwrite {folder.config}. Move that file, or choose another --run-dir.")
    if checkpoint:
        return Start(identity, checkpoint["terminal"], checkpoint, resume)
    if folder.status.exists() and folder.read_status().get("step"):
        raise UserError(
            f"{folder.path} has trained before, but its checkpoints are gone. "
            "Restore one from a copy, or start again in another --run-dir."
        )
    deadline = setup.config.run.deadline
    return Start(identity, parent=parent, deadline=deadline_time(deadline, now) if deadline else None)


def _read_resumable(path: Path) -> Checkpoint:
    checkpoint = read_checkpoint(path)
    if checkpoint["terminal"]:
        raise UserError(f"{path}: terminal is true, so its run has ended. Use train.init_from to train it further.")
    return checkpoint


def _identify(setup: Setup, folder: RunFolder, earlier: list[Identity]) -> tuple[Identity, Weights | None]:
    """This launch's identity, which must equal the `earlier` ones."""
    path = setup.config.train.init_from
    # A parent that has since been deleted doesn't stop its child from resuming.
    parent = load_parent(path) if path and (path.exists() or not earlier) else None
    parent_sha256 = parent.sha256 if parent else None
    if path and not parent:
        parent_sha256 = earlier[0]["train"]["init_from"] or "missing"
    identity = run_identity(setup.config, setup.curriculum.manifest, parent_sha256)
    for saved in earlier:
        check_identity(saved, identity, folder)
    if parent:
        parent.check_fits(identity)
    return identity, parent


def begin(setup: Setup, start: Start) -> Training:
    training = Training(setup, start.identity, start.parent.tensors if start.parent else None)
    training.deadline = start.deadline

    def resume(checkpoint: Checkpoint) -> None:
        try:
            changed = check_resumable(checkpoint, setup.config.run, setup.hardware.environment())
            training.inexact = sorted({*training.inexact, *changed})
            training.restore(checkpoint)
        except UserError as error:
            source = start.named or f"the checkpoint of step {checkpoint['step']:,}"
            raise UserError(f"Can't resume from {source}: {error}.") from error

    if saved := start.checkpoint:
        setup.team.together(lambda: resume(saved))
    return training
