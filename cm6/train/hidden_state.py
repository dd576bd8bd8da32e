"""Finds changing state that is no part of the step. Each process would have its own, and no checkpoint holds it."""

import logging
import random
import sys
from collections import deque
from collections.abc import Container, Iterable, Iterator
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
_MODE, _BUFFERS = "training or requires_grad", "list of buffers"
_DEEPEST = 3  # level of containers and objects that is looked into


def fingerprints(task: nn.Module, but: Iterable[Tensor] = ()) -> Fingerprints:
    """Of its tensors, modes and attributes, and the generators beside its class. `but` is those that may change."""
    things: dict[str, Any] = {}
    for prefix, module in task.named_modules():
        weights = dict(module.named_parameters(recurse=False))
        buffers = dict(module.named_buffers(recurse=False, remove_duplicate=False))
        own: dict[str, Any] = {name: one.detach() for name, one in (weights | buffers).items() if not is_lazy(one)}
        own |= {name: value for name, value in vars(module).items() if name not in _TORCHS_OWN}
        own[_MODE] = [module.training, *(weight.requires_grad for weight in weights.values())]
        own[_BUFFERS] = " ".join(sorted(buffers))
        things |= {f"{prefix}.{name} ({type(module).__name__})".lstrip("."): value for name, value in own.items()}
    beside = getattr(sys.modules.get(type(task).__module__), "__dict__", {})
    things |= {f"global {name}": value for name, value in beside.items() if isinstance(value, _GENERATORS)}
    free = {tensor.data_ptr() for tensor in but}
    states = {name: list(_states(value, _DEEPEST, free)) for name, value in things.items()}
    return {name: content_hash(state) for name, state in states.items() if state}


def settles_at_first_use(name: str) -> bool:
    """A lazy layer learns its sizes from the first batch, a table is made, or `forward` puts a part in eval mode."""
    return any(sign in name for sign in ("(Lazy", f"{_MODE} (", f"{_BUFFERS} ("))


def _states(value: Any, depth: int, free: Container[int] = ()) -> Iterator[Any]:
    if isinstance(value, Tensor):
        shared = value.layout == torch.strided and value.data_ptr() in free
        if not (shared or value.requires_grad):  # The second is a weight, or was just computed from one.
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
            yield from _states(item, depth - 1, free)
    elif depth and hasattr(value, "__dict__") and not isinstance(value, _NOT_THE_TASKS):
        yield from _states(vars(value), depth, free)


def complaint(before: Fingerprints, after: Fingerprints) -> str | None:
    """What is new in `after`, such as a table made on first use, is no change."""
    changed = [name for name in before if after.get(name) != before[name]]
    if not changed:
        return None
    more = f" and {len(changed) - 1} more" if changed[1:] else ""
    return (
        f"The task changes its {changed[0]}{more} as it runs, so the run could not be exact. Keep state in buffers "
        "that __init__ makes, change frozen weights in after_step, and draw from the global generators."
    )
