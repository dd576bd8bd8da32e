"""Scores the task without training it: on the validation set, and on the curriculum's probes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from cm6.config.settings import TrainSettings
from cm6.data.curriculum import Curriculum
from cm6.distributed.buffers import Buffers
from cm6.distributed.guard import refusing_collectives
from cm6.distributed.world import World
from cm6.errors import RunFailure
from cm6.feed.loader import Loader
from cm6.hardware.randomness import Purpose, drawing_from, seeded_state
from cm6.step.forward import TaskRunner
from cm6.step.losses import BatchLosses
from cm6.store.dashboard import Scores
from cm6.store.identity import differences
from cm6.store.losses import RowValues
from cm6.types import Rows

_PROBED_STATES = 512


@dataclass(frozen=True)
class Validator:
    runner: TaskRunner
    loader: Loader
    settings: TrainSettings  # for its seed and its micro-batch
    world: World
    weighted: bool = False

    def validate(self, curriculum: Curriculum) -> Scores:
        rows, parts = curriculum.held_out()
        if not (found := self.score_rows(rows)):
            return {}
        parts = {"all": np.ones(len(found), bool)} | parts
        return {name: _scores(found[part]) for name, part in parts.items() if found.counted[part].any()}

    def probe(self, curriculum: Curriculum) -> Scores:
        """Any tie is right, so the loss is that of all of a state's ties together, and a metric is their best."""
        scores, targets = {}, self.loader.form.targets
        for name, probe in curriculum.probes(_PROBED_STATES).items():
            found, starts = self.score_rows(probe.rows), np.cumsum(probe.ties) - probe.ties
            values = {measure: np.fmax.reduceat(row, starts) for measure, row in found.values.items()}
            values["loss"] = -np.logaddexp.reduceat(-targets * found.values["loss"], starts) / targets
            weights = None if found.weights is None else np.minimum.reduceat(found.weights, starts)
            if (states := RowValues(values, weights)).counted.any():
                scores[name] = _scores(states)
        return scores

    def score_rows(self, rows: Rows) -> RowValues:
        """Each row's loss and metrics, with the same bytes on any number of processes.

        The batches are fixed and only dealt out, and their results are put back in order before any sum.
        """
        world, size = self.world, self.settings.micro_batch
        count, before = min(map(len, rows.values())), self.runner.checksums()
        starts = range(0, count, size)
        mine = list(starts[world.rank :: world.size])
        if self.runner.sharding and len(mine) < len(starts[:: world.size]):  # The others need its shards.
            mine.append(0)
        jobs = ({name: array[start : start + size] for name, array in rows.items()} for start in mine)
        with self.loader.batches(jobs) as batches, self.runner.evaluating():
            own = [self._score_batch(next(batches), start, min(size, count - start)) for start in mine]
        if changed := next(filter(None, world.gather(list(differences(before, self.runner.checksums())))), None):
            raise RunFailure(f"The task's forward changes its {changed[0]}. Make that change in after_step.")
        by_rank = world.gather([(measures, values.cpu().numpy()) for measures, values in own])
        in_order = [by_rank[index % world.size][index // world.size] for index in range(len(starts))]
        if len(kinds := {(measures, len(values) > len(measures)) for measures, values in in_order}) > 1:
            given = " and ".join(f"{measures}{' with weights' * weighted}" for measures, weighted in sorted(kinds))
            raise RunFailure(f"The task gave {given} in validation. Return the same metrics each time.")
        if not in_order:
            return RowValues({"loss": np.empty(0)}, None)
        return RowValues.of(in_order[0][0], np.concatenate([values for _, values in in_order], 1, dtype=float))

    @cached_property
    def _buffers(self) -> Buffers:
        return Buffers(self.runner.task)

    def tell(self, step: int, scores: dict[str, float]) -> None:
        """Call the task's `report`, and let it change nothing."""
        before = self.runner.checksums()
        with self.runner.evaluating(), self._occasion(Purpose.REPORT, step), refusing_collectives():
            self.runner.task.report(step, scores)
        if changed := list(differences(before, self.runner.checksums())):
            raise RunFailure(f"The task's report changes its {changed[0]}. Make that change in after_step.")

    def _score_batch(self, batch: Any, start: int, size: int) -> tuple[tuple[str, ...], torch.Tensor]:
        with self._occasion(Purpose.VALIDATION, start):
            scored = BatchLosses(self.runner(batch), size, self.weighted)
            return scored.measures, scored.values()

    @contextmanager
    def _occasion(self, purpose: Purpose, number: int) -> Iterator[None]:
        state = seeded_state(self.settings.seed, (purpose, number), device := self.runner.device)
        with self._buffers.kept(), drawing_from(state, device), self.runner.outside_a_step():
            yield


def _scores(rows: RowValues) -> dict[str, float]:
    return {"states": len(rows)} | rows.means()
