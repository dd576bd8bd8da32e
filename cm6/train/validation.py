"""Scores the task without training it: on the validation set, and on the curriculum's probes."""

from dataclasses import dataclass

import numpy as np
import torch

from cm6.data.curriculum import Curriculum
from cm6.errors import RunFailure
from cm6.store.dashboard import Scores
from cm6.train.prefetch import on_device
from cm6.train.randomness import Purpose, drawing_from, seeded_state
from cm6.train.scorer import Scored, Scorer
from cm6.train.tasks import in_users_code
from cm6.train.team import Team
from cm6.types import Array, Rows


@dataclass(frozen=True)
class Validator:
    scorer: Scorer
    curriculum: Curriculum
    micro_batch: int
    seed: int
    device: torch.device
    team: Team

    def validate(self) -> Scores:
        values = self.score_rows(self.curriculum.validation())
        parts = {"all": np.ones(len(values["loss"]), bool)} | self.curriculum.validation_parts() if values else {}
        return {
            name: _means({measure: row[part] for measure, row in values.items()})
            for name, part in parts.items()
            if part.any()
        }

    def probe(self) -> Scores:
        """Any tie is right, so the loss is that of all of a state's ties together, and a metric is their best."""
        scores, targets = {}, self.curriculum.manifest.rows.targets
        for name, probe in self.curriculum.probes().items():
            values, starts = self.score_rows(probe.rows), np.cumsum(probe.ties) - probe.ties
            together = -np.logaddexp.reduceat(-targets * values.pop("loss"), starts) / targets
            best = {metric: np.maximum.reduceat(row, starts) for metric, row in values.items()}
            scores[name] = _means({"loss": together} | best)
        return scores

    def score_rows(self, rows: Rows) -> dict[str, Array]:
        """Each row's loss and metrics, with the same bytes on any number of processes.

        The batches are fixed and only dealt out, and their results are put back in order before any sum.
        """
        team, size, results = self.team, self.micro_batch, []
        starts = range(0, min(map(len, rows.values())), size)
        with self.scorer.evaluating():
            for start in starts[team.rank :: team.size]:
                part = {name: array[start : start + size] for name, array in rows.items()}
                batch = on_device(part, self.curriculum.manifest.rows, self.device)
                state = seeded_state(self.seed, (Purpose.VALIDATION, start), self.device)
                with drawing_from(state, self.device), in_users_code():
                    scored = Scored(self.scorer(batch), min(map(len, part.values())))
                results.append((scored.measures, scored.values()))
        by_rank = team.gather([(measures, values.cpu().numpy()) for measures, values in results])
        in_order = [by_rank[index % team.size][index // team.size] for index in range(len(starts))]
        if len(names := {measures for measures, _ in in_order}) > 1:
            raise RunFailure(f"The task gave {' and '.join(map(str, names))} in validation. Give the same each time.")
        if not in_order:
            return {}
        return dict(zip(names.pop(), np.concatenate([values for _, values in in_order], 1, dtype=float), strict=True))


def _means(values: dict[str, Array]) -> dict[str, float]:
    return {"states": len(values["loss"])} | {name: float(row.mean()) for name, row in values.items()}
