"""Turns the outcomes of some steps into what the record keeps. Only this waits for the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch

from cm6.data.plan import EMPTY, WITHHELD
from cm6.errors import DIAGNOSE, RunFailure
from cm6.run.context import RunContext
from cm6.step.train_step import Outcome
from cm6.store.losses import RowValues
from cm6.types import Array


@dataclass(frozen=True)
class Taken:
    """Some consecutive steps of all processes. The entries are in the order of the schedule."""

    digests: Array  # by step and lane
    steps: Array  # of each entry
    ids: Array
    ties: Array
    values: RowValues  # as `forward` gave them. Unless each row's loss is known, only a lane's mean is meaningful
    recorded: RowValues  # as the files hold them


def taken_in(outcomes: Sequence[Outcome], first_step: int, context: RunContext, knows_rows: bool) -> Taken:
    """Every process calls it."""
    spans, fed = context.plan.spans(range(first_step, first_step + len(outcomes))), iter(outcomes)
    in_order = [_in_order(list(islice(fed, len(steps))), np.array(steps), context) for steps in spans]
    digests, steps, ids, ties, columns = zip(*in_order, strict=True)
    joined_ids = np.concatenate(ids)
    values = RowValues.of(context.traits.measures, np.where(joined_ids == WITHHELD, np.nan, np.concatenate(columns, 1)))
    recorded = values if knows_rows else values.unknown()
    return Taken(np.concatenate(digests), np.concatenate(steps), joined_ids, np.concatenate(ties), values, recorded)


def _in_order(outcomes: Sequence[Outcome], steps: Array, context: RunContext) -> tuple[Array, ...]:
    """For the steps of one span: their digests, and each entry's step, id, tie and values."""
    entries, places = context.plan.entries(steps), context.world.places(context.settings.lanes)
    by_rank = zip(*context.world.gather(_by_place(outcomes, context.traits.columns)), strict=True)
    digests, *by_place = (np.concatenate(parts, axis=-2).take(places, -2) for parts in by_rank)
    filled = entries != EMPTY
    order = entries[filled].argsort(kind="stable")
    return digests[..., 0], steps.repeat(filled.sum((1, 2))), *(part[..., filled][..., order] for part in by_place)


def _by_place(outcomes: Sequence[Outcome], columns: int) -> tuple[Array, ...]:
    """The digests, ids, ties and values. The last three axes of each are the step, the lane and the place in it."""
    given = np.stack([one.fed.given & (one.values is not None) for one in outcomes])
    values = np.full((columns, *given.shape), np.nan, np.float32)
    if known := [outcome.values for outcome in outcomes if outcome.values is not None]:
        values[:, given] = torch.cat(known, 1).cpu().numpy()
    digests = np.array([outcome.fed.digests for outcome in outcomes])[..., None]
    return digests, np.stack([one.fed.ids for one in outcomes]), np.stack([one.fed.ties for one in outcomes]), values


def other_means(outcomes: Sequence[Outcome], context: RunContext) -> list[dict[str, float]]:
    """For each step, the means of the losses other than `forward`, and of their metrics. Every process calls it."""
    if not any(outcome.other_losses for outcome in outcomes):
        return [{} for _ in outcomes]
    own = [
        {
            name: [(lane.measures, lane.values.cpu().numpy()) for lane in lanes]
            for name, lanes in one.other_losses.items()
        }
        for one in outcomes
    ]
    found: list[dict[str, float]] = []
    for by_rank in zip(*context.world.gather(own), strict=True):
        found.append({})
        for name in by_rank[0]:
            lanes = [lane for losses in by_rank for lane in losses[name]]
            if len({measures for measures, _ in lanes}) > 1:
                raise RunFailure(f"The task's {name} gave different metrics in one step. Return the same each time.")
            if lanes:
                means = RowValues.of(lanes[0][0], np.concatenate([values for _, values in lanes], 1)).means()
                found[-1] |= {name if key == "loss" else f"{name}_{key}": mean for key, mean in means.items()}
    return found


def require_finite(taken: Taken, outcomes: Sequence[Outcome], norms: list[float], knows_rows: bool) -> None:
    """The earliest step is named, and in it the likeliest cause first."""
    ids, rows, places = taken.ids, taken.values, taken.steps - taken.steps[0]
    fed = ids != WITHHELD
    wrong = {f"{name} is not finite": np.isinf(column) & rows.counted for name, column in rows.values.items()}
    wrong["loss is not finite"] |= np.isnan(rows.values["loss"]) & rows.counted  # A metric is NaN where it is missing.
    if rows.weights is not None:
        wrong = {
            "weight of a sample is negative or not finite": ~np.isfinite(rows.weights) | (rows.weights < 0)
        } | wrong
    ran_forward = np.array([outcome.values is not None for outcome in outcomes])[places]
    wrong = {what: at & ran_forward for what, at in wrong.items()}
    wrong["gradient is not finite"] = ~np.isfinite(norms)[places]
    if firsts := {what: taken.steps[at & fed][0] for what, at in wrong.items() if (at & fed).any()}:
        what = min(firsts, key=firsts.__getitem__)
        states = ids[(wrong[what] | (not knows_rows)) & fed & (taken.steps == firsts[what])]
        listed = ", ".join(map(str, states[:32])) + (f" and {len(states) - 32:,} more" if len(states) > 32 else "")
        raise RunFailure(
            f"The {what} at step {firsts[what]}, on samples {listed}. No checkpoint holds that step. {DIAGNOSE}"
        )
