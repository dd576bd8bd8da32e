"""Where a launch begins: afresh, from a checkpoint, or not at all because the run has ended."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from packaging.version import Version
from torch import Tensor

import cm6
from cm6.config.values import deadline_time, same_deadline
from cm6.data.items import is_of_every_item, item_names, names_agree
from cm6.errors import UserError
from cm6.files import read_json
from cm6.run.context import RunContext
from cm6.run.resume_check import ResumeCheck
from cm6.run.trainer import Trainer
from cm6.run.trial import rehearse
from cm6.store.checkpoint import Checkpoint, read_checkpoint
from cm6.store.checkpoint_folder import NoSoundCheckpoint, newest_sound, was_resumed_from
from cm6.store.folder import RunFolder
from cm6.store.identity import Identity, check_identity, describe, differences, with_parent
from cm6.store.lineage import Ancestor, lineage_from
from cm6.store.losses import read_losses
from cm6.store.proof import Note, Proof, read_note
from cm6.store.weights import Weights, load_parent
from cm6.types import Array
from cm6.upgrades import comparable_note, had_other_kernels

_TO_THE_SAME_VERSIONS = "Go back to the run's environment."
_TO_THE_SAME_DEVICE = (
    "Go back to that kind of processor. Under SLURM, ask for it with --constraint=FEATURE or --gres=gpu:TYPE:COUNT; "
    "sinfo -o '%N %f %G' lists each node's features and GPUs."
)
_COST_OF_INEXACT = (
    "Or set run.allow_inexact=true. The run then trains on the same samples in the same order, but rounds otherwise, "
    "so its weights won't be those of an unbroken run, and cm6 verify can't prove them"
)


@dataclass(frozen=True)
class StartingPoint:
    identity: Identity
    ended: bool = False
    checkpoint: Checkpoint | None = None
    named: Path | None = None  # the checkpoint's file, if --resume chose it
    note: Note | None = None
    next_losses: Array = field(default_factory=lambda: np.empty(0))  # of the step after it, as far as they are on file
    first_weights: dict[str, Tensor] | None = None  # of a fine-tune that begins
    lineage: Sequence[Ancestor] = ()


def find_start(context: RunContext, folder: RunFolder, resume: Path | None, set_aside: bool = True) -> StartingPoint:
    """Refuse, or say where to begin. This changes nothing in the folder, except to set damaged checkpoints aside.

    The leader decides and verifies. No tensor is sent: the others map the same files.
    """
    world = context.world
    found = world.together(lambda: _found(context, folder, resume, set_aside) if world.leader else None)
    outline = world.from_leader(lambda: _Outline.of(found, folder) if found else None)
    assert outline
    return world.together(lambda: found or outline.with_tensors(context.settings.init_from))


@dataclass(frozen=True)
class _Outline:
    """The leader's starting point without its tensors, and where the other processes find those."""

    start: StartingPoint
    checkpoint: tuple[Path, dict[str, str]] | None  # with the checksums that the leader has verified
    has_first_weights: bool

    @classmethod
    def of(cls, found: StartingPoint, folder: RunFolder) -> Self:
        checkpoint = None
        if found.checkpoint and not found.ended:
            checkpoint = found.named or folder.checkpoint(found.checkpoint["step"]), found.checkpoint["checksum"]
        return cls(replace(found, checkpoint=None, first_weights=None), checkpoint, found.first_weights is not None)

    def with_tensors(self, parent: Path | None) -> StartingPoint:
        if self.checkpoint:
            return replace(self.start, checkpoint=read_checkpoint(*self.checkpoint))
        if parent and self.has_first_weights:
            return replace(self.start, first_weights=load_parent(parent).tensors)
        return self.start


def _found(context: RunContext, folder: RunFolder, resume: Path | None, set_aside: bool) -> StartingPoint:
    if resume and was_resumed_from(folder, resume):
        # A requeue repeats the command, and must not take the run back again.
        print(f"cm6: note: --resume has been applied. To go back again, delete {folder.resumed_from}.", file=sys.stderr)
        resume = None
    if folder.results.exists():
        if resume:
            _read_resumable(resume)
            raise UserError(f"The run in {folder.path} has ended. To resume from {resume}, choose another --run-dir.")
        identity = _identify(context, folder, [folder.read_results()["identity"]])[0]
        _require_same_task(context, folder)
        if context.items.change and "dataset" not in folder.read_results()["inexact"]:
            raise UserError(
                f"The run in {folder.path} has ended, and the dataset has changed since. "
                "To train on it as it is now, choose another run folder."
            )
        return StartingPoint(identity, ended=True)

    checkpoint = _read_resumable(resume) if resume else newest_sound(folder, set_aside)
    earlier = [checkpoint["identity"]] if checkpoint else []
    if resume and folder.identity.exists():
        earlier.append(read_json(folder.identity))
    identity, parent = _identify(context, folder, earlier)
    ancestors = lineage_from(parent) if parent else []
    if checkpoint:
        step, plan = checkpoint["step"], context.plan
        entries = np.arange(plan.cursor(step), plan.cursor(step + 1))
        # The folder's record may be of other steps than those that followed a checkpoint from elsewhere.
        losses = np.full(len(entries), np.nan) if resume else read_losses(folder, entries).values["loss"]
        note = comparable_note(read_note(resume or folder.checkpoint(step)), checkpoint)
        return StartingPoint(identity, checkpoint["terminal"], checkpoint, resume, note, losses, lineage=ancestors)
    status = folder.read_status() if folder.status.exists() else {}
    if status.get("state") == "paused" and not status.get("step"):  # a branch that shares no step with its parent
        check_identity(identity | read_json(folder.identity), identity, folder)
    if status.get("step"):
        raise UserError(
            f"{folder.path} has trained before, but its checkpoints are gone. "
            "Restore one from a copy, or start again in another --run-dir."
        )
    return StartingPoint(identity, first_weights=parent.tensors if parent else None, lineage=ancestors)


def _require_same_task(context: RunContext, folder: RunFolder) -> None:
    """An ended run has no next step to compare, and would pass for the result of code that was edited since."""
    with suppress(NoSoundCheckpoint):
        if context.built_in or context.allow_inexact or not (last := newest_sound(folder)):
            return
        comparable = last["environment"] | {"cm6": ""} == context.hardware.environment() | {"cm6": ""}
        if comparable and Proof.of(last).answer not in (None, context.traits.answer):
            raise UserError(
                f"The run in {folder.path} has ended, and its task gave other losses than this one does. "
                "To train the task as it is now, choose another run folder."
            )


def _read_resumable(path: Path) -> Checkpoint:
    checkpoint = read_checkpoint(path)
    if checkpoint["terminal"]:
        raise UserError(
            f"{path}: this is the last checkpoint of a run that has ended (terminal is true). Use train.init_from to "
            "train it further."
        )
    return checkpoint


def _identify(context: RunContext, folder: RunFolder, earlier: list[Identity]) -> tuple[Identity, Weights | None]:
    """This launch's identity, which must equal the `earlier` ones. A run keeps its own spelling of it."""
    path = context.settings.init_from
    # A parent that has since been deleted doesn't stop its child from resuming.
    parent = load_parent(path) if path and (path.exists() or not earlier) else None
    parent_sha256 = parent.sha256 if parent else None
    if path and not parent:
        parent_sha256 = earlier[0]["train"]["init_from"] or "missing"
    identity = with_parent(context.identity, parent_sha256)
    for saved in earlier:
        check_identity(saved, identity, folder)
    if parent and not earlier:  # A run that has begun was judged by the cm6 that began it.
        parent.check_fits(identity)
    return next(iter(earlier), identity), parent


def begin(
    context: RunContext, start: StartingPoint, deadline: str | None, now: float
) -> tuple[Trainer, ResumeCheck | None]:
    trainer, checkpoint = Trainer(context, start.identity, start.first_weights), start.checkpoint
    trainer.state.deadline_setting = deadline
    if not checkpoint:
        rehearse(trainer)
        trainer.state.deadline = context.world.from_leader(lambda: deadline_time(deadline, now) if deadline else None)
        return trainer, None
    source = str(start.named or f"the checkpoint of step {checkpoint['step']:,}")
    try:
        context.world.together(lambda: _resume(trainer, checkpoint, is_named=bool(start.named)))
    except UserError as error:
        raise type(error)(f"Can't resume from {source}: {error}.") from error
    proof, held = trainer.state.proof, trainer.fingerprints()
    missing = {name: value for name, value in proof.gained.items() if held.get(name) != value}
    environment = checkpoint["environment"]
    resume_check = ResumeCheck(
        trainer.step, source, start.note, start.next_losses, missing, environment, proof.circumstances
    )
    return trainer, resume_check


def _resume(trainer: Trainer, checkpoint: Checkpoint, is_named: bool) -> None:
    context = trainer.context
    changed = check_resumable(
        checkpoint, context.hardware.environment(), trainer.state.deadline_setting, context.allow_inexact
    )
    trainer.restore(checkpoint)
    trainer.state.mark_inexact(*changed)
    _compare_items(trainer, is_named)
    if not checkpoint["step"]:
        trainer.state.begun_by = cm6.__version__
    trainer.admit_corrections()


def _compare_items(trainer: Trainer, is_named: bool) -> None:
    """A checkpoint that was named may be from another folder, so this folder's schedule says nothing of its dataset."""
    context, proof = trainer.context, trainer.state.proof
    proof.items_compared = min(proof.items_compared, context.items.share)
    if not is_named:
        return
    names = item_names(context.curriculum.manifest)
    if not all(map(names_agree, proof.item_names, names)):
        if not context.allow_inexact:
            raise UserError(
                "the dataset gives other items than it did before. Go back to the original dataset, or set "
                "run.allow_inexact=true"
            )
        trainer.state.mark_inexact("dataset")
    elif not (proof.item_names and all(map(is_of_every_item, (*proof.item_names, *names)))):
        proof.items_compared = min(proof.items_compared, context.items.sampled_share)


def check_resumable(
    checkpoint: Checkpoint, environment: dict[str, str], deadline: str | None, allow_inexact: bool
) -> list[str]:
    """Refuse, or return the parts of the environment that have ever changed under this run."""
    if not same_deadline(checkpoint["deadline_setting"], deadline):
        raise UserError(
            f"the deadline is fixed at the first launch, where run.deadline was {checkpoint['deadline_setting']}, "
            f"and now it is {deadline}. Set it back"
        )
    changes = differences(checkpoint["environment"], environment)
    written_by, inexact = Version(checkpoint["environment"]["cm6"]), set(checkpoint["inexact"])
    if written_by < Version(environment["cm6"]):
        del changes["cm6"]  # A later cm6 keeps an earlier one's arithmetic, but for what `upgrades` knows of.
        if had_other_kernels(checkpoint):
            inexact.add("cm6")
    if changes and not allow_inexact:
        raise UserError(
            f"the environment differs, so the result would not be exact. {describe(changes, 'in the run', 'now')}. "
            f"{_TO_THE_SAME_DEVICE if 'device' in changes else _TO_THE_SAME_VERSIONS} {_COST_OF_INEXACT}"
        )
    lanes = checkpoint["identity"]["train"]["lanes"]
    _check_random_states(checkpoint["rank_rng"], lanes, checkpoint["environment"]["device"])
    return sorted({*inexact, *changes})


def _check_random_states(states: list[dict[str, Any]], lanes: int, device: str) -> None:
    if len(states) != lanes:
        raise UserError(f"rank_rng has {len(states)} entries for {lanes} lanes")
    for lane, state in enumerate(states):
        for name in ("python", "numpy", "torch", "cuda") if device.startswith("cuda") else ("python", "numpy", "torch"):
            if state.get(name) is None:
                raise UserError(f"rank_rng has no {name} state for lane {lane}")
