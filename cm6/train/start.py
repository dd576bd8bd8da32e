"""Where a launch begins: afresh, at a seam, or not at all because the run has ended."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from torch import Tensor

import cm6
from cm6.config.values import deadline_time
from cm6.data.items import is_of_every_item, item_names, names_agree
from cm6.errors import UserError
from cm6.files import read_json
from cm6.store.checkpoint import Checkpoint, Note, Proof, quick_hash, read_checkpoint, read_note
from cm6.store.folder import RunFolder
from cm6.store.identity import Identity, with_parent
from cm6.store.losses import read_losses
from cm6.store.record import Ancestor, lineage_from
from cm6.store.resume import NoSoundCheckpoint, check_identity, check_resumable, newest_sound, was_resumed_from
from cm6.store.weights import Weights, load_parent
from cm6.train.device import known_differences
from cm6.train.hidden_state import Fingerprints, changed_constants
from cm6.train.setup import Setup
from cm6.train.training import Training
from cm6.types import Array
from cm6.upgrades import comparable_note


def noted(training: Training) -> Note:
    """Of the step that has just been taken. Only the leader has it. It is the same on any number of processes."""
    learner, team, outcome = training.learner, training.setup.team, training.last_outcome
    values = np.split(outcome.values.cpu().numpy(), outcome.fed.given.sum(1).cumsum()[:-1], 1)
    own = zip(outcome.fed.digests, values, map(quick_hash, learner.random_states), strict=True)
    digests, losses, random_states = map(list, zip(*team.by_lane(list(own)), strict=True))
    state = learner.comparable_state()
    if not team.leader:
        return {}
    parts = {
        "batches": digests,
        "losses": np.concatenate(losses, 1).tobytes(),
        "random states": random_states,
        "weights or buffers": [state["model"], state["buffers"]],
        "optimizer states": [state["optimizer"], state["schedulers"]],
    }
    return {name: quick_hash(part) for name, part in parts.items()}


def step_ahead(training: Training) -> Note:
    """For a pause. The step is never committed, and the training is of no use afterwards."""
    with training.batches() as batches:
        training.last_outcome = training.learner.step(next(batches), training.lr_scale(training.step + 1))
    return noted(training)


@dataclass(frozen=True)
class Seam:
    """Where a launch takes over from a checkpoint. No list of hidden state could be whole, so it is measured.

    The process that saved the checkpoint notes what the next step gives, and the one that takes over must give the
    same. That covers the restore, hidden state, changed code and changed libraries at once, at the trained weights.
    """

    step: int  # of the checkpoint
    source: str  # what a message calls that
    note: Note | None
    recorded_losses: Array  # of the next step. NaN where the record has none
    missing: Fingerprints  # the values that the run had come to hold, and that the restore hasn't brought back
    environment: dict[str, str]
    circumstances: dict[str, str] | None

    def cross(self, training: Training) -> None:
        """Follow the launch's first step. Refuse, or mark the run as inexact, or enter the seam in its proof."""
        team, here = training.setup.team, training.setup.hardware.environment()
        note, losses = noted(training), training.last_losses()
        cause = team.from_leader(lambda: self._difference(training, note, losses))

        def judge() -> None:
            training.admit_corrections()
            if cause and not (training.setup.allow_inexact or "cm6" in training.inexact):
                raise UserError(
                    f"{cause}, so the result would not be exact. "
                    f"{known_differences(self.environment, self.circumstances, here, training.circumstances)}. "
                    "Go back to how the run was, or set run.allow_inexact=true"
                )

        try:
            team.together(judge)
        except UserError as error:
            raise type(error)(f"Can't resume from {self.source}: {error}.") from error
        if cause:
            training.inexact = sorted({*training.inexact, "arithmetic"})
        training.proof.seams = (*training.proof.seams, (self.step, self.note is not None))

    def _difference(self, training: Training, note: Note, losses: Array) -> str | None:
        now, known = training.fingerprints(), ~np.isnan(self.recorded_losses)
        if lost := [name for name, value in self.missing.items() if now.get(name) != value]:
            return f"the task had come to hold its {lost[0]}, which no checkpoint has"
        if changed := changed_constants(training.proof.constants, training.constants):
            return f"{changed[0]} is not what it was"
        parts = [name for name in note if self.note and note[name] != self.note.get(name, note[name])]
        if not self.note and not np.array_equal(losses[known], self.recorded_losses[known]):
            parts = ["losses"]
        return f"step {self.step + 1:,} gives other {parts[0]} than it did" if parts else None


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


def find_start(setup: Setup, folder: RunFolder, resume: Path | None, set_aside: bool = True) -> Start:
    """Refuse, or say where to begin. This changes nothing in the folder, except to set damaged checkpoints aside.

    The leader decides and verifies. No tensor is sent: the others map the same files.
    """
    team, parent = setup.team, setup.settings.init_from
    found = team.together(lambda: _found(setup, folder, resume, set_aside) if team.leader else None)

    def without_tensors() -> Start:
        assert found
        checkpoint = found.checkpoint and {key: found.checkpoint[key] for key in ("step", "checksum")}
        return replace(found, checkpoint=checkpoint, first_weights=found.first_weights and {})

    def with_tensors() -> Start:
        if told.checkpoint and not told.ended:
            path = told.named or folder.checkpoint(told.checkpoint["step"])
            return replace(told, checkpoint=read_checkpoint(path, verified=told.checkpoint["checksum"]))
        return replace(told, first_weights=load_parent(parent).tensors) if parent and told.first_weights == {} else told

    told = team.from_leader(without_tensors)
    return team.together(lambda: found or with_tensors())


def _found(setup: Setup, folder: RunFolder, resume: Path | None, set_aside: bool) -> Start:
    if resume and was_resumed_from(folder, resume):
        # A requeue repeats the command, and must not take the run back again.
        print(f"cm6: note: --resume has been applied. To go back again, delete {folder.resumed_from}.", file=sys.stderr)
        resume = None
    if folder.results.exists():
        if resume:
            _read_resumable(resume)
            raise UserError(f"The run in {folder.path} has ended. To resume from {resume}, choose another --run-dir.")
        identity = _identify(setup, folder, [folder.read_results()["identity"]])[0]
        _require_same_task(setup, folder)
        if setup.items.change and "dataset" not in folder.read_results()["inexact"]:
            raise UserError(
                f"The run in {folder.path} has ended, and the dataset has changed since. "
                "To train on it as it is now, choose another run folder."
            )
        return Start(identity, ended=True)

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
        note = comparable_note(read_note(resume or folder.checkpoint(step)), checkpoint)
        return Start(identity, checkpoint["terminal"], checkpoint, resume, note, losses, lineage=ancestors)
    status = folder.read_status() if folder.status.exists() else {}
    if status.get("state") == "paused" and not status.get("step"):  # a branch that shares no step with its parent
        check_identity(identity | read_json(folder.identity), identity, folder)
    if status.get("step"):
        raise UserError(
            f"{folder.path} has trained before, but its checkpoints are gone. "
            "Restore one from a copy, or start again in another --run-dir."
        )
    return Start(identity, first_weights=parent.tensors if parent else None, lineage=ancestors)


def _require_same_task(setup: Setup, folder: RunFolder) -> None:
    """An ended run has no seam to measure, and would pass for the result of code that was edited since."""
    with suppress(NoSoundCheckpoint):
        if setup.built_in or setup.allow_inexact or not (last := newest_sound(folder)):
            return
        comparable = last["environment"] == setup.hardware.environment()
        if comparable and Proof.of(last).answer not in (None, setup.traits.answer):
            raise UserError(
                f"The run in {folder.path} has ended, and its task gave other losses than this one does. "
                "To train the task as it is now, choose another run folder."
            )


def _read_resumable(path: Path) -> Checkpoint:
    checkpoint = read_checkpoint(path)
    if checkpoint["terminal"]:
        raise UserError(f"{path}: terminal is true, so its run has ended. Use train.init_from to train it further.")
    return checkpoint


def _identify(setup: Setup, folder: RunFolder, earlier: list[Identity]) -> tuple[Identity, Weights | None]:
    """This launch's identity, which must equal the `earlier` ones. A run keeps its own spelling of it."""
    path = setup.settings.init_from
    # A parent that has since been deleted doesn't stop its child from resuming.
    parent = load_parent(path) if path and (path.exists() or not earlier) else None
    parent_sha256 = parent.sha256 if parent else None
    if path and not parent:
        parent_sha256 = earlier[0]["train"]["init_from"] or "missing"
    identity = with_parent(setup.identity, parent_sha256)
    for saved in earlier:
        check_identity(saved, identity, folder)
    if parent and not earlier:  # A run that has begun was judged by the cm6 that began it.
        parent.check_fits(identity)
    return next(iter(earlier), identity), parent


def begin(setup: Setup, start: Start, deadline: str | None, now: float) -> tuple[Training, Seam | None]:
    training, checkpoint = Training(setup, start.identity, start.first_weights), start.checkpoint
    training.deadline_setting = deadline
    if not checkpoint:
        training.deadline = setup.team.from_leader(lambda: deadline_time(deadline, now) if deadline else None)
        return training, None
    source = str(start.named or f"the checkpoint of step {checkpoint['step']:,}")
    try:
        setup.team.together(lambda: _resume(training, checkpoint, is_named=bool(start.named)))
    except UserError as error:
        raise type(error)(f"Can't resume from {source}: {error}.") from error
    proof, held = training.proof, training.fingerprints()
    missing = {name: value for name, value in proof.gained.items() if held.get(name) != value}
    environment = checkpoint["environment"]
    seam = Seam(training.step, source, start.note, start.next_losses, missing, environment, proof.circumstances)
    return training, seam


def _resume(training: Training, checkpoint: Checkpoint, is_named: bool) -> None:
    setup = training.setup
    changed = check_resumable(checkpoint, setup.hardware.environment(), training.deadline_setting, setup.allow_inexact)
    training.restore(checkpoint)
    training.inexact = sorted({*training.inexact, *changed})
    _compare_items(training, is_named)
    if not checkpoint["step"]:
        training.begun_by = cm6.__version__
    training.admit_corrections()


def _compare_items(training: Training, is_named: bool) -> None:
    """A checkpoint that was named may be from another folder, so this folder's schedule says nothing of its dataset."""
    setup, proof = training.setup, training.proof
    proof.items_compared = min(proof.items_compared, setup.items.share)
    if not is_named:
        return
    names = item_names(setup.curriculum.manifest)
    if not all(map(names_agree, proof.item_names, names)):
        if not setup.allow_inexact:
            raise UserError("the dataset gives other items than it did. Go back to it, or set run.allow_inexact=true")
        training.inexact = sorted({*training.inexact, "dataset"})
    elif not (proof.item_names and all(map(is_of_every_item, (*proof.item_names, *names)))):
        proof.items_compared = min(proof.items_compared, setup.items.sampled_share)
