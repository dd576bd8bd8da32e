"""Undoes what a rehearsal does to a task's Python values, so that its logs hold only real steps."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager, suppress
from types import CellType
from typing import Any

from torch import nn

from cm6.bytecode import names_in, names_read, training_methods
from cm6.users_code import is_users

_TORCHS_OWN = set(vars(nn.Module()))
_LARGEST = 100_000  # container that is copied. A larger one is taken for data.
_DEEPEST = 3


@contextmanager
def kept_values(task: nn.Module, only_logs: bool = False) -> Iterator[None]:
    """Of its attributes and of the variables that its methods name. `only_logs` spares what training reads."""
    modules = [module for module in task.modules() if is_users(type(module))]
    methods = training_methods(modules)
    spared = _TORCHS_OWN.union(*map(names_read, methods) if only_logs else ())
    named = set().union(*map(names_in, methods)) - spared
    with ExitStack() as undo:
        for module in modules:
            _keep_names(vars(module), named, undo.callback)
        for method in methods:
            _keep_names(method.__globals__, names_in(method) - spared, undo.callback)
            for name, cell in zip(method.__code__.co_freevars, method.__closure__ or (), strict=True):
                if name not in spared:
                    _keep_cell(cell, undo.callback)
        yield


def _keep_names(space: MutableMapping[str, Any], names: set[str], later: Callable[..., Any]) -> None:
    def put_back(before: dict[str, Any]) -> None:
        for name in names & set(space) - set(before):
            del space[name]
        space.update(before)

    later(put_back, before := {name: space[name] for name in names & set(space)})
    for value in before.values():
        _keep_contents(value, later)


def _keep_cell(cell: CellType, later: Callable[..., Any]) -> None:
    with suppress(ValueError):  # It is still empty.
        later(setattr, cell, "cell_contents", cell.cell_contents)
        _keep_contents(cell.cell_contents, later)


def _keep_contents(value: Any, later: Callable[..., Any], depth: int = _DEEPEST) -> None:
    if is_users(type(value)) and hasattr(value, "__dict__") and not isinstance(value, nn.Module):  # such as a meter
        value = vars(value)
    if not (depth and isinstance(value, list | deque | set | dict) and len(value) <= _LARGEST):
        return

    def put_back(before: Any) -> None:
        value.clear()
        value.extend(before) if isinstance(value, list | deque) else value.update(before)

    later(put_back, copy.copy(value))
    for item in value.values() if isinstance(value, dict) else ():
        _keep_contents(item, later, depth - 1)
