"""Scores the task without training it: on the validation set, and on the curriculum's probes."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cm6.config.settings import TrainSettings
from cm6.data.curriculum import Curriculum
from cm6.distributed.buffers import Buffers
from cm6.distributed.guard import refusing_collectives
from cm6.distributed.world import ALONE, World
from cm6.errors import RunFailure, UserError
from cm6.feed.loader import Loader
from cm6.hardware.randomness import Purpose, drawing_from, seeded_state
from cm6.step.forward import TaskRunner
from cm6.step.losses import BatchLosses, require_name
from cm6.store.identity import differences
from cm6.store.losses import RowValues
from cm6.task import overrides
from cm6.types import Array, Rows, Scores

_PROBED_STATES = 512


@dataclass(frozen=True)
class _ScoredBatch:
    measures: tuple[str, ...]
    values: Tensor  # `BatchLosses.values`
    outputs: dict[str, Tensor]  # on the host
    is_by_row: bool


@dataclass(frozen=True)
class Scored:
    rows: RowValues
    batches: Array | None  # If `forward` gave one mean for each batch, the number of each row's batch
    outputs: list[dict[str, Tensor]]  # by batch


@dataclass
class Validator:
    runner: TaskRunner
    loader: Loader
    settings: TrainSettings  # for its seed and its micro-batch
    world: World
    weighted: bool = False
    reorders: bool = False  # Do a batch's losses come in another order than its rows?
    score_names: set[str] = field(default_factory=set)  # that the task's `score` has given, even as NaN
    changed_weights: list[str] = field(default_factory=list)  # that `forward` has changed while it was scored

    def validate(self, curriculum: Curriculum) -> Scores:
        rows, parts = curriculum.held_out()
        if not (whole := self.scored(rows)).rows:
            return {}
        found = {"all": whole.rows} | {name: self.part_of(whole, rows, part).rows for name, part in parts.items()}
        scores = {name: _scores(part) for name, part in found.items() if part.counted.any()}
        return scores | {"all": scores["all"] | self.of_the_whole_set(whole)} if scores else {}

    def part_of(self, whole: Scored, rows: Rows, flags: Array) -> Scored:
        """Where a row's own loss isn't known, the part is scored apart."""
        if self.reorders or whole.batches is not None:
            return self.scored({name: array[flags] for name, array in rows.items()})
        return Scored(whole.rows[flags], None, [])

    def of_the_whole_set(self, scored: Scored) -> dict[str, float]:
        """What the task's `score` makes of its outputs, without any NaN. Every process calls it."""
        if not overrides(self.runner.task, "score"):
            return {}
        outputs = {name: _joined(name, scored.outputs) for name in scored.outputs[0]}
        with self.runner.evaluating(), self._occasion(Purpose.SCORE, 0), refusing_collectives(alone=True):
            given = self.runner.task.score(outputs)
            for metric in filter(_is_of_torchmetrics, self.runner.task.modules()):
                metric.reset()  # type: ignore[operator]
        for name in given if isinstance(given, Mapping) else ():
            require_name(name, "A score")
        if not isinstance(given, Mapping) or set(given) & set(scored.rows.values):
            raise UserError("The task's score must return a dict of numbers, with other names than its metrics have.")
        if several := [name for name, value in given.items() if math.prod(np.shape(value)) != 1]:
            raise UserError(f"The task's score {several[0]} has several numbers. Return each under a name of its own.")
        self.score_names |= set(given)
        scores = self.world.gather({name: float(value) for name, value in given.items()})[0]
        return {name: value for name, value in scores.items() if math.isfinite(value)}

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
        return self.scored(rows).rows

    def scored(self, rows: Rows) -> Scored:
        """Each row's loss and metrics, with the same bytes on any number of processes.

        The batches are fixed and only dealt out, and their results are put back in order before any sum. If the task
        carries something from one batch to the next, every process takes them all.
        """
        world = ALONE if self.runner.task.carried else self.world
        size = self.loader.form.validation_batch or self.settings.micro_batch
        count, before = min(map(len, rows.values())), self.runner.checksums()
        starts, carried = range(0, count, size), dict[str, Any]()
        mine = list(starts[world.rank :: world.size])
        if self.runner.sharding and len(mine) < len(starts[:: world.size]):  # The others need its shards.
            mine.append(0)
        jobs = ({name: array[start : start + size] for name, array in rows.items()} for start in mine)
        with self.loader.batches(jobs) as batches, self.runner.evaluating():
            own = [self._score_batch(next(batches), start, min(size, count - start), carried) for start in mine]
        for changed in self.world.gather(list(differences(before, self.runner.checksums()))):
            self.changed_weights += changed
        by_rank = world.gather([replace(one, values=one.values.cpu()) for one in own])
        in_order = [by_rank[index % world.size][index // world.size] for index in range(len(starts))]
        if len(kinds := {(one.measures, len(one.values) > len(one.measures)) for one in in_order}) > 1:
            given = " and ".join(f"{measures}{' with weights' * weighted}" for measures, weighted in sorted(kinds))
            raise RunFailure(f"The task gave {given} in validation. Return the same metrics each time.")
        if not in_order:
            return Scored(RowValues({"loss": np.empty(0)}, None), None, [])
        values = RowValues.of(in_order[0].measures, np.concatenate([one.values for one in in_order], 1, dtype=float))
        is_by_row = all(one.is_by_row or one.values.shape[1] == 1 for one in in_order)
        return Scored(values, None if is_by_row else np.arange(count) // size, [one.outputs for one in in_order])

    @cached_property
    def _buffers(self) -> Buffers:
        return Buffers(self.runner.task)

    def report(self, step: int, scores: dict[str, float]) -> Any:
        """Call the task's `report`, and leave the buffers and the random states as they were."""
        with self.runner.evaluating(), self._occasion(Purpose.REPORT, step), refusing_collectives(alone=True):
            return self.runner.task.report(step, scores)

    def _score_batch(self, batch: Any, start: int, size: int, carried: dict[str, Any]) -> _ScoredBatch:
        answer = self.runner.scored(batch, partial(self._occasion, Purpose.VALIDATION, start, carried))
        losses = BatchLosses(answer, size, self.weighted)
        outputs = losses.outputs if overrides(self.runner.task, "score") else {}
        for name, output in outputs.items():
            if not (isinstance(output, Tensor) and output.shape[:1] == (size,)):
                raise UserError(f"The task's output {name} must be a tensor whose first dimension is the batch.")
        on_host = {name: output.detach().to("cpu", copy=True) for name, output in outputs.items()}
        return _ScoredBatch(losses.measures, losses.values(), on_host, losses.is_by_row)

    @contextmanager
    def _occasion(self, purpose: Purpose, number: int, carried: dict[str, Any] | None = None) -> Iterator[None]:
        state = seeded_state(self.settings.seed, (purpose, number), device := self.runner.device)
        with self._buffers.kept(), drawing_from(state, device), self.runner.outside_a_step(carried):
            yield


def _is_of_torchmetrics(module: torch.nn.Module) -> bool:
    """It would carry what it has seen into the next validation."""
    return any((kind.__module__, kind.__name__) == ("torchmetrics.metric", "Metric") for kind in type(module).__mro__)


def _joined(name: str, by_batch: list[dict[str, Tensor]]) -> Tensor:
    """bf16 becomes fp32, which NumPy has."""
    if len({outputs[name].shape[1:] if name in outputs else None for outputs in by_batch}) > 1:
        raise UserError(f"Every batch must give the output {name}, with the same shape for a sample. Pad it to one.")
    whole = torch.cat([outputs[name] for outputs in by_batch])
    return whole.float() if whole.dtype == torch.bfloat16 else whole


def _scores(rows: RowValues) -> dict[str, float]:
    return {"states": len(rows)} | rows.means()
