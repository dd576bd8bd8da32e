"""Where a launch begins: afresh, from a checkpoint, or not at all because the run has ended."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from torch import Tensor

import cm6
from cm6.config.times import deadline_time
from cm6.data.withheld import ids_sha256
from cm6.errors import UserError
from cm6.files import read_json
from cm6.store.checkpoint import Checkpoint, read_checkpoint
from cm6.store.folder import RunFolder
from cm6.store.identity import Identity, run_identity
from cm6.store.lineage import Ancestor, lineage_from
from cm6.store.losses import read_losses
from cm6.store.notes import Note, read_note
from cm6.store.resume import check_identity, check_resumable, newest_sound, was_resumed_from
from cm6.store.weights import Weights, load_parent
from cm6.train.seams import Seam
from cm6.train.setup import Setup
from cm6.train.training import Training
from cm6.types import Array


@dataclass(frozen=True)
class Start:
    identity: Identity
    ended: bool = False
    checkpoint: Checkpoint | None = None
    named: Path | None = None  # the checkpoint's file, if --resume chose it
    note: Note | None = None
    next_losses: Array = field(default_factory=lambda: np.empty(0))  # of the step after it, as far as they are on file
    first_weights: dict[str, Tensor] | None = None  # of a fine-tune that begins
    lineage: Sequence[Ancestor] = ()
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
    ancestors = lineage_from(parent) if parent else []
    if checkpoint:
        step, plan = checkpoint["step"], setup.plan
        entries = np.arange(plan.cursor(step), plan.cursor(step + 1))
        # The folder's record may be of other steps than those that followed a checkpoint from elsewhere.
        losses = np.full(len(entries), np.nan) if resume else read_losses(folder, entries).values["loss"]
        note = read_note(resume or folder.checkpoint(step))
        return Start(identity, checkpoint["terminal"], checkpoint, resume, note, losses, lineage=ancestors)
    if folder.status.exists() and folder.read_status().get("step"):
        raise UserError(
            f"{folder.path} has trained before, but its checkpoints are gone. "
            "Restore one from a copy, or start again in another --run-dir."
        )
    deadline = deadline_time(setting, now) if (setting := setup.config.run.deadline) else None
    return Start(identity, first_weights=parent.tensors if parent else None, lineage=ancestors, deadline=deadline)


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
    identity = run_identity(
        setup.config, setup.curriculum.manifest, parent_sha256, ids_sha256(setup.curriculum.withheld), setup.loaded
    )
    for saved in earlier:
        check_identity(saved, identity, folder)
    if parent:
        parent.check_fits(identity)
    return identity, parent


def begin(setup: Setup, start: Start) -> tuple[Training, Seam | None]:
    training, checkpoint = Training(setup, start.identity, start.first_weights), start.checkpoint
    training.deadline = start.deadline
    if not checkpoint:
        return training, None
    source = str(start.named or f"the checkpoint of step {checkpoint['step']:,}")
    try:
        setup.team.together(lambda: _resume(training, checkpoint))
    except UserError as error:
        raise type(error)(f"Can't resume from {source}: {error}.") from error
    proof, held = training.proof, training.fingerprints()
    missing = {name: value for name, value in proof.gained.items() if held.get(name) != value}
    environment = checkpoint["environment"]
    return training, Seam(
        training.step, source, start.note, start.next_losses, missing, environment, proof.circumstances
    )


def _resume(training: Training, checkpoint: Checkpoint) -> None:
    changed = check_resumable(checkpoint, training.setup.config.run, training.setup.hardware.environment())
    training.restore(checkpoint)
    training.inexact = sorted({*training.inexact, *changed})
    if not checkpoint["step"]:
        training.begun_by = cm6.__version__
    training.admit_corrections()
