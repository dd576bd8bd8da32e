"""A seam is where a launch takes over from a checkpoint. No list of hidden state could be whole, so it is measured.

The process that saved the checkpoint notes what the next step gives, and the one that takes over must give the same.
That covers the restore, hidden state, changed code and changed libraries at once, at the trained weights.
"""

from dataclasses import dataclass

import numpy as np

from cm6.errors import UserError
from cm6.store.checkpoint import quick_hash
from cm6.store.notes import Note
from cm6.train.circumstances import known_differences
from cm6.train.constants import changed_constants
from cm6.train.hidden_state import Fingerprints
from cm6.train.training import Training
from cm6.types import Array


def noted(training: Training) -> Note:
    """Of the step that has just been taken. Only the leader has it. It is the same on any number of processes."""
    learner, team = training.learner, training.setup.team
    own = training.last_outcome.values.cpu().numpy(), [quick_hash(state) for state in learner.random_states]
    values, random_states = zip(*team.gather(own), strict=True)
    if not team.leader:
        return {}
    state = learner.state()
    parts = {
        "losses": np.concatenate(values, 1).tobytes(),
        "random states": [one for by_lane in random_states for one in by_lane],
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
            if cause and not (training.setup.config.run.allow_inexact or "cm6" in training.inexact):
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
        parts = [name for name in note if self.note and note[name] != self.note.get(name)]
        if not self.note and not np.array_equal(losses[known], self.recorded_losses[known]):
            parts = ["losses"]
        return f"step {self.step + 1:,} gives other {parts[0]} than it did" if parts else None
