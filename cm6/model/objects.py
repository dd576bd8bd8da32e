"""A task's attributes that have a `state_dict` and are no modules, such as an EMA or a ReduceLROnPlateau."""

from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor

from cm6.bytecode import names_in_methods
from cm6.distributed.dtensors import sharded_like
from cm6.errors import UserError
from cm6.store.nested import leaves, with_leaves
from cm6.task import HOOKS, Task


def objects_of(task: Task, but: Container[int] = ()) -> dict[str, Any]:
    """Those that the task's hooks name, and so may change. `but` has the ids of some that are saved elsewhere."""
    found = {
        f"{prefix}.{name}".lstrip("."): value
        for prefix, module in task.named_modules()
        for name, value in vars(module).items()
        if hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict") and id(value) not in but
    }
    named = names_in_methods(list(task.modules()), HOOKS) if found else set()
    return {name: value for name, value in found.items() if name.rpartition(".")[2] in named}


def move_objects(objects: Mapping[str, Any], device: torch.device) -> None:
    """Moving the task has left their tensors behind."""
    for one in objects.values():
        if device.type != "cpu" and hasattr(one, "to"):
            one.to(device)


def load_objects(objects: Mapping[str, Any], saved: Mapping[str, Any], device: torch.device) -> None:
    """Each tensor goes where the one that it replaces is, or else to the device."""
    for name, state in saved.items():
        if name not in objects:
            raise UserError(f"it holds the state of the task's {name}, whose code must have changed")
        live = dict(leaves(objects[name].state_dict()))
        objects[name].load_state_dict(with_leaves(state, lambda key, leaf: _placed(leaf, live.get(key), device)))  # noqa: B023


def _placed(saved: Any, live: Any, device: torch.device) -> Any:
    if not isinstance(saved, Tensor):
        return saved
    return sharded_like(live, saved).to(live.device if isinstance(live, Tensor) else device, copy=True)
