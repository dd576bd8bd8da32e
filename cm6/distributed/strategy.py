"""What the backward pass asks of a way to add up the lanes' gradients, such as DDP or FSDP."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch.distributed as dist
from torch import nn


class Strategy(Protocol):
    """For each of this process's lanes in turn: `begin_lane`, `forward`, the lane's backward pass, and `end_lane`."""

    @property
    def group(self) -> dist.ProcessGroup | None:
        """Over which the gradients travel."""

    @property
    def parameters(self) -> Sequence[nn.Parameter]:
        """The task's trained ones. After `finish`, each one's `.grad` is the sum over all lanes of the step."""

    def begin_lane(self, lane: int, has_rows: bool) -> None: ...

    def forward(self, lane: int, batch: Any, rows: int) -> Any:
        """Call the training forward pass, through whatever must wrap it."""

    def end_lane(self, lane: int) -> list[bool]:
        """Return which of the `parameters` the lane has used. Flags for other sums of the strategy's may follow."""

    def finish(self, used: Sequence[int]) -> None:
        """After the last lane, with the flags that any lane of the step has set."""
