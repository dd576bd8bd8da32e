"""Scores each model that `effect` compares, and pairs its losses with the parent's, sample by sample."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from cm6.blame.targets import Scorer, Target
from cm6.effect.verdict import judged
from cm6.report.intervals import means
from cm6.run.trainer import Trainer
from cm6.store.losses import RowValues
from cm6.types import Array, Report

Scored = dict[str, Any]  # the `target`'s loss, and by the name of each set, its losses and weights. It can be stored.


class Scoring:
    def __init__(self, trainer: Trainer, lists: Sequence[Array], target: Target | None) -> None:
        """`lists` are the samples that the branch excludes, and then those of each placebo."""
        self._trainer, self._lists, self._target = trainer, lists, target
        self._scorer = Scorer(trainer, [])

    def of_the_parent(self) -> Scored:
        """The model must have its weights, as for the next method."""
        return self._scored(range(len(self._lists)))

    def of_run(self, number: int) -> Scored:
        """0 is the branch."""
        return self._scored({0, number})

    def _scored(self, lists: Sequence[int] | set[int]) -> Scored:
        curriculum, validator = self._trainer.context.curriculum, self._trainer.validator
        sets = {"validation": curriculum.held_out()[0]}
        sets |= {
            f"list {at}": curriculum.rows(self._lists[at], np.zeros(len(self._lists[at]), np.uint16))
            for at in sorted(lists)
        }
        scored: Scored = {
            name: torch.tensor(np.array(validator.score_rows(rows).recorded())) for name, rows in sets.items()
        }
        return scored | {"target": self._scorer.loss(self._target) if self._target else None}

    def report(self, parent: Scored, runs: Sequence[Scored], names: Sequence[str], parent_name: str) -> Report:
        groups, changed = self._trainer.context.curriculum.groups, []
        for number, (name, run) in enumerate(zip(names, runs, strict=True)):
            changes: Report = {"run": name}
            for title, at in (("withheld", 0), ("own", number)):
                changes[title] = _change(parent[f"list {at}"], run[f"list {at}"], groups(self._lists[at]))
            validation = parent["validation"], run["validation"], np.arange(parent["validation"].shape[1])
            changed.append(changes | {"validation": _change(*validation)})
        target = None
        if self._target:
            ours, *others = (_finite(run["target"] - parent["target"]) for run in runs)
            target = {"about": self._target.about.rstrip(","), "is_validation": self._target.is_validation}
            target |= {"loss_before": parent["target"], "change": ours, "placebo_changes": others}
        return changed[0] | {"parent": parent_name, "placebos": changed[1:]} | judged(changed, self._lists, target)


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _change(stored_before: torch.Tensor, stored_after: torch.Tensor, groups: Array) -> Report | None:
    """None if there are no samples, or if the rerun has diverged."""
    before, after = (RowValues.of(("loss",), one.numpy()) for one in (stored_before, stored_after))
    if not (counted := before.counted & after.counted).any() or not np.isfinite(after.values["loss"][counted]).all():
        return None
    before, groups = before[counted], groups[counted]
    change = means({"loss": after.values["loss"][counted] - before.values["loss"]}, groups, before.weights, fewest=2)
    return {
        "states": len(before),
        "groups": len(np.unique(groups)),
        "loss_before": before.means()["loss"],
        "mean_change": change["loss"],
        "interval": change["loss_interval"],
    }
