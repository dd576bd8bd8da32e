"""Checks what a task returns for a batch, and reduces it to numbers for each row."""

import re
from functools import cache
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cm6.errors import UserError
from cm6.task import Losses

_RESERVED = ("loss", "states", "gradient_norm", "learning_rate")


class BatchLosses:
    """A task's answer for so many rows, once its shapes are checked. Nothing here reads a value.

    Each tensor has one value for each row, or two dimensions. A small model feels every operation here.
    """

    def __init__(self, answer: Any, rows: int, weighted: bool = False) -> None:
        """With `weighted`, an answer that has no weights gets 1 for each target."""
        losses = answer if isinstance(answer, Losses) else Losses(answer)
        self.is_by_row = not (isinstance(losses.loss, Tensor) and losses.loss.ndim == 0)
        if not self.is_by_row:
            losses = _spread_over(rows, losses)
        self.outputs = losses.outputs
        self._loss = _by_row("loss", losses.loss, rows)
        self.objective = self._loss if losses.objective is None else _by_row("objective", losses.objective, rows)
        self._metrics = {name: _by_row(f"metric {name}", value, rows) for name, value in losses.metrics.items()}
        self._may_have_gaps = {name for name, value in losses.metrics.items() if value.is_floating_point()}
        self.measures = _measures(*self._metrics)
        self._weights = torch.ones_like(self._loss) if weighted and losses.weights is None else None
        if losses.weights is not None:
            self._weights = _by_row("weights", losses.weights, rows)
            if (shape := np.shape(losses.weights)) != losses.loss.shape:
                raise UserError(
                    f"The task's weights have the shape {tuple(shape)} and its loss "
                    f"{tuple(losses.loss.shape)}. Give each loss a weight, such as with expand_as."
                )
            if self._weights.requires_grad:
                raise UserError("The task's weights have a gradient, which cm6 can't follow. Detach them.")
        self.row_weights = self._weights if self._weights is None or self._weights.ndim == 1 else self._weights.sum(1)

    def values(self) -> Tensor:
        """Each measure's mean for each row, and last, if there are weights, each row's Σ weight."""
        means = [self._mean(self._loss.detach()), *map(self._metric_mean, self._metrics)]
        return torch.stack(means if self.row_weights is None else [*means, self.row_weights])

    def _metric_mean(self, name: str) -> Tensor:
        """Over the row's targets that have the metric. It is NaN if none has."""
        value = self._metrics[name].detach()
        if value.ndim == 1 or name not in self._may_have_gaps:
            return self._mean(value)
        gaps = value.isnan()
        with_zeros = self._mean(value.masked_fill(gaps, 0))
        return torch.where(gaps.any(1), with_zeros / self._mean((~gaps).float()), with_zeros)

    def _mean(self, value: Tensor) -> Tensor:
        if value.ndim == 1:
            return value
        if self._weights is None or self.row_weights is None or self._weights.shape != value.shape:
            return value.mean(1)
        return torch.where(self._weights == 0, 0, value * self._weights).sum(1) / self.row_weights

    def totals(self) -> Tensor:
        """The batch's Σ weight·loss and its Σ weight, in float64."""
        weights = torch.ones_like(self._loss) if self._weights is None else self._weights
        weighted = torch.where(weights == 0, 0, self._loss.detach().double() * weights)
        return torch.stack([weighted.sum(), weights.double().sum()])

    def share_of_the_step(self, step_rows: int, marks: Tensor | None) -> Tensor:
        """The quantity that `backward` differentiates."""
        shares = self.shares(step_rows, marks)
        return torch.where(shares == 0, 0, self.objective.detach() * shares).sum()

    def backward(self, step_rows: int, marks: Tensor | None = None) -> None:
        if self.objective.requires_grad:
            self.objective.backward(self.shares(step_rows, marks))

    def shares(self, step_rows: int, marks: Tensor | None) -> Tensor:
        """Of the objective's values in the step. `marks` are 0 for padding.

        With weights, they are yet to be divided by a row's mean Σ weight.
        """
        objective = self.objective
        if self._weights is not None and self._weights.shape == objective.shape:
            shares = self._weights / step_rows
        else:
            shares = torch.full_like(objective, 1 / (objective.numel() // len(objective) * step_rows))
            if self.row_weights is not None:
                shares = _times_rows(shares, self.row_weights)
        return shares if marks is None else _times_rows(shares, marks)


def _spread_over(rows: int, losses: Losses) -> Losses:
    """One mean for the batch, as if each row had it, with an equal share of the batch's weight."""

    def for_each(value: Any) -> Any:
        return value.expand(rows) if isinstance(value, Tensor) and value.ndim == 0 else value

    count = losses.weights
    if count is not None and np.ndim(count):
        raise UserError("The task's loss is one number, so its weights must be one too: the count of its targets.")
    if isinstance(count, Real):
        count = torch.full((), float(count), device=losses.loss.device)
    weights = None if count is None else for_each(count / rows)
    metrics = {name: for_each(value) for name, value in losses.metrics.items()}
    return Losses(for_each(losses.loss), weights, for_each(losses.objective), metrics, losses.outputs)


def _times_rows(values: Tensor, factors: Tensor) -> Tensor:
    return values * (factors if values.ndim == 1 else factors[:, None])


@cache
def _measures(*metrics: str) -> tuple[str, ...]:
    for name in metrics:
        require_name(name, "A metric")
    return "loss", *metrics


def require_name(name: Any, what: str) -> None:
    """It becomes part of a tag in TensorBoard."""
    if name in _RESERVED or not re.fullmatch(r"\w+", str(name)):
        raise UserError(f"{what} can't be named {name!r}. Use one word, other than {', '.join(_RESERVED)}.")


def _by_row(what: str, value: Any, rows: int) -> Tensor:
    if not isinstance(value, Tensor):
        raise UserError(f"The task's {what} is of the type {type(value).__name__}. Return a tensor, or cm6.Losses.")
    if value.shape[:1] != (rows,) or value.numel() == 0:
        raise UserError(
            f"The task's {what} has the shape {tuple(value.shape)} for a batch of {rows} samples. Its first dimension "
            'must be the batch, as with reduction="none", and a collate function must not drop samples.'
        )
    return (value if value.ndim == 1 else value.reshape(rows, -1).squeeze(1)).float()
