"""All the state of a run in one object: what a checkpoint saves, and what a resume restores."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field

import numpy as np

import cm6
from cm6.data.plan import Plan
from cm6.errors import UserError
from cm6.hardware.randomness import RandomState
from cm6.step.model_state import ModelState
from cm6.store.checkpoint import FORMAT, Checkpoint, StoredTraits
from cm6.store.identity import Identity
from cm6.store.ledger import Ledger
from cm6.store.nested import snapshot
from cm6.store.proof import Proof
from cm6.types import Scores


@dataclass
class TrainState:
    identity: Identity
    plan: Plan
    model: ModelState
    weighted: bool  # Does the task give weights with its losses?
    rows_interact: bool  # as the run's first launch found
    knows_rows: bool  # Is each row's own loss known?
    ledger: Ledger
    proof: Proof
    history: dict[str, list[float]]  # each measure's mean and the gradient's norm, in each recorded step
    inexact: list[str]  # what has ever changed under the run
    validations: dict[int, Scores] = field(default_factory=dict)  # by step
    probes: dict[int, Scores] = field(default_factory=dict)
    deadline: float | None = None
    deadline_setting: str | None = None
    begun_by: str = field(default_factory=lambda: cm6.__version__)

    @property
    def step(self) -> int:
        """The last recorded one."""
        return len(self.history["loss"])

    def add_step(self, means: dict[str, float]) -> None:
        """A loss of the task's own step may first come at any time. NaN stands for a step that didn't have it."""
        for name in [name for name in means if name not in self.history]:
            self.history[name] = [math.nan] * self.step
        for name, by_step in self.history.items():
            by_step.append(means.get(name, math.nan))

    def mark_inexact(self, *causes: str) -> None:
        self.inexact = sorted({*self.inexact, *causes})

    def as_checkpoint(
        self, environment: dict[str, str], random_states: list[RandomState], proof: Proof, ended: str | None
    ) -> Checkpoint:
        """A copy that later steps can't change. `random_states` are those of all lanes."""
        exposures = self.ledger.reconciled(self.plan.cursor(self.step))
        history = {name: np.array(row) for name, row in self.history.items()}
        traits: StoredTraits = {"weighted": self.weighted, "rows_interact": self.rows_interact}
        if self.model.lane_states.reseeds:
            traits["reseeds"] = True
        if self.model.coasts:
            traits["coasts"] = True
        if not self.knows_rows:
            traits["knows_rows"] = False
        return {
            "format": FORMAT,
            "identity": snapshot(self.identity),
            "environment": environment,
            "inexact": list(self.inexact),
            "step": self.step,
            "terminal": ended is not None,
            "ended": ended,
            "deadline": self.deadline,
            "deadline_setting": self.deadline_setting,
            "begun_by": self.begun_by,
            "traits": traits,
            "rank_rng": snapshot(random_states),
            "exposures": snapshot(exposures | {"entries_not_trained": self.plan.schedule_entries - self.ledger.cursor}),
            "breakdown": snapshot(self.ledger.breakdown()),
            "metrics": snapshot({"steps": history, "validations": self.validations, "probes": self.probes}),
            "proof": asdict(proof),
            "checksum": {},
            **self.model.snapshot(),
        }

    def restore(self, checkpoint: Checkpoint) -> None:
        metrics = checkpoint["metrics"]
        if (before := _of_forward(metrics["steps"])) != (now := _of_forward(self.history)):
            stored, given = ", ".join(before), ", ".join(now)
            raise UserError(f"it has the metrics {stored}, and the task gives {given}")
        self.history = {name: row.tolist() for name, row in metrics["steps"].items()}
        self.validations, self.probes = dict(metrics["validations"]), dict(metrics["probes"])
        if checkpoint["step"] != self.step or self.step > self.plan.steps:
            raise UserError(f"step is {checkpoint['step']}, but it has the metrics of {self.step} steps")
        self.ledger.restore(checkpoint["exposures"], checkpoint["breakdown"], self.plan.cursor(self.step))
        self.model.restore(checkpoint, checkpoint["rank_rng"])
        self.take_traits(checkpoint["traits"])
        self.deadline, self.proof, self.begun_by = checkpoint["deadline"], Proof.of(checkpoint), checkpoint["begun_by"]

    def take_traits(self, stored: StoredTraits) -> None:
        """The run keeps those of its first launch, since the checks may find otherwise on other hardware."""
        self.knows_rows &= stored.get("knows_rows", True)
        self.model.lane_states.reseeds = stored.get("reseeds", False)
        self.model.coasts = stored.get("coasts", False)
        if (weighted := stored["weighted"]) not in (None, self.weighted):
            raise UserError(
                f"the task gave {'' if weighted else 'no '}loss weights before, so its code must have changed"
            )
        if (rows_interact := stored["rows_interact"]) is not None:
            declared = self.model.task.rows_interact
            if declared is not None and self.rows_interact != rows_interact and self.knows_rows:
                raise UserError(f"it began with rows_interact = {rows_interact}, and the task now says {declared}")
            self.rows_interact = rows_interact


def _of_forward(history: Iterable[str]) -> list[str]:
    """The other losses follow the gradient's norm."""
    names = list(history)
    return names[: names.index("gradient_norm") + 1]
