"""Finds state that a task changes as it runs. Each process would have its own, and no checkpoint could hold it."""

import logging
import random
import sys
from collections import deque
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from cm6.store.checkpoint import content_hash

Fingerprints = dict[str, str]  # by what a message calls each thing

_TORCHS_OWN = set(vars(nn.Module()))
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_NOT_THE_TASKS = (nn.Module, type, ModuleType, logging.Logger)
_DEEPEST = 3  # level of containers and objects that is looked into


def fingerprints(task: nn.Module, trained_too: bool = False) -> Fingerprints:
    """Of its buffers, frozen weights, attributes, and the generators among them and beside its class."""
    things: dict[str, Any] = {}
    for prefix, module in task.named_modules():
        tensors = {
            name: weight
            for name, weight in module.named_parameters(recurse=False)
            if trained_too or not weight.requires_grad
        }
        tensors |= dict(module.named_buffers(recurse=False))
        own = {name: tensor.detach() for name, tensor in tensors.items() if not is_lazy(tensor)}
        own |= {name: value for name, value in vars(module).items() if name not in _TORCHS_OWN}
        things |= {f"{prefix}.{name} ({type(module).__name__})".lstrip("."): value for name, value in own.items()}
    beside = getattr(sys.modules.get(type(task).__module__), "__dict__", {})
    things |= {f"global {name}": value for name, value in beside.items() if isinstance(value, _GENERATORS)}
    states = {name: list(_states(value, _DEEPEST)) for name, value in things.items()}
    return {name: content_hash(state) for name, state in states.items() if state}


def _states(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, Tensor):
        if not value.requires_grad:  # Otherwise it is a weight, or was just computed from one.
            yield value.cpu().to_dense()
    elif isinstance(value, np.ndarray):
        yield value.tobytes()
    elif isinstance(value, bool | int | float | str | np.number):
        yield value
    elif isinstance(value, torch.Generator):
        yield value.get_state()
    elif isinstance(value, random.Random):
        yield value.getstate()
    elif isinstance(value, np.random.Generator):
        yield from _states(value.bit_generator.state, _DEEPEST)
    elif isinstance(value, np.random.RandomState):
        yield from _states(value.get_state(), _DEEPEST)
    elif isinstance(value, dict | list | tuple | deque) and depth:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _states(item, depth - 1)
    elif depth and hasattr(value, "__dict__") and not isinstance(value, _NOT_THE_TASKS):
        yield from _states(vars(value), depth)


def complaint(before: Fingerprints, after: Fingerprints) -> str | None:
    """What is new in `after`, such as a table made on first use, is no change."""
    changed = [name for name in before if after.get(name) != before[name]]
    if not changed:
        return None
    remedy = "Keep only parameters as state, and draw from torch's, NumPy's or Python's global generator"
    if "Norm" in changed[0]:
        remedy = "Use GroupNorm or LayerNorm, or track_running_stats=False, or keep the layer in eval mode"
    more = f" and {len(changed) - 1} more" if changed[1:] else ""
    return f"The task changes its {changed[0]}{more} as it runs, so the run could not be exact. {remedy}."
