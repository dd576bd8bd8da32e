"""Scores the task without training it: on the validation set, and on the curriculum's probes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from cm6.config.settings import TrainSettings
from cm6.data.curriculum import Curriculum
from cm6.data.manifest import RowFormat
from cm6.errors import RunFailure
from cm6.store.checkpoint import quick_hash
from cm6.store.dashboard import Scores
from cm6.store.identity import differences
from cm6.store.losses import RowValues
from cm6.train.buffers import Buffers
from cm6.train.prefetch import on_device
from cm6.train.randomness import Purpose, drawing_from, seeded_state
from cm6.train.scorer import Scored, Scorer
from cm6.train.tasks import in_users_code
from cm6.train.team import Team, refusing_collectives
from cm6.types import Rows

_PROBED_STATES = 512


@dataclass(frozen=True)
class Validator:
    scorer: Scorer
    form: RowFormat
    settings: TrainSettings  # for its seed and its micro-batch
    team: Team
    weighted: bool = False

    def validate(self, curriculum: Curriculum) -> Scores:
        rows, parts = curriculum.held_out()
        if not (found := self.score_rows(rows)):
            return {}
        parts = {"all": np.ones(len(found), bool)} | parts
        return {name: _scores(found[part]) for name, part in parts.items() if found.counted[part].any()}

    def probe(self, curriculum: Curriculum) -> Scores:
        """Any tie is right, so the loss is that of all of a state's ties together, and a metric is their best."""
        scores, targets = {}, self.form.targets
        for name, probe in curriculum.probes(_PROBED_STATES).items():
            found, starts = self.score_rows(probe.rows), np.cumsum(probe.ties) - probe.ties
            values = {measure: np.maximum.reduceat(row, starts) for measure, row in found.values.items()}
            values["loss"] = -np.logaddexp.reduceat(-targets * found.values["loss"], starts) / targets
            weights = None if found.weights is None else np.minimum.reduceat(found.weights, starts)
            if (states := RowValues(values, weights)).counted.any():
                scores[name] = _scores(states)
        return scores

    def score_rows(self, rows: Rows) -> RowValues:
        """Each row's loss and metrics, with the same bytes on any number of processes.

        The batches are fixed and only dealt out, and their results are put back in order before any sum.
        """
        team, size = self.team, self.settings.micro_batch
        starts = range(0, min(map(len, rows.values())), size)
        before = self._parameters()
        with self.scorer.evaluating():
            own = [self._score_batch(rows, slice(start, start + size)) for start in starts[team.rank :: team.size]]
        if changed := next(filter(None, team.gather(list(differences(before, self._parameters())))), None):
            raise RunFailure(f"The task's forward changes its {changed[0]}. Do that in after_step.")
        by_rank = team.gather([(measures, values.cpu().numpy()) for measures, values in own])
        in_order = [by_rank[index % team.size][index // team.size] for index in range(len(starts))]
        if len(kinds := {(measures, len(values) > len(measures)) for measures, values in in_order}) > 1:
            given = " and ".join(f"{measures}{' with weights' * weighted}" for measures, weighted in sorted(kinds))
            raise RunFailure(f"The task gave {given} in validation. Give the same each time.")
        if not in_order:
            return RowValues({"loss": np.empty(0)}, None)
        return RowValues.of(in_order[0][0], np.concatenate([values for _, values in in_order], 1, dtype=float))

    @cached_property
    def _buffers(self) -> Buffers:
        return Buffers(self.scorer.task)

    def _parameters(self) -> dict[str, str]:
        return {name: quick_hash(weight) for name, weight in self.scorer.task.named_parameters()}

    def _score_batch(self, rows: Rows, part: slice) -> tuple[tuple[str, ...], torch.Tensor]:
        device = self.scorer.device
        batch = on_device({name: array[part] for name, array in rows.items()}, self.form, device)
        size = min(map(len, batch.values()))
        state = seeded_state(self.settings.seed, (Purpose.VALIDATION, part.start), device)
        with self._buffers.kept(), drawing_from(state, device), refusing_collectives(), in_users_code():
            scored = Scored(self.scorer(batch), size, self.weighted)
            return scored.measures, scored.values()


def _scores(rows: RowValues) -> dict[str, float]:
    return {"states": len(rows)} | rows.means()
