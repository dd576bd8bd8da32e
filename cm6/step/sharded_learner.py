"""The step under `train.shard`, where it differs."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from cm6.config.settings import PlannedSettings
from cm6.distributed.dtensors import exact_norm, own_rows, with_checksums
from cm6.distributed.fsdp import ShardedModel
from cm6.hardware.device import Hardware
from cm6.run.context import RunContext
from cm6.step.train_step import Learner
from cm6.store.nested import leaves
from cm6.torch_private import scale_each


class ShardedLearner(Learner):
    def __init__(self, context: RunContext, sharding: ShardedModel) -> None:
        self._sharding, self._clip_norm = sharding, context.settings.clip_norm
        self._keep_in_step: Callable[[], None] = context.preflight.keep_in_step
        sharding.narrow(context.world)
        super().__init__(context.runner, context.traits, context.settings, context.hardware, context.world)

    def _connect(self, settings: PlannedSettings, hardware: Hardware) -> None:
        self._group, self._last_lane = self._sharding.group, self._lane.forward

    def _begin_lane(self, lane: int, rows: int) -> None:
        if lane == self.lanes[0]:
            self._sharding.begin(self.update.parameters, self._lane.tally)
        self._sharding.begin_lane(bool(rows))
        if not rows:
            self._keep_in_step()

    def _end_lane(self, lane: int) -> list[bool]:
        return self._sharding.end_lane(lane == self.lanes[-1])

    def _update(self, step: int, lr_scale: float, unused: list[nn.Parameter], norm: Tensor | None = None) -> Tensor:
        gradients = [weight.grad for weight in self.update.parameters if weight.grad is not None]
        norm = exact_norm(gradients, self._sharding.group)
        if self._clip_norm:
            scale_each(list(map(own_rows, gradients)), (self._clip_norm / (norm + 1e-6)).clamp(max=1))
        super()._update(step, lr_scale, unused, norm)
        self.task.zero_grad()  # A checkpoint's copy or a validation can use the room.
        return norm

    def comparable_state(self) -> dict[str, Any]:
        return with_checksums(self.state(), self._sharding.group, self.device)

    def _copied(self, leaf: Any) -> Any:
        return self._sharding.snapshot(leaf) if isinstance(leaf, DTensor) else super()._copied(leaf)

    def _files(self) -> dict[str, str]:
        return {name: "step" for name, leaf in leaves(self.state()) if isinstance(leaf, DTensor)} | super()._files()
