"""All the state of a run in one object: what a checkpoint saves and a resume restores."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict
from functools import cached_property
from typing import Any

import numpy as np
import torch

import cm6
from cm6.checks.circumstances import circumstances
from cm6.checks.hidden_state import Fingerprints, Watch, constants, fingerprints, is_outside
from cm6.data.gather import short_steps
from cm6.data.items import item_names
from cm6.data.plan import EMPTY, WITHHELD
from cm6.errors import RunFailure, UserError
from cm6.feed.prefetch import Batch, Feeder, Padding
from cm6.model.building import load_tensors
from cm6.run.context import RunContext
from cm6.run.validation import Validator
from cm6.step.lr_schedule import lr_scale
from cm6.step.sharded_learner import ShardedLearner
from cm6.step.train_step import Learner, Outcome
from cm6.store.checkpoint import FORMAT, Checkpoint, check_storable
from cm6.store.dashboard import Scores
from cm6.store.identity import Identity
from cm6.store.ledger import Ledger
from cm6.store.losses import Exposures, RowValues
from cm6.store.nested import quick_hash, snapshot
from cm6.store.proof import Proof
from cm6.types import Array
from cm6.upgrades import corrected_since, corrections_text, hf_faults, window_corrections

_EARLY_LOOKS = 2  # A value may appear in the first step, and the second shows whether it stays.


class Trainer:
    """Every process holds one and calls its methods in the same order: most of them are collectives."""

    last_outcome: Outcome

    def __init__(self, context: RunContext, identity: Identity, weights: dict[str, torch.Tensor] | None = None) -> None:
        self.context, self.identity, settings = context, identity, context.settings
        # Only a fine-tune's first launch has its parent's weights here, of which a tensor may be a view or a copy.
        self.constants = constants(list(context.runner.task.modules()))
        if weights is not None:
            load_tensors(context.runner.task, weights)
        if sharding := context.runner.sharding:
            self.learner: Learner = ShardedLearner(context, sharding)
        else:
            self.learner = Learner(context.runner, context.traits, settings, context.hardware, context.world)
        self.validator = Validator(context.runner, context.loader, settings, context.world, context.traits.weighted)
        self.rows_interact = context.traits.rows_interact  # until a checkpoint says how the run began
        self.learner.update.rehearse()
        self._watch = Watch(self.fingerprints(), self.learner.update.optimizers.values())
        self.constants |= constants(list(self.learner.update.optimizers.values()), tensors=False)
        self.ledger = Ledger(context.curriculum)
        names = *context.traits.measures, "gradient_norm"
        self.history: dict[str, list[float]] = {name: [] for name in names}  # by step
        self.validations: dict[int, Scores] = {}  # by step
        self.probes: dict[int, Scores] = {}
        self.deadline: float | None = None
        self.deadline_setting: str | None = None
        self.inexact = context.mixed
        self.proof = Proof.begun(0, settings.lanes)
        self.proof.item_names, self.proof.items_compared = item_names(context.curriculum.manifest), context.items.share
        self.circumstances = circumstances(context.runner.task)
        self.begun_by = cm6.__version__
        self._left_unused = False  # Has a step of this launch left a parameter unused?
        self._uncommitted: list[Outcome] = []

    @property
    def committed_step(self) -> int:
        return len(self.history["loss"])

    @property
    def step(self) -> int:
        return self.committed_step + len(self._uncommitted)

    def lr_scale(self, step: int) -> float:
        return lr_scale(step, self.context.plan.steps, self.context.settings)

    @property
    def feeder(self) -> Feeder:
        context = self.context
        padding: Padding = "none" if self.rows_interact else "blank" if context.built_in else "copies"
        return Feeder(context.curriculum, context.plan, self.learner.lanes, padding, context.loader)

    def batches(self) -> AbstractContextManager[Iterator[Batch]]:
        return self.feeder.batches(self.step + 1)

    def advance(self, batch: Batch, midway: Callable[[], None] = lambda: None) -> None:
        self.last_outcome = self.learner.step(batch, self.lr_scale(self.step + 1), midway)
        self._uncommitted.append(self.last_outcome)
        self._left_unused |= self.last_outcome.left_unused
        if self.step <= _EARLY_LOOKS and self.learner.has_own_update:  # which the trial could not try
            self._require_no_hidden_state()

    def corrections(self, version: str) -> list[str]:
        """Of that cm6's faults, those that the run is known to meet."""
        weights, unused = self.context.traits.weighted, self._left_unused
        of_hf = hf_faults(self.identity, self.learner.task, self.context.hardware.bf16)
        of_windows = window_corrections(version, self.identity, self.context.settings.micro_batch, self.learner.task)
        return corrected_since(version, weights, lambda: self._needed_filler_rows, unused, *of_hf) + of_windows

    @cached_property
    def _needed_filler_rows(self) -> bool:
        context = self.context
        steps = short_steps(context.curriculum, context.plan)
        return any(self.rows_interact or not (rows.any() or context.built_in) for _, rows in steps)

    def admit_corrections(self) -> None:
        """Refuse to go on otherwise than the cm6 that began the run would have, or note that it has."""
        if new := [name for name in self.corrections(self.begun_by) if name not in self.inexact]:
            if not self.context.allow_inexact:
                raise UserError(
                    f"{corrections_text(new)}, so the result would not be exact. "
                    "Start it again in another --run-dir, or set run.allow_inexact=true"
                )
            self.inexact = sorted({*self.inexact, *new})

    def commit(self) -> Exposures | None:
        """Enter the steps since the last commit in the ledger and the history. Only this waits for the device."""
        outcomes, self._uncommitted = self._uncommitted, []
        if not outcomes:
            return None
        norms = torch.stack([outcome.gradient_norm for outcome in outcomes]).tolist()
        digests, ids, ties, rows = self._in_schedule_order(outcomes)
        plan, start = self.context.plan, self.ledger.cursor
        _require_finite(self.committed_step + 1, plan.step_size, ids, rows, norms)
        self.ledger.record(ids, ties)
        for index, norm in enumerate(norms):
            step_rows = rows[index * plan.step_size : (index + 1) * plan.step_size]
            self.proof.content = self.proof.content.extended(digests[index].tolist())
            self.proof.losses = self.proof.losses.extended([step_rows.digest()])
            means = step_rows.known().means() | {"gradient_norm": norm}
            for name, by_step in self.history.items():
                by_step.append(means.get(name, np.nan))
        return Exposures(start, ids, rows)

    def last_losses(self) -> Array:
        """As the record will have them."""
        return self._in_schedule_order([self.last_outcome])[-1].values["loss"]

    def _in_schedule_order(self, outcomes: list[Outcome]) -> tuple[Array, Array, Array, RowValues]:
        """All processes' digests by step and lane, and the id, tie and values of each entry."""
        by_rank, plan = zip(*self.context.world.gather(_by_place(outcomes)), strict=True), self.context.plan
        places = self.context.world.places(plan.settings.lanes)
        digests, *by_place = (np.concatenate(parts, axis=-2).take(places, -2) for parts in by_rank)
        ids, ties, columns = (plan.in_schedule_order(part).reshape(*part.shape[:-3], -1) for part in by_place)
        taken = ids != EMPTY
        rows = RowValues.of(self.context.traits.measures, np.where(ids == WITHHELD, np.nan, columns)[:, taken])
        return digests[..., 0], ids[taken], ties[taken], rows

    def validate(self) -> Scores:
        self.context.data.note_validation()
        scores = self.validations[self.step] = self.validator.validate(self.context.curriculum)
        for name, value in scores.get("all", {}).items():
            if not np.isfinite(value):
                raise RunFailure(f"The validation {name} is not finite after step {self.step}. Try a lower rate.")
        return scores

    def probe(self) -> Scores:
        scores = self.probes[self.step] = self.validator.probe(self.context.curriculum)
        return scores

    def checkpoint(self, ended: str | None = None) -> Checkpoint | None:
        """A snapshot of this step, which must be committed, for the leader alone."""
        context, learner = self.context, self.learner
        self._require_no_hidden_state()
        random_states = context.world.by_lane(learner.random_states)
        if not context.world.leader:
            return None
        exposures = self.ledger.reconciled(context.plan.cursor(self.step))
        history = {name: np.array(row) for name, row in self.history.items()}
        noticed = {"circumstances": self.circumstances, "gained": self._watch.gained(), "constants": self.constants}
        reseeds = {"reseeds": True} if learner.reseeds else {}
        contents: dict[str, Any] = {
            "format": FORMAT,
            "identity": self.identity,
            "environment": context.hardware.environment(),
            "inexact": self.inexact,
            "step": self.step,
            "terminal": ended is not None,
            "ended": ended,
            "deadline": self.deadline,
            "deadline_setting": self.deadline_setting,
            "begun_by": self.begun_by,
            "traits": {"weighted": context.traits.weighted, "rows_interact": self.rows_interact} | reseeds,
            "rank_rng": random_states,
            "exposures": exposures | {"entries_not_trained": context.plan.schedule_entries - self.ledger.cursor},
            "breakdown": self.ledger.breakdown(),
            "metrics": {"steps": history, "validations": self.validations, "probes": self.probes},
            "proof": asdict(self.proof) | noticed | {"answer": context.traits.answer},
        }
        return snapshot(contents) | learner.snapshot()

    def restore(self, checkpoint: Checkpoint) -> None:
        if list(stored := checkpoint["metrics"]["steps"]) != list(self.history):
            raise UserError(f"it has the measures {', '.join(stored)}, and the task gives {', '.join(self.history)}")
        self.history = {name: row.tolist() for name, row in stored.items()}
        self.validations, self.probes = (dict(checkpoint["metrics"][name]) for name in ("validations", "probes"))
        if checkpoint["step"] != self.step or self.step > self.context.plan.steps:
            raise UserError(f"step is {checkpoint['step']}, but it has the metrics of {self.step} steps")
        self.ledger.restore(checkpoint["exposures"], checkpoint["breakdown"], self.context.plan.cursor(self.step))
        self.learner.restore(checkpoint)
        self.take_traits(**checkpoint["traits"])
        self._watch.restored(self.fingerprints())
        self.deadline, self.proof, self.begun_by = checkpoint["deadline"], Proof.of(checkpoint), checkpoint["begun_by"]

    def take_traits(self, weighted: bool | None, rows_interact: bool | None, reseeds: bool = False) -> None:
        """None is what wasn't recorded. A trial on other hardware may find otherwise than the first did."""
        self.learner.reseeds = reseeds
        if weighted not in (None, self.context.traits.weighted):
            raise UserError(f"the task gave {'' if weighted else 'no '}weights then, so its code must have changed")
        if rows_interact is not None:
            declared = self.learner.task.rows_interact
            if declared not in (None, rows_interact):
                raise UserError(f"it began with rows_interact = {rows_interact}, and the task now says {declared}")
            self.rows_interact = rows_interact

    def fingerprints(self) -> Fingerprints:
        learner = self.learner
        stored = [weight for name, weight in learner.task.named_parameters() if name not in learner.task.reloaded]
        weights = stored if learner.has_own_update else learner.update.parameters
        optimizers = learner.update.optimizers.values() if learner.update.own else ()
        return fingerprints(learner.task, optimizers, but=[*weights, *learner.buffers.named().values()])

    def _require_no_hidden_state(self) -> None:
        """The task's own update may change what else is frozen, if it does so alike on every process."""
        learner, world = self.learner, self.context.world
        shared = quick_hash(learner.comparable_state()["model"]) if world.size > 1 else ""
        complaint = self._watch.complaint(self.fingerprints(), lambda name: self.step == 1 and is_outside(name))
        complaints, hashes = zip(*world.gather((complaint, shared)), strict=True)
        if changed := next(filter(None, complaints), None):
            raise RunFailure(changed)
        check_storable(learner.update.state())
        if len(set(hashes)) > 1 and not self.context.mixed:
            raise RunFailure(
                f"The processes hold different weights after step {self.step:,}. Let after_step and the optimizers "
                "do the same on every rank, and let forward change no parameter."
            )


def _by_place(outcomes: list[Outcome]) -> tuple[Array, ...]:
    """The digests, ids, ties and values. The last three axes of each are the step, the lane and the place in it."""
    given = np.stack([outcome.fed.given for outcome in outcomes])
    values = torch.cat([outcome.values for outcome in outcomes], 1).cpu().numpy()
    columns = np.zeros((len(values), *given.shape), values.dtype)
    columns[:, given] = values
    digests = np.array([outcome.fed.digests for outcome in outcomes])[..., None]
    return digests, np.stack([one.fed.ids for one in outcomes]), np.stack([one.fed.ties for one in outcomes]), columns


def _require_finite(first_step: int, step_size: int, ids: Array, rows: RowValues, norms: list[float]) -> None:
    """The earliest step is named, and in it the likeliest cause first."""
    fed, steps = ids != WITHHELD, np.arange(len(ids)) // step_size
    wrong = {f"{name} is not finite": np.isinf(column) & rows.counted for name, column in rows.values.items()}
    wrong["loss is not finite"] |= np.isnan(rows.values["loss"]) & rows.counted  # A metric is NaN where it is missing.
    if rows.weights is not None:
        wrong = {"weight of a row is negative or not finite": ~np.isfinite(rows.weights) | (rows.weights < 0)} | wrong
    wrong["gradient is not finite"] = ~np.isfinite(norms)[steps]
    if firsts := {what: steps[at & fed][0] for what, at in wrong.items() if (at & fed).any()}:
        what = min(firsts, key=firsts.__getitem__)
        states = ids[wrong[what] & fed & (steps == firsts[what])]
        listed = ", ".join(map(str, states[:32])) + (f" and {len(states) - 32:,} more" if len(states) > 32 else "")
        raise RunFailure(
            f"The {what} at step {first_step + firsts[what]}, on states {listed}. No checkpoint holds that step. "
            "Unless their rows hold NaN, start a new run with a lower learning rate; train.init_from can take the "
            "last checkpoint's weights."
        )
