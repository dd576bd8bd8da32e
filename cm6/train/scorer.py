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
    """The one module that is compiled and that DDP wraps."""

    def __init__(self, task: Task, device: torch.device, bf16: bool) -> None:
        super().__init__()
        self.task, self._device_type, self._bf16 = task, device.type, bf16

    def forward(self, batch: dict[str, Tensor]) -> Any:
        with torch.autocast(self._device_type, torch.bfloat16, enabled=self._bf16):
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
    """A task's answer for so many rows, once its shapes are checked. Nothing here reads a value."""

    def __init__(self, answer: Any, rows: int) -> None:
        losses = answer if isinstance(answer, Losses) else Losses(answer)
        self._loss = _by_row("loss", losses.loss, rows)
        self._objective = self._loss if losses.objective is None else _by_row("objective", losses.objective, rows)
        self._metrics = {name: _by_row(f"metric {name}", value, rows) for name, value in losses.metrics.items()}
        for name in self._metrics:
            if name in _RESERVED or not re.fullmatch(r"\w+", str(name)):
                raise UserError(f"A metric can't be named {name!r}. Use one word, other than {', '.join(_RESERVED)}.")
        self._shares = None
        if losses.weights is not None:
            weights = _by_row("weights", losses.weights, rows).detach()
            if losses.weights.shape != losses.loss.shape or losses.loss.ndim == 1:
                raise UserError(
                    f"The task's weights have the shape {tuple(losses.weights.shape)} and its loss "
                    f"{tuple(losses.loss.shape)}. Both need a value for each row and target."
                )
            self._shares = weights / weights.sum(1, keepdim=True).clamp(min=torch.finfo(weights.dtype).tiny)

    @property
    def measures(self) -> tuple[str, ...]:
        return "loss", *self._metrics

    def values(self) -> Tensor:
        """By measure and row."""
        return torch.stack([self._mean(value.detach()) for value in (self._loss, *self._metrics.values())])

    def _mean(self, value_BY: Tensor) -> Tensor:
        if self._shares is None or self._shares.shape != value_BY.shape:
            return value_BY.mean(1) if value_BY.shape[1] > 1 else value_BY[:, 0]
        return torch.where(self._shares == 0, 0, value_BY * self._shares).sum(1)

    def objective(self, real_B: Tensor, step_rows: int) -> tuple[Tensor, Tensor]:
        """What to minimize, and the weight of each of its values. The step's real rows all count alike."""
        objective_BY = self._objective
        if self._shares is not None and self._shares.shape == objective_BY.shape:
            return objective_BY, self._shares * (real_B[:, None] / step_rows)
        return objective_BY, real_B[:, None].expand_as(objective_BY) * (1 / (objective_BY.shape[1] * step_rows))


def _by_row(what: str, value: Any, rows: int) -> Tensor:
    if not isinstance(value, Tensor):
        raise UserError(f"The task's {what} is of the type {type(value).__name__}. Return a tensor, or cm6.Losses.")
    if value.shape[:1] != (rows,) or value.numel() == 0:
        raise UserError(
            f"The task's {what} has the shape {tuple(value.shape)} for a batch of {rows} rows. "
            'It needs the rows first, as from reduction="none".'
        )
    return value.reshape(rows, -1).float()
