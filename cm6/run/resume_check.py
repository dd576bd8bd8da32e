"""Checks that a resumed run takes the same next step as the launch that saved it.

No search for hidden state could be complete, so the step itself is compared. The process that saves a checkpoint notes
hashes of what the next step gives, and the process that resumes must get the same. That covers the restore, hidden
state, changed code and changed libraries at once, at the trained weights.
"""

from dataclasses import dataclass

import numpy as np

from cm6.checks.circumstances import known_differences
from cm6.checks.hidden_state import Fingerprints, changed_constants
from cm6.errors import UserError
from cm6.run.trainer import Trainer
from cm6.store.nested import quick_hash
from cm6.store.proof import Note
from cm6.types import Array
from cm6.upgrades import HIDDEN_STATE


def hashes_of_step(trainer: Trainer) -> Note:
    """Of the step that has just been taken. Only the leader has it. It is the same on any number of processes."""
    model, world, outcome = trainer.state.model, trainer.context.world, trainer.last_outcome
    of_rows = np.empty((1, 0)) if outcome.values is None else outcome.values.cpu().numpy()
    values = np.split(of_rows, outcome.fed.given.sum(1).cumsum()[:-1], 1)
    own = zip(outcome.fed.digests, values, map(quick_hash, model.lane_states.states), strict=True)
    digests, losses, random_states = map(list, zip(*world.by_lane(list(own)), strict=True))
    state = model.comparable()
    if not world.leader:
        return {}
    parts = {
        "batches": digests,
        "losses": np.concatenate(losses, 1).tobytes(),
        "random states": random_states,
        "weights or buffers": [state["model"], state["buffers"]],
        "optimizer states": [state["optimizer"], state["schedulers"]],
    } | ({"rates, frozen weights or objects": state["task_state"]} if "task_state" in state else {})
    return {name: quick_hash(part) for name, part in parts.items()}


def step_ahead(trainer: Trainer) -> Note:
    """For a pause. The step is never recorded, and the trainer is of no use afterwards."""
    with trainer.batches() as batches:
        trainer.last_outcome = trainer.train_step(next(batches))
    return hashes_of_step(trainer)


@dataclass(frozen=True)
class ResumeCheck:
    """What the earlier launch has left to compare with."""

    step: int  # of the checkpoint
    source: str  # what a message calls that
    note: Note | None
    recorded_losses: Array  # of the next step. NaN where the record has none
    missing: Fingerprints  # the values that the run had come to hold, and that the restore hasn't brought back
    environment: dict[str, str]
    circumstances: dict[str, str] | None

    def compare(self, trainer: Trainer) -> None:
        """Follow the launch's first step. Refuse, or mark the run as inexact, or record the resume in its proof."""
        world, here = trainer.context.world, trainer.context.hardware.environment()
        note, losses = hashes_of_step(trainer), trainer.last_losses()
        if lost := world.from_leader(lambda: self._lost(trainer)):
            trainer.admit_hidden_state(f"the task had created its {lost[0]} while it ran, and no checkpoint holds that")
        cause = world.from_leader(lambda: self._difference(trainer, note, losses))

        def judge() -> None:
            trainer.admit_corrections()
            if cause and not (trainer.context.allow_inexact or {"cm6", HIDDEN_STATE} & set(trainer.state.inexact)):
                raise UserError(
                    f"{cause}, so the result would not be exact. "
                    f"{known_differences(self.environment, self.circumstances, here, trainer.circumstances)}. "
                    "Go back to how the run was, or set run.allow_inexact=true"
                )

        try:
            world.together(judge)
        except UserError as error:
            raise type(error)(f"Can't resume from {self.source}: {error}.") from error
        if cause and HIDDEN_STATE not in trainer.state.inexact:
            trainer.state.mark_inexact("arithmetic")
        trainer.state.proof.seams = (*trainer.state.proof.seams, (self.step, self.note is not None))

    def _lost(self, trainer: Trainer) -> list[str]:
        now = trainer.fingerprints() if self.missing else {}
        return [name for name, value in self.missing.items() if now.get(name) != value]

    def _difference(self, trainer: Trainer, note: Note, losses: Array) -> str | None:
        known = ~np.isnan(self.recorded_losses)
        if changed := changed_constants(trainer.state.proof.constants, trainer.constants):
            return f"{changed[0]} is not what it was before the resume"
        parts = [name for name in note if self.note and note[name] != self.note.get(name, note[name])]
        if not self.note and not np.array_equal(losses[known], self.recorded_losses[known]):
            parts = ["losses"]
        return f"step {self.step + 1:,} gives other {parts[0]} than it did before the resume" if parts else None
