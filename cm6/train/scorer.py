"""Runs a task in the run's precision, and reduces what it returns to numbers for each row."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from cm6.errors import UserError
from cm6.task import Losses, Task

_RESERVED = ("loss", "states", "gradient_norm", "learning_rate")


class Scorer(nn.Module):
    """The one module that is compiled."""

    def __init__(self, task: Task, device: torch.device, bf16: bool) -> None:
        super().__init__()
        self.task, self._device_type, self._bf16 = task, device.type, bf16

    def forward(self, batch: dict[str, Tensor]) -> Any:
        if not self._bf16:
            return self.task(batch)
        with torch.autocast(self._device_type, torch.bfloat16):
            return self.task(batch)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Each part then goes back to its own mode, since a task may keep a frozen one in eval mode."""
        modes = [(module, module.training) for module in self.modules()]
        self.eval()
        with torch.no_grad():
            yield
        self.train()  # A module may do more in `train` than set its flag.
        for module, training in modes:
            module.training = training


class Scored:
    """A task's answer for so many rows, once its shapes are checked. Nothing here reads a value.

    In a tensor's name, B is the rows and Y the values of one row.
    """

    def __init__(self, answer: Any, rows: int, weighted: bool = False) -> None:
        """With `weighted`, an answer that has no weights gets 1 for each target."""
        losses = answer if isinstance(answer, Losses) else Losses(answer)
        self._loss = _by_row("loss", losses.loss, rows)
        self.objective = self._loss if losses.objective is None else _by_row("objective", losses.objective, rows)
        self._metrics = {name: _by_row(f"metric {name}", value, rows) for name, value in losses.metrics.items()}
        for name in self._metrics:
            if name in _RESERVED or not re.fullmatch(r"\w+", str(name)):
                raise UserError(f"A metric can't be named {name!r}. Use one word, other than {', '.join(_RESERVED)}.")
        self._weights_BY = torch.ones_like(self._loss) if weighted and losses.weights is None else None
        if losses.weights is not None:
            self._weights_BY = _by_row("weights", losses.weights, rows).detach()
            if losses.weights.shape != losses.loss.shape:
                raise UserError(
                    f"The task's weights have the shape {tuple(losses.weights.shape)} and its loss "
                    f"{tuple(losses.loss.shape)}. Give each loss a weight, such as with expand_as."
                )
        self.row_weights = None if self._weights_BY is None else self._weights_BY.sum(1)

    @property
    def measures(self) -> tuple[str, ...]:
        return "loss", *self._metrics

    def values(self) -> list[Tensor]:
        """Each row's mean of each measure, and last, if there are weights, its Σ weight."""
        means = [self._mean(value.detach()) for value in (self._loss, *self._metrics.values())]
        return means if self.row_weights is None else [*means, self.row_weights]

    def _mean(self, value_BY: Tensor) -> Tensor:
        if value_BY.shape[1] == 1:
            return value_BY[:, 0]
        if self._weights_BY is None or self.row_weights is None or self._weights_BY.shape != value_BY.shape:
            return value_BY.mean(1)
        return torch.where(self._weights_BY == 0, 0, value_BY * self._weights_BY).sum(1) / self.row_weights

    def shares(self, fed_B: Tensor, step_rows: int) -> Tensor:
        """What each value of the objective counts for. With weights, the step's sum is yet to be divided by theirs."""
        if self._weights_BY is not None and self._weights_BY.shape == self.objective.shape:
            return self._weights_BY * (fed_B[:, None] / step_rows)
        row_B = fed_B if self.row_weights is None else fed_B * self.row_weights
        return row_B[:, None].expand_as(self.objective) * (1 / (self.objective.shape[1] * step_rows))


def _by_row(what: str, value: Any, rows: int) -> Tensor:
    if not isinstance(value, Tensor):
        raise UserError(f"The task's {what} is of the type {type(value).__name__}. Return a tensor, or cm6.Losses.")
    if value.shape[:1] != (rows,) or value.numel() == 0:
        raise UserError(
            f"The task's {what} has the shape {tuple(value.shape)} for a batch of {rows} rows. "
            'It needs the rows first, as from reduction="none".'
        )
    return value.reshape(rows, -1).float()
