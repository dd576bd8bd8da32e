"""The strategy of `train.shard`: each process holds a shard of every weight, and adds up that shard's gradients."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from cm6.distributed.fsdp import ShardedModel


class FullySharded:
    def __init__(
        self,
        module: nn.Module,
        parameters: Sequence[nn.Parameter],
        total_weight: nn.Parameter,
        sharding: ShardedModel,
        lanes: range,
        keep_in_step: Callable[[], None],
    ) -> None:
        """The other processes need this one's shards even when its lane has no rows. `keep_in_step` serves them."""
        self.group, self.parameters = sharding.group, parameters
        self._module, self._total_weight, self._sharding = module, total_weight, sharding
        self._lanes, self._keep_in_step = lanes, keep_in_step

    def begin_lane(self, lane: int, has_rows: bool) -> None:
        if lane == self._lanes[0]:
            self._sharding.begin(list(self.parameters), self._total_weight)
        self._sharding.begin_lane(has_rows)
        if not has_rows:
            self._keep_in_step()

    def forward(self, lane: int, batch: Any, rows: int) -> Any:
        return self._module.forward(batch, rows)

    def end_lane(self, lane: int) -> list[bool]:
        return self._sharding.end_lane(lane == self._lanes[-1])

    def finish(self, used: Sequence[int]) -> None:
        pass
