"""The state that a step changes: parameters, buffers, optimizers, schedulers and the lanes' random states."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.distributed.tensor import DTensor

from cm6.distributed.buffers import Buffers
from cm6.distributed.fsdp import ShardedModel
from cm6.hardware.randomness import RandomState
from cm6.model.building import load_tensors
from cm6.step.backward import LaneRandomness
from cm6.step.optimizers import OptimizerSet
from cm6.store.checkpoint import ModelParts
from cm6.store.nested import leaves, snapshot, with_leaves
from cm6.task import Task, stored_state, ties

_LEAST_APART = 1 << 22  # frozen weights that are worth a file of their own


@dataclass(frozen=True)
class ModelState:
    task: Task
    buffers: Buffers
    optimizers: OptimizerSet
    randomness: LaneRandomness
    sharding: ShardedModel | None
    frozen_may_change: bool  # by the task's own optimizers or its `after_step`

    def live(self) -> ModelParts:
        """All that is the same on every process. The tensors are the live ones, and may be shards."""
        optimizer, schedulers = self.optimizers.state()
        model, buffers = stored_state(self.task), self.buffers.beyond_state_dict()
        return {"model": model, "buffers": buffers, "optimizer": optimizer, "schedulers": schedulers}

    def comparable(self) -> ModelParts:
        """That, in a form that hashes the same on any number of processes. Every process calls it."""
        return self.sharding.with_checksums(self.live()) if self.sharding else self.live()

    def snapshot(self) -> ModelParts:
        """A copy on the host, in which tied weights are one, with a list of what is to lie `apart`."""
        firsts = {name: first for name, first in ties(self.task).items() if name not in self.task.reloaded}
        tied = {f"model.{name}": f"model.{first}" for name, first in firsts.items()}
        live = self.live()
        copy: ModelParts = with_leaves(live, lambda name, leaf: None if name in tied else self._on_host(leaf))
        copy["model"] |= {name: copy["model"][first] for name, first in firsts.items()}
        files = {name: "step" for name, leaf in leaves(live) if isinstance(leaf, DTensor)}
        files |= dict.fromkeys(self._stored_once(), "frozen")
        if files:
            copy["apart"] = {name: (kind, tied.get(name, name)) for name, kind in files.items()}
        return copy

    def _on_host(self, leaf: Any) -> Any:
        return self.sharding.snapshot(leaf) if self.sharding and isinstance(leaf, DTensor) else snapshot(leaf)

    def _stored_once(self) -> list[str]:
        """Large weights that can't change are stored once for all checkpoints."""
        weights = dict(self.task.named_parameters(remove_duplicate=False))
        frozen = [name for name in stored_state(self.task) if name in weights and not weights[name].requires_grad]
        if self.frozen_may_change or sum(weights[name].numel() for name in frozen) < _LEAST_APART:
            return []
        return [f"model.{name}" for name in frozen]

    def restore(self, parts: ModelParts, random_states: Sequence[RandomState]) -> None:
        """`random_states` are those of all lanes."""
        load_tensors(self.task, parts["model"])
        self.buffers.restore(parts["model"] | (parts["buffers"] or {}))
        self.optimizers.restore(parts["optimizer"], parts["schedulers"])
        for state, lane in zip(self.randomness.states, self.randomness.lanes, strict=True):
            # A run that moves from the CPU to a GPU has no CUDA state to bring, and keeps the seeded one.
            state.update({name: saved for name, saved in random_states[lane].items() if saved is not None})
