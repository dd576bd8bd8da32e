"""Takes a run's steps, records them in its state, and makes its checkpoints."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cm6.checks.circumstances import circumstances
from cm6.checks.hidden_state import Fingerprints, Watch, constants, fingerprints, is_outside
from cm6.data.gather import short_steps
from cm6.data.items import item_names
from cm6.data.plan import EMPTY, WITHHELD
from cm6.errors import RunFailure, UserError
from cm6.feed.prefetch import Batch, Feeder, Padding
from cm6.model.building import load_tensors
from cm6.run.context import RunContext
from cm6.run.state import TrainState
from cm6.run.validation import Validator
from cm6.step.train_step import Midway, Outcome, TrainStep
from cm6.store.checkpoint import Checkpoint
from cm6.store.dashboard import Scores
from cm6.store.identity import Identity
from cm6.store.ledger import Ledger
from cm6.store.losses import Exposures, RowValues
from cm6.store.nested import quick_hash
from cm6.store.proof import Proof
from cm6.types import Array
from cm6.upgrades import corrected_since, corrections_text, hf_faults, window_corrections

_EARLY_LOOKS = 2  # A value may appear in the first step, and the second shows whether it stays.


class Trainer:
    """Every process holds one and calls its methods in the same order: most of them are collectives."""

    last_outcome: Outcome

    def __init__(self, context: RunContext, identity: Identity, weights: dict[str, Tensor] | None = None) -> None:
        """`weights` are a parent's, at the first launch of a fine-tune."""
        self.context, self.task = context, context.runner.task
        settings, traits = context.settings, context.traits
        self.constants = constants(list(self.task.modules()))  # before `weights`, of which one may be a view or a copy
        if weights is not None:
            load_tensors(self.task, weights)
        self.train_step = TrainStep(
            context.runner, traits, settings, context.hardware, context.world, context.preflight.keep_in_step
        )
        self.optimizers = self.train_step.update.optimizers
        self.optimizers.rehearse()
        self.validator = Validator(context.runner, context.loader, settings, context.world, traits.weighted)
        proof = Proof.begun(0, settings.lanes)
        proof.item_names, proof.items_compared = item_names(context.curriculum.manifest), context.items.share
        self.state = TrainState(
            identity=identity,
            plan=context.plan,
            model=self.train_step.state,
            weighted=traits.weighted,
            rows_interact=traits.rows_interact,
            ledger=Ledger(context.curriculum),
            proof=proof,
            history={name: [] for name in (*traits.measures, "gradient_norm")},
            inexact=context.mixed,
        )
        self._watch = Watch(self.fingerprints(), self.optimizers.by_name.values())
        self.constants |= constants(list(self.optimizers.by_name.values()), tensors=False)
        self.circumstances = circumstances(self.task)
        self._left_unused = False  # Has a step of this launch left a parameter unused?
        self._unrecorded: list[Outcome] = []

    @property
    def step(self) -> int:
        """The last one that was taken. `state.step` is the last that was recorded."""
        return self.state.step + len(self._unrecorded)

    @property
    def feeder(self) -> Feeder:
        context = self.context
        padding: Padding = "none" if self.state.rows_interact else "blank" if context.built_in else "copies"
        return Feeder(context.curriculum, context.plan, self.state.model.randomness.lanes, padding, context.loader)

    def batches(self) -> AbstractContextManager[Iterator[Batch]]:
        return self.feeder.batches(self.step + 1)

    def advance(self, batch: Batch, midway: Midway | None = None) -> None:
        self.count_as_taken(self.train_step(batch, midway))

    def count_as_taken(self, outcome: Outcome) -> None:
        self.last_outcome = outcome
        self._unrecorded.append(outcome)
        self._left_unused |= outcome.left_unused
        if self.step <= _EARLY_LOOKS and self.train_step.update.runs_tasks_code:  # No check before step 1 has run that.
            self._require_no_hidden_state()

    def record(self) -> Exposures | None:
        """Enter the steps since the last call in the ledger and the history. Only this waits for the device."""
        outcomes, self._unrecorded = self._unrecorded, []
        if not outcomes:
            return None
        norms = torch.stack([outcome.gradient_norm for outcome in outcomes]).tolist()
        digests, ids, ties, rows = self._in_schedule_order(outcomes)
        state, step_size, start = self.state, self.context.plan.step_size, self.state.ledger.cursor
        _require_finite(state.step + 1, step_size, ids, rows, norms)
        state.ledger.record(ids, ties)
        for index, norm in enumerate(norms):
            step_rows = rows[index * step_size : (index + 1) * step_size]
            state.proof.content = state.proof.content.extended(digests[index].tolist())
            state.proof.losses = state.proof.losses.extended([step_rows.digest()])
            means = step_rows.known().means() | {"gradient_norm": norm}
            for name, by_step in state.history.items():
                by_step.append(means.get(name, np.nan))
        return Exposures(start, ids, rows)

    def last_losses(self) -> Array:
        """As the record will have them."""
        return self._in_schedule_order([self.last_outcome])[-1].values["loss"]

    def _in_schedule_order(self, outcomes: list[Outcome]) -> tuple[Array, Array, Array, RowValues]:
        """All processes' digests by step and lane, and the id, tie and values of each entry."""
        world, plan = self.context.world, self.context.plan
        by_rank = zip(*world.gather(_by_place(outcomes)), strict=True)
        places = world.places(plan.settings.lanes)
        digests, *by_place = (np.concatenate(parts, axis=-2).take(places, -2) for parts in by_rank)
        ids, ties, columns = (plan.in_schedule_order(part).reshape(*part.shape[:-3], -1) for part in by_place)
        taken = ids != EMPTY
        rows = RowValues.of(self.context.traits.measures, np.where(ids == WITHHELD, np.nan, columns)[:, taken])
        return digests[..., 0], ids[taken], ties[taken], rows

    def validate(self) -> Scores:
        self.context.data.note_validation()
        scores = self.state.validations[self.step] = self.validator.validate(self.context.curriculum)
        for name, value in scores.get("all", {}).items():
            if not np.isfinite(value):
                raise RunFailure(
                    f"The validation {name} is not finite after step {self.step}. Try a lower learning rate."
                )
        return scores

    def probe(self) -> Scores:
        scores = self.state.probes[self.step] = self.validator.probe(self.context.curriculum)
        return scores

    def checkpoint(self, ended: str | None = None) -> Checkpoint | None:
        """A snapshot of this step, which must be recorded, for the leader alone."""
        context = self.context
        self._require_no_hidden_state()
        random_states = context.world.by_lane(self.state.model.randomness.states)
        if not context.world.leader:
            return None
        proof = replace(
            self.state.proof,
            circumstances=self.circumstances,
            gained=self._watch.gained(),
            constants=self.constants,
            answer=context.traits.answer,
        )
        return self.state.as_checkpoint(context.hardware.environment(), random_states, proof, ended)

    def restore(self, checkpoint: Checkpoint) -> None:
        self.state.restore(checkpoint)
        self._watch.restored(self.fingerprints())

    def corrections(self, version: str) -> list[str]:
        """Of that cm6's faults, those that the run is known to meet."""
        context, identity = self.context, self.state.identity
        of_hf = hf_faults(identity, self.task, context.hardware.bf16)
        found = corrected_since(
            version, self.state.weighted, lambda: self._needed_filler_rows, self._left_unused, *of_hf
        )
        return found + window_corrections(version, identity, context.settings.micro_batch, self.task)

    @cached_property
    def _needed_filler_rows(self) -> bool:
        context = self.context
        steps = short_steps(context.curriculum, context.plan)
        return any(self.state.rows_interact or not (rows.any() or context.built_in) for _, rows in steps)

    def admit_corrections(self) -> None:
        """Refuse to go on otherwise than the cm6 that began the run would have, or note that it has."""
        if new := [name for name in self.corrections(self.state.begun_by) if name not in self.state.inexact]:
            if not self.context.allow_inexact:
                raise UserError(
                    f"{corrections_text(new)}, so the result would not be exact. "
                    "Start it again in another --run-dir, or set run.allow_inexact=true"
                )
            self.state.mark_inexact(*new)

    def fingerprints(self) -> Fingerprints:
        may_change = self.optimizers.parameters
        if self.train_step.update.runs_tasks_code:
            may_change = [weight for name, weight in self.task.named_parameters() if name not in self.task.reloaded]
        optimizers = self.optimizers.by_name.values() if self.optimizers.own else ()
        return fingerprints(self.task, optimizers, but=[*may_change, *self.state.model.buffers.named().values()])

    def _require_no_hidden_state(self) -> None:
        """The task's own update may change what else is frozen, if it does so alike on every process."""
        world = self.context.world
        weights_hash = quick_hash(self.state.model.comparable()["model"]) if world.size > 1 else ""
        complaint = self._watch.complaint(self.fingerprints(), lambda name: self.step == 1 and is_outside(name))
        complaints, hashes = zip(*world.gather((complaint, weights_hash)), strict=True)
        if changed := next(filter(None, complaints), None):
            raise RunFailure(changed)
        self.optimizers.require_storable()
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
        wrong = {
            "weight of a sample is negative or not finite": ~np.isfinite(rows.weights) | (rows.weights < 0)
        } | wrong
    wrong["gradient is not finite"] = ~np.isfinite(norms)[steps]
    if firsts := {what: steps[at & fed][0] for what, at in wrong.items() if (at & fed).any()}:
        what = min(firsts, key=firsts.__getitem__)
        states = ids[wrong[what] & fed & (steps == firsts[what])]
        listed = ", ".join(map(str, states[:32])) + (f" and {len(states) - 32:,} more" if len(states) > 32 else "")
        raise RunFailure(
            f"The {what} at step {first_step + firsts[what]}, on samples {listed}. No checkpoint holds that step. "
            "Look for NaN in those samples. If there is none, start a new run with a lower learning rate; "
            "train.init_from can take the last checkpoint's weights."
        )
