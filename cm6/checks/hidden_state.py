"""Finds changing state that is no part of the step. Each process would have its own, and no checkpoint holds it."""

import dis
import itertools
import logging
import operator
import random
import sys
import time
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from cm6.step.optimizer_state import saves_otherwise
from cm6.store.nested import quick_hash
from cm6.users_code import is_users, nested_code

Fingerprints = dict[str, str]  # by what a message calls each thing

_TORCHS_OWN = set(vars(nn.Module()))
_SAVED = "state", "param_groups", "defaults", "_opt_called"  # of an optimizer. The last is for schedulers' warnings.
_NOT_THE_TASKS = (nn.Module, Optimizer, LRScheduler, type, ModuleType, logging.Logger)
_NAMESPACES = SimpleNamespace, Namespace
_MODE, _BUFFERS, _GLOBAL, _CLASS = "training or requires_grad", "list of buffers", "global ", "class attribute "
_DEEPEST = 3  # level of containers and objects that is looked into
_LARGEST = 1024  # container or array outside the task. A larger one is taken for data.

_WRITTEN = "the number "
_STARTED = 3600  # seconds ago, at most. A clock's reading from since then differs at every launch, and means nothing.


def fingerprints(task: nn.Module, optimizers: Iterable[Optimizer] = (), but: Iterable[Tensor] = ()) -> Fingerprints:
    """Of the plain values that they hold: in attributes, their classes and their own module. `but` may change."""
    things: dict[str, Any] = {}
    for prefix, module in task.named_modules():
        weights = dict(module.named_parameters(recurse=False))
        buffers = dict(module.named_buffers(recurse=False, remove_duplicate=False))
        own: dict[str, Any] = {name: one.detach() for name, one in (weights | buffers).items() if not is_lazy(one)}
        own |= {name: value for name, value in vars(module).items() if not _is_torchs(name)}
        own[_MODE] = [module.training, *(weight.requires_grad for weight in weights.values())]
        own[_BUFFERS] = " ".join(sorted(buffers))
        things |= {f"{prefix}.{name} ({type(module).__name__})".lstrip("."): value for name, value in own.items()}
    for number, optimizer in enumerate(optimizers := list(optimizers)):
        own = {name: value for name, value in vars(optimizer).items() if name not in _SAVED}
        if saves_otherwise(optimizer):
            weights_in_order = (weight for group in optimizer.param_groups for weight in group["params"])
            own["state"] = [optimizer.state.get(weight) for weight in weights_in_order]
        things |= {f"{name} {_owner(number, optimizer)}": value for name, value in own.items()}
    things |= _outside([*task.modules(), *optimizers])
    free = {tensor.data_ptr() for tensor in but if not isinstance(tensor, DTensor)}
    return {name: quick_hash(state) for name, one in things.items() if (state := list(_states(one, _DEEPEST, free)))}


def _is_torchs(attribute: str) -> bool:
    return attribute in _TORCHS_OWN or attribute.startswith("__composable_api")  # The second is where FSDP works.


def _owner(number: int, optimizer: Optimizer) -> str:
    return f"(optimizer {number}, {type(optimizer).__name__})"


def _outside(holders: list[Any]) -> dict[str, Any]:
    """Of the task's own class, and of the others that are no library's."""
    classes = {one for holder in holders for one in type(holder).__mro__ if is_users(one)} | {type(holders[0])}
    spaces = {f"{_CLASS}{one.__name__}.": vars(one) for one in classes}
    homes = sorted({one.__module__ for one in classes if not one.__module__.startswith("cm6.")})
    modules = (getattr(sys.modules.get(home), "__dict__", {}) for home in homes)
    spaces[_GLOBAL] = {name: one for module in modules for name, one in module.items()}
    named = ((prefix + name, value) for prefix, space in spaces.items() for name, value in space.items())
    return dict(part for name, value in named if not name.endswith("__") for part in parts_of(name, value))


def parts_of(name: str, value: Any, depth: int = _DEEPEST) -> Iterator[tuple[str, Any]]:
    """Each item has a name of its own, so that a list which is only appended to, as a log is, doesn't change."""
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in itertools.islice(items, _LARGEST if depth else 0):
            yield from parts_of(f"{name}[{key!r}]", item, depth - 1)
    elif isinstance(value, Tensor | np.ndarray):
        if not (isinstance(value, Tensor) and is_lazy(value)) and np.prod(value.shape) <= _LARGEST:
            yield name, value
    elif not hasattr(value, "__dict__") or isinstance(value, random.Random):
        yield from [] if isinstance(value, deque) else [(name, value)]
    elif isinstance(value, _NAMESPACES) or (is_users(type(value)) and not isinstance(value, _NOT_THE_TASKS)):
        yield from parts_of(name, vars(value), depth)


def _states(value: Any, depth: int, free: Container[int] = ()) -> Iterator[Any]:
    if isinstance(value, DTensor):  # `forward` gets only a copy of it.
        return
    if isinstance(value, Tensor):
        shared = value.layout == torch.strided and value.data_ptr() in free
        if not (shared or value.requires_grad):  # The second is a weight, or was just computed from one.
            yield value.to("cpu", copy=True).to_dense()  # Once NumPy has seen a tensor, it can't be resized.
    elif isinstance(value, np.ndarray):
        yield value.tobytes()
    elif isinstance(value, bool | int | float | str | np.number):
        yield value
    elif isinstance(value, itertools.count):
        yield repr(value)
    elif isinstance(value, Iterator) and hasattr(value, "__length_hint__"):
        yield operator.length_hint(value)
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


class Watch:
    """Follows a launch's fingerprints. A value may appear, as a table does at its first use, but not change."""

    def __init__(self, first: Fingerprints, optimizers: Iterable[Optimizer] = ()) -> None:
        self._first = self._last = first
        saving = (pair for pair in enumerate(optimizers) if saves_otherwise(pair[1]))
        self._may_save_them = tuple(_owner(*pair) for pair in saving)

    def restored(self, now: Fingerprints) -> None:
        self._last = now

    def complaint(self, now: Fingerprints, excused: Callable[[str], bool] = lambda _: False) -> str | None:
        before, self._last = self._last, now
        changed = [name for name in before if now.get(name) != before[name] and not name.endswith(self._may_save_them)]
        if not (changed := [name for name in changed if not excused(name)]):
            return None
        more = f" and {len(changed) - 1} more" if changed[1:] else ""
        return (
            f"The task changes its {changed[0]}{more} as it runs, and no checkpoint would hold that change, so a "
            "resume would not be exact. Keep state in buffers that __init__ makes or in an optimizer's state, change "
            "frozen weights in after_step, and draw random numbers from the global generators. To log, append to a "
            "global list."
        )

    def gained(self) -> Fingerprints:
        """What a new launch wouldn't hold by itself, but for the later items of logs."""
        new = {name: value for name, value in self._last.items() if self._first.get(name) != value}
        return {name: value for name, value in new.items() if not (is_outside(name) and "[" in name)}


def is_outside(name: str) -> bool:
    return name.startswith((_GLOBAL, _CLASS))


def settles_at_first_use(name: str) -> bool:
    """A lazy layer learns its sizes, a table is made, a part is put in eval mode, or a message is printed once."""
    return is_outside(name) or any(sign in name for sign in ("(Lazy", f"{_MODE} (", f"{_BUFFERS} ("))


def constants(holders: list[Any], tensors: bool = True) -> Fingerprints:
    """The numbers in the user's methods and in what those name. One step can't show a change to one that acts later."""
    classes = {one for holder in holders for one in type(holder).__mro__ if is_users(one)}
    codes = [(kind, code) for kind in classes for code in _code_of(kind)]
    literals = {one for _, code in codes for one in code.co_consts if isinstance(one, str)}
    words = literals.union(*(code.co_names for _, code in codes)) - set(_SAVED)

    spaces = {f"class attribute {kind.__name__}.": vars(kind) for kind in classes}
    for number, holder in enumerate(one for one in holders if type(one) in classes):
        spaces[f"{type(holder).__name__}{f'#{number}' if number else ''}."] = vars(holder)
    values = {prefix + name: space[name] for prefix, space in spaces.items() for name in words & set(space)}
    written: Fingerprints = {}
    for kind, code in codes:
        home = getattr(sys.modules.get(kind.__module__), "__dict__", {})
        read = {one.argval for one in dis.get_instructions(code) if one.opname == "LOAD_GLOBAL"} & set(home)
        values |= {f"global {name}": home[name] for name in read if not isinstance(home[name], list)}  # no logs
        numbers = (one for one in code.co_consts if type(one) in (int, float))
        written |= {f"{_WRITTEN}{number} in {code.co_qualname}": "" for number in numbers}
    parts = (part for name, value in values.items() for part in parts_of(name, value))
    found = ((name, value) for name, value in parts if tensors or not isinstance(value, Tensor))
    return written | {name: quick_hash(value) for name, value in found if _is_number(value) and _is_read(name, words)}


def changed_constants(then: Fingerprints, now: Fingerprints) -> list[str]:
    """A value may come or go with an edit, but a number that is written in the code changes by going."""
    return [name for name in then if now.get(name, None if name.startswith(_WRITTEN) else then[name]) != then[name]]


def _code_of(kind: type) -> Iterator[CodeType]:
    """What __init__ does shows in the attributes, or is replaced by the checkpoint."""
    methods = (one for name, one in vars(kind).items() if isinstance(one, FunctionType) and name != "__init__")
    return (code for method in methods for code in nested_code(method.__code__))


def _is_number(value: Any) -> bool:
    if isinstance(value, float):
        return not any(value > 100 and 0 <= clock - value < _STARTED for clock in (time.time(), time.monotonic()))
    is_table = isinstance(value, Tensor) and not (value.requires_grad or isinstance(value, DTensor))
    return is_table or isinstance(value, int | np.number | np.ndarray)


def _is_read(name: str, words: set[Any]) -> bool:
    """Of a script's arguments, only those that the task's code names."""
    return all(key.partition("']")[0] in words for key in name.split("['")[1:])
