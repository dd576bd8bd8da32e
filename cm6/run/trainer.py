"""Takes a run's steps, records them in its state, and makes its checkpoints."""

import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cm6.checks.circumstances import circumstances
from cm6.checks.hidden_state import Fingerprints, Watch, constants, fingerprints, is_outside, names_text
from cm6.dashboard.tags import score_scalars
from cm6.data.gather import short_steps
from cm6.data.items import item_names
from cm6.errors import DIAGNOSE, RunFailure, UserError
from cm6.feed.prefetch import Batch, Feeder, Padding
from cm6.model.building import load_tensors
from cm6.run.context import RunContext
from cm6.run.recording import other_means, require_finite, taken_in
from cm6.run.state import TrainState
from cm6.run.validation import Validator
from cm6.step.train_step import Outcome, TrainStep
from cm6.store.checkpoint import Checkpoint, check_storable
from cm6.store.identity import Identity, differences
from cm6.store.ledger import Ledger
from cm6.store.losses import Exposures
from cm6.store.nested import quick_hash
from cm6.store.proof import Proof
from cm6.task import overrides
from cm6.types import Array, Scalars, Scores
from cm6.upgrades import (
    HIDDEN_STATE,
    corrected_since,
    corrections_text,
    hf_faults,
    order_corrections,
    window_corrections,
)


class Trainer:
    """Every process holds one and calls its methods in the same order: most of them are collectives."""

    last_outcome: Outcome

    def __init__(self, context: RunContext, identity: Identity, weights: dict[str, Tensor] | None = None) -> None:
        """`weights` are a parent's, at the first launch of a fine-tune."""
        self.context, self.task = context, context.runner.task
        settings, traits = context.settings, context.traits
        self.constants = constants(self.task)  # before `weights`, of which one may be a view or a copy
        if weights is not None:
            load_tensors(self.task, weights)
        self.train_step = TrainStep(
            context.runner,
            traits,
            settings,
            context.plan,
            context.hardware,
            context.world,
            context.preflight.keep_in_step,
        )
        self.optimizers = self.train_step.update.optimizers
        self.optimizers.rehearse()
        if self.optimizers.schedulers.by_pass and context.curriculum.manifest.parts:
            raise UserError("cm6.every_pass needs epochs, and each part of a mix has its own. Schedule by steps.")
        self.validator = Validator(
            context.runner, context.loader, settings, context.world, traits.weighted, traits.reorders
        )
        proof = Proof.begun(0, settings.lanes)
        proof.item_names, proof.items_compared = item_names(context.curriculum.manifest), context.items.share
        self.state = TrainState(
            identity=identity,
            plan=context.plan,
            model=self.train_step.state,
            weighted=traits.weighted,
            rows_interact=traits.rows_interact,
            knows_rows=traits.knows_rows,
            ledger=Ledger(context.curriculum),
            proof=proof,
            history={name: [] for name in (*traits.measures, "gradient_norm")},
            inexact=context.mixed,
        )
        self.watch = Watch(self.fingerprints(), self.optimizers.by_name.values(), traits.scratch)
        self.constants = constants(self.task, self.optimizers.by_name.values()) | self.constants
        self.circumstances = circumstances(self.task)
        self._left_unused = False  # Has a step of this launch left a parameter unused?
        self._unrecorded: list[Outcome] = []
        self._has_looked = False  # at the task's values, since the launch's first step
        self.report_has_meddled = False  # Only the leader knows.

    @property
    def step(self) -> int:
        """The last one that was taken. `state.step` is the last that was recorded."""
        return self.state.step + len(self._unrecorded)

    @property
    def feeder(self) -> Feeder:
        context = self.context
        padding: Padding = "blank" if context.built_in else "copies"
        if self.state.rows_interact or not self.state.knows_rows:
            padding = "none"
        return Feeder(context.curriculum, context.plan, self.state.model.lane_states.lanes, padding, context.loader)

    def batches(self) -> AbstractContextManager[Iterator[Batch]]:
        return self.feeder.batches(self.step + 1)

    def advance(self, batch: Batch, midway: Callable[[], None] = lambda: None) -> None:
        self.count_as_taken(self.train_step(batch, midway))

    def count_as_taken(self, outcome: Outcome) -> None:
        self.last_outcome = outcome
        self._unrecorded.append(outcome)
        self._left_unused |= outcome.left_unused
        if not self._has_looked and self.train_step.update.runs_tasks_code:  # A flag may be set at a hook's first use.
            self._has_looked = True
            self._note_changes(self.watch.changed(self.fingerprints(), is_outside))

    def record(self) -> Exposures | None:
        """Enter the steps since the last call in the ledger and the history. This waits for the device."""
        outcomes, self._unrecorded = self._unrecorded, []
        if not outcomes:
            return None
        context, state, start = self.context, self.state, self.state.ledger.cursor
        norms = torch.stack([outcome.gradient_norm for outcome in outcomes]).tolist()
        taken, others = taken_in(outcomes, state.step + 1, context, state.knows_rows), other_means(outcomes, context)
        require_finite(taken, outcomes, norms, state.knows_rows)
        state.ledger.record(taken.ids, taken.ties)
        edges = context.plan.cursors(state.step + np.arange(len(outcomes) + 1)) - start
        for index, rows in enumerate(itertools.starmap(slice, itertools.pairwise(edges.tolist()))):
            state.proof.content = state.proof.content.extended(taken.digests[index].tolist())
            state.proof.losses = state.proof.losses.extended([taken.recorded[rows].digest()])
            state.add_step(others[index] | taken.values[rows].known().means() | {"gradient_norm": norms[index]})
        return Exposures(start, taken.ids, taken.recorded)

    def last_losses(self) -> Array:
        """As the record will have them."""
        return taken_in([self.last_outcome], self.step, self.context, self.state.knows_rows).recorded.values["loss"]

    def validate(self) -> Scores:
        self.context.data.note_validation()
        scores = self.state.validations[self.step] = self.validator.validate(self.context.curriculum)
        self._note_changes([f"{name} in forward" for name in self.validator.changed_weights])
        for name, value in scores.get("all", {}).items():
            if not np.isfinite(value):
                raise RunFailure(f"The validation {name} is not finite after step {self.step}. {DIAGNOSE}")
        return scores

    def reacts_at(self, step: int) -> bool:
        """Is the task's `after_validation` due? That step's validation is then a part of training."""
        return overrides(self.task, "after_validation") and self.context.plan.is_due(step, self.context.validate_every)

    def react(self, step: int, scores: Scores) -> None:
        self.train_step.update.after_validation(step, score_scalars("validation", scores))

    def tell(self, scalars: Scalars) -> Any:
        """Call the task's `report`. Only the leader does, and no replay, so it must change nothing of the step."""
        model = self.state.model
        tensors, controls = model.checksums(), model.controls()
        answer = self.validator.report(self.step, scalars)
        self._note_changes([f"{name} in report" for name in differences(tensors, model.checksums())])
        if model.controls_differ_from(controls):
            model.restore_controls(controls)
            self.report_has_meddled = True
        return answer

    def probe(self) -> Scores:
        scores = self.state.probes[self.step] = self.validator.probe(self.context.curriculum)
        return scores

    def checkpoint(self, ended: str | None = None) -> Checkpoint | None:
        """A snapshot of this step, which must be recorded, for the leader alone."""
        context = self.context
        self._look_for_hidden_state()
        random_states = self.state.model.lane_states.of_all_lanes(context.world)
        if not context.world.leader:
            return None
        proof = replace(
            self.state.proof,
            circumstances=self.circumstances,
            gained=self.watch.gained(),
            constants=self.constants,
            answer=context.traits.answer,
        )
        return self.state.as_checkpoint(context.hardware.environment(), random_states, proof, ended)

    def restore(self, checkpoint: Checkpoint) -> None:
        self.state.restore(checkpoint)
        self.watch.restored(self.fingerprints())

    def corrections(self, version: str) -> list[str]:
        """Of that cm6's faults, those that the run is known to meet."""
        context, identity = self.context, self.state.identity
        of_hf = hf_faults(identity, self.task, context.hardware.bf16)
        found = corrected_since(
            version, self.state.weighted, lambda: self._needed_filler_rows, self._left_unused, *of_hf
        )
        found += order_corrections(version, context.traits.reorders)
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
        model, may_change = self.state.model, self.optimizers.parameters
        if model.runs_tasks_code:
            may_change = [weight for name, weight in self.task.named_parameters() if name not in self.task.reloaded]
        saved = [*may_change, *model.buffers.named().values(), *model.objects.values()]
        optimizers = self.optimizers.by_name.values() if self.optimizers.own else ()
        return fingerprints(self.task, optimizers, saved, modes=not model.runs_tasks_code)

    def require_storable(self) -> None:
        self.optimizers.require_storable()
        check_storable({name: one.state_dict() for name, one in self.state.model.objects.items()})

    def _look_for_hidden_state(self) -> None:
        world = self.context.world
        weights_hash = quick_hash(self.state.model.comparable()["model"]) if world.size > 1 else ""
        by_rank, hashes = zip(*world.gather((self.watch.changed(self.fingerprints()), weights_hash)), strict=True)
        self._note_changes(next(filter(None, by_rank), []))
        if len(set(hashes)) > 1 and not self.context.mixed:
            self.admit_hidden_state("the processes hold different weights")
        self.require_storable()

    def _note_changes(self, names: list[str]) -> None:
        if names:
            self.admit_hidden_state(f"the task has changed its {names_text(names)}, which a resume wouldn't repeat")

    def admit_hidden_state(self, finding: str) -> None:
        """What shows only once training has begun never costs that training."""
        if HIDDEN_STATE not in self.state.inexact and self.context.world.leader:
            print(
                f"cm6: WARNING: by step {self.step:,}, {finding}. The run goes on, but is no longer exact. Keep state "
                "in buffers, what is only for logging in report, and changes to weights in optimize, after_step or "
                "after_validation.",
                file=sys.stderr,
            )
        self.state.mark_inexact(HIDDEN_STATE)
