"""All the state of a run in one object: what a checkpoint saves and a resume restores."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from cm6.chess.rows import Array
from cm6.config.settings import Config
from cm6.data.folder import Curriculum, open_verified
from cm6.data.plan import EMPTY, Plan
from cm6.data.staging import open_staged
from cm6.errors import RunFailure, UserError
from cm6.nn.scorer import Scorer, build_model
from cm6.run import checkpoint as checkpoints
from cm6.store.checkpoint import Checkpoint
from cm6.store.identity import Identity, describe, differences
from cm6.store.ledger import Ledger
from cm6.store.losses import Exposures
from cm6.train.device import Hardware, set_up_hardware
from cm6.train.learner import Learner, Outcome
from cm6.train.optimizer import lr_scale
from cm6.train.prefetch import Batch, prefetch
from cm6.train.team import Team
from cm6.train.validation import Scores, probe, validate


@dataclass(frozen=True)
class Setup:
    """What a launch is given. None of it changes while it trains."""

    config: Config
    team: Team
    hardware: Hardware
    curriculum: Curriculum
    plan: Plan
    mixed: list[str]  # the parts of the environment that differ between the processes


def set_up(config: Config, team: Team) -> Setup:
    data, stage_dir = config.run.data, config.run.stage_dir
    if data is None:
        raise UserError("No curriculum is named. Pass --data DIR, or set run.data.")
    team.own_lanes(config.train.lanes)
    hardware = team.together(lambda: set_up_hardware(config, team))
    hardware, mixed = _agree_on(hardware, team, config.run.allow_inexact)
    curriculum = team.together(lambda: open_verified(data) if stage_dir is None else open_staged(data, stage_dir))
    if any(hashes != curriculum.manifest.hashes() for hashes in team.gather(curriculum.manifest.hashes())):
        raise UserError(f"{data} holds different curricula on different nodes. Copy one of them to all.")
    plan = Plan(len(curriculum.schedule), config.train)
    if plan.steps == 0:
        raise UserError(
            f"The schedule's {plan.schedule_entries:,} entries don't fill one step of {plan.step_size:,}, "
            "and train.tail is drop. Lower train.micro_batch, or keep the tail."
        )
    return Setup(config, team, hardware, curriculum, plan, mixed)


def _agree_on(hardware: Hardware, team: Team, allow_inexact: bool) -> tuple[Hardware, list[str]]:
    """One gradient backend for all, and the parts of the environment in which the processes differ."""
    environments, backends = zip(*team.gather((hardware.environment(), hardware.gradient_backend)), strict=True)
    mixed: set[str] = set()
    for rank, environment in enumerate(environments):
        changes = differences(environments[0], environment)
        if changes and not allow_inexact:
            raise UserError(
                f"The result would not be exact: {describe(changes, 'on rank 0', f'on rank {rank}')}. "
                "Ask for nodes of one kind, or set run.allow_inexact=true."
            )
        mixed.update(changes)
    return replace(hardware, gradient_backend="gloo") if "gloo" in backends else hardware, sorted(mixed)


class Training:
    """Every process holds one and calls its methods in the same order: most of them are collectives."""

    def __init__(self, setup: Setup, identity: Identity, weights: dict[str, torch.Tensor] | None = None) -> None:
        config, rows = setup.config, setup.curriculum.manifest.rows
        self.setup, self.identity = setup, identity
        model = build_model(config.model, rows, config.train.seed)
        if weights is not None:
            model.load_state_dict(weights)
        self.learner = Learner(Scorer(model, rows, setup.hardware.bf16), config.train, setup.hardware, setup.team)
        self.ledger = Ledger(setup.curriculum)
        self.history: dict[str, list[float]] = {"loss": [], "accuracy": [], "gradient_norm": []}  # by committed step
        self.validations: dict[int, Scores] = {}  # by step
        self.probes: dict[int, Scores] = {}
        self.deadline: float | None = None
        self.inexact = setup.mixed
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

    def commit(self) -> Exposures | None:
        """Enter the steps since the last commit in the ledger and the history. Only this waits for the device."""
        outcomes, self._uncommitted = self._uncommitted, []
        if not outcomes:
            return None
        own = (
            np.stack([outcome.ids for outcome in outcomes]),
            np.stack([outcome.ties for outcome in outcomes]),
            torch.stack([outcome.loss for outcome in outcomes]).cpu().numpy(),
            torch.stack([outcome.correct for outcome in outcomes]).cpu().numpy(),
        )
        norms = torch.stack([outcome.gradient_norm for outcome in outcomes]).tolist()
        all_lanes = [np.concatenate(by_rank, axis=1) for by_rank in zip(*self.setup.team.gather(own), strict=True)]
        start, steps = self.ledger.cursor, []
        for index, norm in enumerate(norms):
            ids, ties, loss, correct = (self.setup.plan.in_schedule_order(column[index]) for column in all_lanes)
            fed = ids != EMPTY
            _require_finite(self.committed_step + 1, ids[fed], loss[fed], norm)
            self.ledger.record(ids[fed], ties[fed])
            self.history["loss"].append(float(loss[fed].astype(np.float64).mean()))
            self.history["accuracy"].append(float(correct[fed].mean(dtype=np.float64)))
            self.history["gradient_norm"].append(norm)
            steps.append((ids[fed], loss[fed], correct[fed]))
        return Exposures(start, *map(np.concatenate, zip(*steps, strict=True)))

    def validate(self) -> Scores:
        scores = self.validations[self.step] = validate(self.learner, self.setup.curriculum, self.setup.team)
        if scores and not np.isfinite(scores["all"]["loss"]):
            raise RunFailure(f"The validation loss is not finite after step {self.step}. Try a lower learning rate.")
        return scores

    def probe(self) -> Scores:
        scores = self.probes[self.step] = probe(self.learner, self.setup.curriculum, self.setup.team)
        return scores

    def checkpoint(self, ended: str | None = None) -> Checkpoint | None:
        """A snapshot of this step, which must be committed, for the leader alone."""
        setup, learner = self.setup, self.learner
        random_states = [state for states in setup.team.gather(learner.random_states) for state in states]
        if not setup.team.leader:
            return None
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
            "model": learner.model.state_dict(),
            "optimizer": {name: optimizer.state_dict() for name, optimizer in learner.optimizers.items()},
            "rank_rng": random_states,
            "exposures": exposures | {"entries_not_trained": setup.plan.schedule_entries - self.ledger.cursor},
            "breakdown": self.ledger.breakdown(),
            "metrics": {"steps": history, "validations": self.validations, "probes": self.probes},
        }
        return checkpoints.snapshot(contents)

    def restore(self, checkpoint: Checkpoint) -> None:
        self.history = {name: row.tolist() for name, row in checkpoint["metrics"]["steps"].items()}
        self.validations, self.probes = (dict(checkpoint["metrics"][name]) for name in ("validations", "probes"))
        if checkpoint["step"] != self.step or self.step > self.setup.plan.steps:
            raise UserError(f"step is {checkpoint['step']}, but it has the metrics of {self.step} steps")
        exposures = checkpoint["exposures"]
        plain = {name: value.numpy() if torch.is_tensor(value) else value for name, value in exposures.items()}
        self.ledger.restore(plain, self.setup.plan.cursor(self.step))
        self.learner.restore(checkpoint["model"], checkpoint["optimizer"], checkpoint["rank_rng"])
        self.deadline = checkpoint["deadline"]


def _require_finite(step: int, ids: Array, loss: Array, gradient_norm: float) -> None:
    bad = ~np.isfinite(loss)
    if bad.any() or not np.isfinite(gradient_norm):
        what, states = ("loss", ids[bad]) if bad.any() else ("gradient", ids)
        listed = ", ".join(map(str, states[:32])) + (f" and {len(states) - 32:,} more" if len(states) > 32 else "")
        raise RunFailure(
            f"The {what} is not finite at step {step}, on states {listed}. No checkpoint holds that step. "
            "Start a new run with a lower learning rate; train.init_from can take the last checkpoint's weights."
        )
