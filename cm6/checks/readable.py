"""The values that a task's training code can read: in attributes, classes, globals, closures and generators."""

import io
import itertools
import logging
import operator
import random
from argparse import Namespace
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType, GeneratorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from tqdm import tqdm

from cm6.bytecode import names_in, names_read, training_methods, users_classes
from cm6.task import Task
from cm6.users_code import is_users

OUTSIDE = _GLOBAL, _CLASS = "global ", "class attribute "  # Such a name is of a value outside the task.
LENGTH = "[:]"  # ends the name of a list's length
LARGEST = 1024  # container that is taken apart

Parts = Iterator[tuple[str, Any]]  # plain values, tensors and arrays, each by what a message calls it

_ENGINES_OWN = {*vars(nn.Module()), "state", "param_groups", "defaults", "_opt_called"}
_ELSEWHERE = nn.Module, Optimizer, LRScheduler, type, logging.Logger, tqdm, io.IOBase  # or of no concern
_MOVES = itertools.count()
_DEEPEST = 4  # level of containers and objects that is looked into


def readable(holders: dict[str, Any], but: Sequence[object] = (), in_libraries: bool = True) -> dict[str, Any]:
    """Of these modules and optimizers, by the text that follows an attribute's name. `but` are objects to leave out."""
    functions, count = training_methods(holders.values()), -1
    while count < len(functions):  # A value may be a function or an object with methods, and those read more.
        count, scan = len(functions), _Scan(functions, but, in_libraries)
        found = dict(scan.parts(holders))
        functions = list(dict.fromkeys([*functions, *scan.functions]))
    return found


class _Scan:
    def __init__(self, functions: list[FunctionType], but: Sequence[object], in_libraries: bool) -> None:
        self.functions, self._in_libraries = list(functions), in_libraries
        self._read = set().union(*map(names_read, functions))
        self._seen = {id(one): one for one in but}

    def parts(self, holders: dict[str, Any]) -> Parts:
        unused: set[nn.Module] = set()  # such as a metric that is only updated
        for label, holder in holders.items():
            if holder in unused:
                continue
            for name, value in self._attributes(holder).items():
                if name not in _ENGINES_OWN and not name.startswith("__composable_api"):  # The second is FSDP's.
                    yield from self._of(label.format(name), value)
            if isinstance(holder, nn.Module):
                for name in ("_forward_hooks", "_forward_pre_hooks"):
                    yield from self._of(label.format("hooks"), list(vars(holder)[name].values()), with_length=False)
                for name, part in holder.named_children() if _is_all_users(type(holder)) else ():
                    if name not in self._read and not list(part.parameters()):
                        unused.update(part.modules())
        for kind in users_classes(holders.values()):
            for name in sorted(self._read & set(vars(kind))):
                if not isinstance(vars(kind)[name], FunctionType):
                    yield from self._of(f"{_CLASS}{kind.__name__}.{name}", vars(kind)[name])
        for function in list(self.functions):
            yield from self._of(function.__qualname__, function)
            for name in sorted(names_read(function) & set(function.__globals__)):
                yield from self._of(_GLOBAL + name, function.__globals__[name]) if not name.endswith("__") else ()

    def _attributes(self, holder: Any) -> dict[str, Any]:
        """A library's code may read any of its own."""
        kind = type(holder)
        if not (is_users(kind) or kind in (SimpleNamespace, Namespace, ModuleType)):
            return dict(vars(holder)) if self._in_libraries else {}
        inherited = (one for base in _bases_in_libraries(kind) for one in vars(base).values())
        read = self._read.union(*(names_in(one) for one in inherited if isinstance(one, FunctionType)))
        return {name: value for name, value in vars(holder).items() if name in read}

    def _of(self, name: str, value: Any, depth: int = _DEEPEST, with_length: bool = True) -> Parts:
        if isinstance(value, Tensor | np.ndarray | bool | int | float | str | np.number):
            yield name, value
            return
        is_fsdps = type(value).__module__.startswith(("torch.distributed", "cm6.distributed"))  # It has hooks there.
        if not depth or id(value) in self._seen or isinstance(value, _ELSEWHERE) or is_fsdps:
            return
        self._seen[id(value)] = value
        if (state := _state_of(value)) is not None:
            yield name, state
        if isinstance(value, list | deque | set) and with_length:
            yield name + LENGTH, len(value)
        items = self._items(value)
        for key, item in itertools.islice(items, LARGEST):
            yield from self._of(f"{name}[{key!r}]", item, depth - 1)
        if not name.startswith(OUTSIDE) and (rest := [item for _, item in items]):  # Outside, it is taken for data.
            yield f"{name}[{LARGEST}:]", rest

    def _items(self, value: Any) -> Iterator[tuple[Any, Any]]:
        if isinstance(value, dict):
            yield from value.items()
        elif isinstance(value, list | tuple | deque):
            yield from enumerate(value)
        elif isinstance(value, MethodType):
            yield from enumerate((value.__self__, value.__func__))
        elif isinstance(value, partial):
            yield from enumerate((value.func, *value.args, *value.keywords.values()))
        elif isinstance(value, FunctionType):
            yield from self._variables(value) if is_users(value) else ()
        elif isinstance(value, GeneratorType):
            yield from (value.gi_frame.f_locals | {"from": value.gi_yieldfrom}).items() if value.gi_frame else ()
        elif hasattr(value, "__dict__") and not (isinstance(value, ModuleType) and not is_users(value)):
            self.functions += training_methods([value])
            yield from self._attributes(value).items()

    def _variables(self, function: FunctionType) -> Iterator[tuple[Any, Any]]:
        self.functions.append(function)
        yield "defaults", function.__defaults__
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is still empty.
                yield from [(name, cell.cell_contents)] if name in names_read(function) else ()


def _bases_in_libraries(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if not (is_users(base) or base in (object, nn.Module, Task, Optimizer))]


def _is_all_users(kind: type) -> bool:
    return is_users(kind) and not _bases_in_libraries(kind)


def _state_of(value: Any) -> Any:
    """Of a random generator or an iterator, whose attributes don't show it. None for anything else."""
    if isinstance(value, torch.Generator):
        return value.get_state()
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return [np.asarray(part).tobytes() for part in value.get_state()]
    if isinstance(value, itertools.count):
        return repr(value)
    if isinstance(value, GeneratorType):
        return value.gi_frame.f_lasti if value.gi_frame else "ended"
    if isinstance(value, Iterator) and not hasattr(value, "__dict__"):
        # One that doesn't tell where it stands counts as having moved.
        return operator.length_hint(value) if hasattr(value, "__length_hint__") else f"moved {next(_MOVES)}"
    return None
