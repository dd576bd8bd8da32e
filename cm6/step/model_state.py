"""What a step changes: parameters, buffers, optimizers, schedulers, the task's objects and the lanes' states."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch.distributed.tensor import DTensor

from cm6.distributed.buffers import Buffers, can_be_written
from cm6.distributed.dtensors import checksums, own_rows
from cm6.distributed.fsdp import ShardedModel
from cm6.distributed.world import World
from cm6.hardware.randomness import RandomState
from cm6.model.building import load_tensors
from cm6.model.objects import load_objects, move_objects, objects_of
from cm6.step.forward import TaskRunner
from cm6.step.lanes import LaneStates
from cm6.step.optim.optimizer_set import OptimizerSet
from cm6.store.checkpoint import ModelParts, TaskState
from cm6.store.nested import leaves, snapshot, with_leaves
from cm6.task import Task, stored_state, ties

# All that steers a step beside the weights and the optimizers' state: that, each group's options, and each scheduler's.
Controls = tuple[TaskState, list[dict[str, Any]], list[dict[str, Any]]]

_LEAST_APART = 1 << 22  # frozen weights that are worth a file of their own


@dataclass
class ModelState:
    task: Task
    buffers: Buffers
    optimizers: OptimizerSet
    lane_states: LaneStates
    objects: dict[str, Any]
    device: torch.device
    sharding: ShardedModel | None
    runs_tasks_code: bool  # Has it optimizers or hooks of its own? They may change frozen weights, and its `TaskState`.
    coasts: bool = False  # Does momentum move it in a step with no samples? So it did in a run from before cm6 0.4.

    @classmethod
    def of(
        cls, runner: TaskRunner, buffers: Buffers, optimizers: OptimizerSet, lanes: LaneStates, runs_tasks_code: bool
    ) -> Self:
        saved = *optimizers.by_name.values(), *optimizers.schedulers.by_name.values()
        objects = objects_of(runner.task, but=set(map(id, saved)))
        objects |= {name: one for name, one in optimizers.wrapped().items() if one not in objects.values()}
        move_objects(objects, runner.device)
        return cls(runner.task, buffers, optimizers, lanes, objects, runner.device, runner.sharding, runs_tasks_code)

    def live(self) -> ModelParts:
        """All that is the same on every process. The tensors are the live ones, and may be shards."""
        optimizer, schedulers = self.optimizers.state()
        model, buffers = stored_state(self.task), self.buffers.beyond_state_dict()
        parts: ModelParts = {"model": model, "buffers": buffers, "optimizer": optimizer, "schedulers": schedulers}
        if self.runs_tasks_code:
            parts["task_state"] = self.task_state()
        return parts

    def task_state(self) -> TaskState:
        return {
            "frozen": [name for name, weight in self.task.named_parameters() if not weight.requires_grad],
            "in_eval_mode": [name for name, module in self.task.named_modules() if not module.training],
            "groups": self.optimizers.groups(),
            "objects": {name: one.state_dict() for name, one in self.objects.items()},
        }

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
        if self.runs_tasks_code or sum(weights[name].numel() for name in frozen) < _LEAST_APART:
            return []
        return [f"model.{name}" for name in frozen]

    def restore(self, parts: ModelParts, random_states: Sequence[RandomState]) -> None:
        """`random_states` are those of all lanes."""
        load_tensors(self.task, parts["model"])
        self.buffers.restore(parts["model"] | (parts["buffers"] or {}))
        self._restore_the_rest(parts, random_states)

    def _restore_the_rest(self, parts: ModelParts, random_states: Sequence[RandomState]) -> None:
        if task_state := parts.get("task_state"):
            self.restore_task_state(task_state)
        self.optimizers.restore(parts["optimizer"], parts["schedulers"])
        self.lane_states.restore(random_states)

    def restore_task_state(self, saved: TaskState) -> None:
        frozen, in_eval_mode = set(saved["frozen"]), set(saved["in_eval_mode"])
        for name, weight in self.task.named_parameters():
            weight.requires_grad_(name not in frozen)
        for name, module in self.task.named_modules():
            module.training = name not in in_eval_mode
        self.optimizers.restore_groups(saved["groups"])
        load_objects(self.objects, saved["objects"], self.device)

    def checksums(self) -> dict[str, int]:
        """Of the bits of each parameter and of each object's tensors, as far as this process holds them."""
        states = {name: one.state_dict() for name, one in self.objects.items()}
        named = dict(self.task.named_parameters()) | {name: one for name, one in leaves(states) if torch.is_tensor(one)}
        return dict(zip(named, checksums(list(named.values()), self.device).tolist(), strict=True))

    def controls(self) -> Controls:
        """Its tensors are the live ones."""
        options = [_options(group) for one in self.optimizers.by_name.values() for group in one.param_groups]
        schedulers = [one.state_dict() for one in self.optimizers.schedulers.by_name.values()]
        return with_leaves((self.task_state(), options, schedulers), lambda _, leaf: leaf)

    def controls_differ_from(self, before: Controls) -> bool:
        def plain(controls: Controls) -> list[str]:
            return [f"{name} {leaf!r}" for name, leaf in leaves(controls) if not torch.is_tensor(leaf)]

        return plain(before) != plain(self.controls())

    def restore_controls(self, controls: Controls) -> None:
        task_state, options, schedulers = controls
        self.restore_task_state(task_state)
        groups = (group for one in self.optimizers.by_name.values() for group in one.param_groups)
        for group, saved in zip(groups, options, strict=True):
            group.update(saved)
        for scheduler, saved in zip(self.optimizers.schedulers.by_name.values(), schedulers, strict=True):
            scheduler.load_state_dict(saved)

    def way_back(self, world: World) -> Callable[[], None]:
        """A function that restores the present state, as often as it is called. The weights wait on the host."""
        live, lanes = self.live(), snapshot(self.lane_states.of_all_lanes(world))
        tensors = {name: snapshot(own_rows(one)) for name, one in live["model"].items()}
        buffers = snapshot(self.buffers.named())
        rest = with_leaves(live | {"model": {}, "buffers": {}}, lambda _, leaf: _copied(leaf))

        def go_back() -> None:
            for name, tensor in stored_state(self.task).items():
                if name in tensors and can_be_written(own_rows(tensor)):
                    own_rows(tensor).copy_(tensors[name])
            self.buffers.restore(buffers)
            self._restore_the_rest(with_leaves(rest, lambda _, leaf: _copied(leaf)), lanes)

        return go_back


def _copied(leaf: Any) -> Any:
    return leaf.detach().clone() if isinstance(leaf, DTensor) else snapshot(leaf)


def _options(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params"}
