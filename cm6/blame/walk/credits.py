"""Adds up what the walk credits each token with: for each entry of the schedule, and for the tokens of text."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from cm6.blame.walk.curvature import Change
from cm6.errors import RunFailure
from cm6.feed.prefetch import Batch
from cm6.run.context import RunContext
from cm6.types import Array

MOST_TOKENS = 20_000_000  # whose forecasts are kept. Past that, the states that have mattered least so far lose theirs.


@dataclass(frozen=True)
class _LaneChanges:
    """Of a lane's rows, without its padding."""

    ids: Array
    tokens: Array  # the change of each one's losses, times their shares
    weights: Array  # each one's Σ weight
    rounding: Array  # of each one's change, at least


def _lane_changes(batch: Batch, change: Change, index: int) -> _LaneChanges | None:
    before, after = change.before[index], change.after[index]
    if not (before and after):
        return None
    shares, ids = before.shares(batch.step_rows, None), batch.fed.ids[index][batch.fed.given[index]]
    tokens = torch.where(shares == 0, 0, (after.objective - before.objective).detach() * shares)
    weights = np.ones(len(ids)) if before.row_weights is None else before.row_weights.cpu().numpy()
    sizes = torch.where(shares == 0, 0, (before.objective.detach() * shares).abs()).view(len(ids), -1).sum(1)
    by_row = ids, tokens.view(len(ids), -1).cpu().numpy(), weights, torch.finfo(tokens.dtype).eps * sizes.cpu().numpy()
    return _LaneChanges(*(array[ids >= 0] for array in by_row))


def _without_rounding(rows: Array, rounding: Array, change: Change) -> Array:
    """A huge loss, such as an outlier's, rounds its own change away. It gets what the others leave of the step's."""
    is_lost = rounding > np.maximum(np.abs(rows) / 100, np.median(np.abs(rows)))
    if not (change.slope and 0 < is_lost.sum() < len(rows) / 2):
        return rows
    shares = np.where(is_lost, rounding, 0)
    return rows + (change.slope() - rows.sum()) * shares / shares.sum()


@dataclass(frozen=True)
class Credits:
    context: RunContext
    steps: range
    by_entry: Array  # of those steps
    by_token: dict[int, Array]  # for each target of a state, over all its showings

    @classmethod
    def none(cls, context: RunContext, steps: range) -> Self:
        entries = context.plan.cursor(steps[-1]) - context.plan.cursor(steps[0] - 1)
        return cls(context, steps, np.zeros(entries), {})

    def add(self, batch: Batch, change: Change, factor: float) -> None:
        """A token gets the change of its loss, times its share of the step and this factor. Every process calls it."""
        own = [_lane_changes(batch, change, index) for index in range(len(batch.rows))]
        lanes = [lane for lane in self.context.world.by_lane(own) if lane]
        ids, weights = np.concatenate([lane.ids for lane in lanes]), np.concatenate([lane.weights for lane in lanes])
        if not (total_weight := weights.sum(dtype=float)):
            return
        scale = len(ids) / total_weight  # as the step divides its gradient by a row's mean weight
        rows = scale * np.concatenate([lane.tokens.sum(1, dtype=float) for lane in lanes])
        rows = factor * _without_rounding(rows, scale * np.concatenate([lane.rounding for lane in lanes]), change)
        if not np.isfinite(rows).all():
            raise RunFailure(
                f"The losses of step {batch.step:,} are not finite near the run's weights, so blame can't walk back "
                f"through it. Give --from-step {batch.step + 1}."
            )
        # Without a row of more than the mean weight, the others count for more.
        rows += rows.sum() * (1 / len(ids) - weights / total_weight)
        self._add_rows(batch.step, ids, rows)
        if self.context.curriculum.manifest.rows.block_size:
            self._add_tokens(ids, [factor * scale * row for lane in lanes for row in lane.tokens])

    def _add_rows(self, step: int, ids: Array, values: Array) -> None:
        """A state that the step has twice gets both values at its first entry."""
        plan = self.context.plan
        entries = np.arange(plan.cursor(step - 1), plan.cursor(step))
        states, firsts = np.unique(self.context.curriculum.schedule["record"][entries], return_index=True)
        np.add.at(self.by_entry, entries[firsts[states.searchsorted(ids)]] - plan.cursor(self.steps[0] - 1), values)

    def _add_tokens(self, ids: Array, rows: list[Array]) -> None:
        kept, width = self.by_token, self.context.curriculum.manifest.rows.inputs
        for state, row in zip(ids.tolist(), rows, strict=True):
            if len(row) == width:  # A task may give one loss for a whole row.
                kept[state] = (kept.get(state, 0) + row).astype(np.float32)
        if len(kept) * width > MOST_TOKENS:
            for state in sorted(kept, key=lambda state: (abs(kept[state].sum()), state))[: len(kept) // 2]:
                del kept[state]

    def by_state(self, from_step: int) -> Array:
        """What each state gets from that step on. One that wasn't fed has 0."""
        plan, curriculum = self.context.plan, self.context.curriculum
        entries = np.arange(plan.cursor(from_step - 1), plan.cursor(self.steps[-1]))
        return np.bincount(curriculum.schedule["record"][entries], self.by_entry[-len(entries) :], curriculum.states)

    def stored(self) -> dict[str, Any]:
        arrays = {"entries": self.by_entry, "states": list(self.by_token), "tokens": list(self.by_token.values())}
        return {name: torch.from_numpy(np.array(array)) for name, array in arrays.items()}

    def with_stored(self, stored: dict[str, Any]) -> Self:
        entries, states, tokens = (stored[name].numpy().copy() for name in ("entries", "states", "tokens"))
        return replace(self, by_entry=entries, by_token=dict(zip(states.tolist(), tokens, strict=True)))
