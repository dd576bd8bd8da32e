"""What blame is asked about: a loss on some rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from cm6.errors import UserError
from cm6.feed.loader import Loader
from cm6.step.forward import TaskRunner
from cm6.step.losses import BatchLosses
from cm6.types import Rows

Score = Callable[[TaskRunner], tuple[Tensor, Tensor]]  # for each row of a batch, its Σ weight·loss and its Σ weight


@dataclass(frozen=True)
class Target:
    about: str
    batches: Callable[[], Iterator[Score]]
    count: int = 1  # of losses: one mean, or one for each row


def of_rows(loader: Loader, rows: Rows, size: int, about: str, each: bool = False) -> Target:
    if not (count := min(map(len, rows.values()))):
        raise UserError(f"There is nothing to blame in {about}. Name some samples, text or games.")

    def score(batch: Any, length: int, runner: TaskRunner) -> tuple[Tensor, Tensor]:
        return BatchLosses(runner(batch), length).sums()

    def batches() -> Iterator[Score]:
        starts = range(0, count, size)
        with loader.batches({name: array[at : at + size] for name, array in rows.items()} for at in starts) as loaded:
            yield from (partial(score, batch, min(size, count - at)) for at, batch in zip(starts, loaded, strict=True))

    return Target(about, batches, count if each else 1)
