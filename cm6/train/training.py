"""All the state of a run in one object: what a checkpoint saves and a resume restores."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from cm6.data.content import digest
from cm6.data.plan import EMPTY, WITHHELD
from cm6.errors import RunFailure, UserError
from cm6.store import checkpoint as checkpoints
from cm6.store.checkpoint import Checkpoint
from cm6.store.dashboard import Scores
from cm6.store.identity import Identity
from cm6.store.ledger import Ledger
from cm6.store.losses import Exposures, mean_of
from cm6.store.proof import FIRST_STEPS, Proof
from cm6.train.arithmetic import circumstances
from cm6.train.hidden_state import complaint, fingerprints
from cm6.train.learner import Learner, Outcome
from cm6.train.optimizer import lr_scale
from cm6.train.prefetch import Batch, prefetch
from cm6.train.setup import Setup
from cm6.train.tasks import load_tensors
from cm6.train.validation import Validator
from cm6.types import Array


class Training:
    """Every process holds one and calls its methods in the same order: most of them are collectives."""

    def __init__(self, setup: Setup, identity: Identity, weights: dict[str, torch.Tensor] | None = None) -> None:
        self.setup, self.identity, settings = setup, identity, setup.config.train
        if weights is not None:
            load_tensors(setup.scorer.task, weights)
        self.learner = Learner(setup.scorer, setup.measures, settings, setup.hardware, setup.team)
        self.validator = Validator(
            setup.scorer, setup.curriculum, settings.micro_batch, settings.seed, setup.hardware.device, setup.team
        )
        self._unchanging = fingerprints(setup.scorer.task)
        self.ledger = Ledger(setup.curriculum)
        self.history: dict[str, list[float]] = {name: [] for name in (*setup.measures, "gradient_norm")}  # by step
        self.validations: dict[int, Scores] = {}  # by step
        self.probes: dict[int, Scores] = {}
        self.deadline: float | None = None
        self.inexact = setup.mixed
        self.proof = Proof.begun(0, settings.lanes)
        self.circumstances = circumstances(setup.scorer.task)
        self._uncommitted: list[Outcome] = []

    @property
    def committed_step(self) -> int:
        return len(self.history["loss"])

    @property
    def step(self) -> int:
        return self.committed_step + len(self._uncommitted)

    def lr_scale(self, step: int) -> float:
        return lr_scale(step, self.setup.plan.steps, self.setup.config.train)

    def batches(self) -> AbstractContextManager[Iterator[Batch]]:
        setup = self.setup
        return prefetch(setup.curriculum, setup.plan, self.learner.lanes, self.step + 1, setup.hardware.device)

    def advance(self, batch: Batch, midway: Callable[[], None] = lambda: None) -> None:
        self._uncommitted.append(self.learner.step(batch, self.lr_scale(self.step + 1), midway))
        if self.step == FIRST_STEPS:
            self.proof.first_steps = self.state_hash()

    def run_to(self, step: int, see: Callable[[Exposures], object] = lambda _: None) -> None:
        """Train with nothing recorded, as a recomputation does. `see` is given each stretch of steps."""
        with self.batches() as batches:
            steps = range(self.step + 1, step + 1)
            for number in tqdm(steps, "replay", unit=" steps", disable=None, delay=5):
                self.advance(next(batches))
                if (number % self.setup.config.run.log_every == 0 or number == step) and (exposures := self.commit()):
                    see(exposures)

    def state_hash(self) -> str:
        """Of the weights, and of the optimizers' tensors, in which the least change of a gradient shows."""
        states = [optimizer.state_dict()["state"] for optimizer in self.learner.update.optimizers.values()]
        return checkpoints.content_hash([self.learner.task.state_dict(), states])

    def commit(self) -> Exposures | None:
        """Enter the steps since the last commit in the ledger and the history. Only this waits for the device."""
        outcomes, self._uncommitted = self._uncommitted, []
        if not outcomes:
            return None
        own = (
            np.stack([outcome.ids for outcome in outcomes]),
            np.stack([outcome.ties for outcome in outcomes]),
            np.array([outcome.digests for outcome in outcomes]),
            *torch.stack([outcome.values for outcome in outcomes]).cpu().numpy().transpose(2, 0, 1, 3),
        )
        norms = torch.stack([outcome.gradient_norm for outcome in outcomes]).tolist()
        all_lanes = [np.concatenate(by_rank, axis=1) for by_rank in zip(*self.setup.team.gather(own), strict=True)]
        digests = all_lanes.pop(2).tolist()
        start, steps, measures = self.ledger.cursor, [], self.setup.measures
        for index, norm in enumerate(norms):
            ids, ties, *values = (self.setup.plan.in_schedule_order(column[index]) for column in all_lanes)
            taken = ids != EMPTY
            ids, fed = ids[taken], ids[taken] != WITHHELD
            measured = {name: np.where(fed, row[taken], np.nan) for name, row in zip(measures, values, strict=True)}
            _require_finite(self.committed_step + 1, ids[fed], {name: row[fed] for name, row in measured.items()}, norm)
            self.ledger.record(ids, ties[taken])
            self.proof.content = self.proof.content.extended(digests[index])
            self.proof.losses = self.proof.losses.extended([digest([measured["loss"]])])
            for name, row in measured.items():
                self.history[name].append(mean_of(row))
            self.history["gradient_norm"].append(norm)
            steps.append((ids, *measured.values()))
        ids, *values = map(np.concatenate, zip(*steps, strict=True))
        return Exposures(start, ids, dict(zip(measures, values, strict=True)))

    def validate(self) -> Scores:
        self.setup.data.note_validation()
        scores = self.validations[self.step] = self.validator.validate()
        for name, value in scores.get("all", {}).items():
            if not np.isfinite(value):
                raise RunFailure(
                    f"The validation {name} is not finite after step {self.step}. Try a lower learning rate."
                )
        return scores

    def probe(self) -> Scores:
        scores = self.probes[self.step] = self.validator.probe()
        return scores

    def checkpoint(self, ended: str | None = None) -> Checkpoint | None:
        """A snapshot of this step, which must be committed, for the leader alone."""
        setup, learner = self.setup, self.learner
        own = learner.random_states, complaint(self._unchanging, fingerprints(learner.task))
        by_rank, complaints = zip(*setup.team.gather(own), strict=True)
        if changed := next(filter(None, complaints), None):
            raise RunFailure(changed)
        random_states = [state for states in by_rank for state in states]
        if not setup.team.leader:
            return None
        if self.step < FIRST_STEPS:
            self.proof.first_steps = self.state_hash()
        exposures = self.ledger.reconciled(setup.plan.cursor(self.step))
        history = {name: np.array(row) for name, row in self.history.items()}
        contents: dict[str, Any] = {
            "format": checkpoints.FORMAT,
            "identity": self.identity,
            "environment": setup.hardware.environment(),
            "inexact": self.inexact,
            "step": self.step,
            "terminal": ended is not None,
            "ended": ended,
            "deadline": self.deadline,
            "deadline_setting": setup.config.run.deadline,
            "model": learner.task.state_dict(),
            "optimizer": {name: optimizer.state_dict() for name, optimizer in learner.update.optimizers.items()},
            "rank_rng": random_states,
            "exposures": exposures | {"entries_not_trained": setup.plan.schedule_entries - self.ledger.cursor},
            "breakdown": self.ledger.breakdown(),
            "metrics": {"steps": history, "validations": self.validations, "probes": self.probes},
            "proof": replace(self.proof, circumstances=self.circumstances).stored(),
        }
        return checkpoints.snapshot(contents)

    def restore(self, checkpoint: Checkpoint) -> None:
        if list(stored := checkpoint["metrics"]["steps"]) != list(self.history):
            raise UserError(
                f"it has the measures {', '.join(stored)}, and the task now gives {', '.join(self.history)}"
            )
        self.history = {name: row.tolist() for name, row in stored.items()}
        self.validations, self.probes = (dict(checkpoint["metrics"][name]) for name in ("validations", "probes"))
        if checkpoint["step"] != self.step or self.step > self.setup.plan.steps:
            raise UserError(f"step is {checkpoint['step']}, but it has the metrics of {self.step} steps")
        self.ledger.restore(checkpoint["exposures"], checkpoint["breakdown"], self.setup.plan.cursor(self.step))
        self.learner.restore(checkpoint["model"], checkpoints.snapshot(checkpoint["optimizer"]), checkpoint["rank_rng"])
        self._unchanging = fingerprints(self.learner.task)
        self.deadline, self.proof = checkpoint["deadline"], Proof.of(checkpoint)


def _require_finite(step: int, ids: Array, measured: dict[str, Array], gradient_norm: float) -> None:
    """The loss is the likeliest cause, so it comes first."""
    for what, values in (measured | {"gradient": np.full(len(ids), gradient_norm)}).items():
        if not len(states := ids[~np.isfinite(values)]):
            continue
        listed = ", ".join(map(str, states[:32])) + (f" and {len(states) - 32:,} more" if len(states) > 32 else "")
        raise RunFailure(
            f"The {what} is not finite at step {step}, on states {listed}. No checkpoint holds that step. "
            "Start a new run with a lower learning rate; train.init_from can take the last checkpoint's weights."
        )
