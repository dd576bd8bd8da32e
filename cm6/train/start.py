"""Where a launch begins: afresh, from a checkpoint, or not at all because the run has ended."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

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
from cm6.store.proof import FIRST_STEPS
from cm6.store.resume import check_identity, check_resumable, newest_sound, was_resumed_from
from cm6.store.weights import Weights, load_parent, load_weights
from cm6.train.arithmetic import known_differences
from cm6.train.setup import Setup
from cm6.train.training import Training
from cm6.upgrades import comparable_means, had_other_kernels


@dataclass(frozen=True)
class Start:
    identity: Identity
    ended: bool = False
    checkpoint: Checkpoint | None = None
    named: Path | None = None  # the checkpoint's file, if --resume chose it
    first_weights: dict[str, Tensor] | None = None  # of a fine-tune, if they are still at hand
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
    if not folder.identity.exists() and folder.config.exists():
        raise UserError(f"The run would overwrite {folder.config}. Move that file, or choose another --run-dir.")
    first_weights, ancestors = (
        (parent.tensors, lineage_from(parent)) if parent else (_kept_at_step_0(folder, identity), [])
    )
    if checkpoint:
        return Start(identity, checkpoint["terminal"], checkpoint, resume, first_weights, ancestors)
    if folder.status.exists() and folder.read_status().get("step"):
        raise UserError(
            f"{folder.path} has trained before, but its checkpoints are gone. "
            "Restore one from a copy, or start again in another --run-dir."
        )
    deadline = setup.config.run.deadline
    return Start(
        identity, False, None, None, first_weights, ancestors, deadline_time(deadline, now) if deadline else None
    )


def _kept_at_step_0(folder: RunFolder, identity: Identity) -> dict[str, Tensor] | None:
    with suppress(FileNotFoundError, UserError):
        if parent := identity["train"]["init_from"]:
            weights = load_weights(folder.checkpoint(0))
            return weights.tensors if weights.sha256 == parent else None
    return None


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


def begin(setup: Setup, start: Start) -> Training:
    training = Training(setup, start.identity, start.first_weights)
    training.deadline = start.deadline
    if checkpoint := start.checkpoint:
        try:
            _resume(training, checkpoint, start.first_weights is not None or not start.identity["train"]["init_from"])
        except UserError as error:
            source = start.named or f"the checkpoint of step {checkpoint['step']:,}"
            raise type(error)(f"Can't resume from {source}: {error}.") from error
    return training


def _resume(training: Training, checkpoint: Checkpoint, at_first_weights: bool) -> None:
    team, settings, environment = training.setup.team, training.setup.config.run, training.setup.hardware.environment()
    changed = team.together(lambda: check_resumable(checkpoint, settings, environment))
    training.inexact = sorted({*training.inexact, *changed})

    def restore() -> None:
        team.together(lambda: training.restore(checkpoint))
        if not checkpoint["step"]:
            training.begun_by = cm6.__version__
        team.together(training.admit_corrections)

    if not at_first_weights:
        restore()
        training.proof.lacks("arithmetic")
    else:
        steps = min(checkpoint["step"], FIRST_STEPS, training.setup.plan.steps)
        team.together(lambda: training.take_traits(**checkpoint["traits"]))
        training.run_to(steps)
        again, history = training.state_hash(), training.history
        restore()
        same = training.proof.first_steps in (None, again)
        if "arithmetic" not in training.inexact:  # Otherwise the stored losses are of an arithmetic that it has left.
            rows = ((row, training.history[name][:steps]) for name, row in history.items())
            same &= all(comparable_means(now) == comparable_means(then) for now, then in rows)

        def judge() -> None:
            excused = settings.allow_inexact or had_other_kernels(checkpoint)
            if not (same or excused):
                raise UserError(
                    f"the run's first {steps} steps give other bytes now, so the result would not be exact. "
                    f"{known_differences(checkpoint, environment, training.circumstances)}. "
                    "Go back to how the run began, or set run.allow_inexact=true"
                )

        team.together(judge)
        if not all(team.gather(same)):
            training.inexact = sorted({*training.inexact, "arithmetic"})
        training.proof.first_steps = again
