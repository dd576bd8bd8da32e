"""Finds the random generators that a dataset holds itself, as an albumentations pipeline does, and seeds them."""

import functools
import itertools
import random
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from cm6.bytecode import nested_code
from cm6.users_code import is_users

Generator = np.random.Generator | np.random.RandomState | random.Random | torch.Generator

_GLOBAL = random.seed.__self__, np.random.rand.__self__, torch.default_generator  # type: ignore[attr-defined]
_MOST_OBJECTS = 10_000
_MOST_ENTRIES = 64  # of one container. The rest of a longer one is taken for data.
_STRIDE = 0x9E3779B97F4A7C15  # between the seeds of two generators


def own_generators(*holders: object) -> list[Generator]:
    """Those that can be reached from the holders, nearest first. The global generators are not among them."""
    found: list[Generator] = []
    seen: dict[int, object] = {id(one): one for one in _GLOBAL}
    waiting = deque(holders)
    while waiting and len(seen) < _MOST_OBJECTS:
        one = waiting.popleft()
        if id(one) in seen or isinstance(one, random.SystemRandom):
            continue
        seen[id(one)] = one
        if isinstance(one, Generator):
            found.append(one)
        else:
            waiting.extend(_held_by(one))
    return found


def _held_by(one: Any) -> Iterable[object]:
    """A library's objects are looked into, but its classes and globals are not: their generators aren't the data's."""
    if isinstance(one, functools.partial):
        return one.func, one.args, one.keywords
    if isinstance(one, FunctionType):
        return _read_by(one)
    if isinstance(one, MethodType):
        return one.__self__, one.__func__
    if isinstance(one, type):
        users_classes = filter(is_users, one.__mro__)
        return [value for kind in users_classes for name, value in vars(kind).items() if name != "__init__"]
    held: list[object] = []
    if isinstance(one, dict | list | tuple):
        held += itertools.islice(one.values() if isinstance(one, dict) else one, _MOST_ENTRIES)
    if hasattr(one, "__dict__") and not isinstance(one, ModuleType):
        held += *vars(one).values(), type(one)
    return held


def _read_by(function: FunctionType) -> list[object]:
    read: list[object] = [function.__defaults__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The cell is still empty.
            read.append(cell.cell_contents)
    if is_users(function):
        names = (name for code in nested_code(function.__code__) for name in code.co_names)
        read += [function.__globals__.get(name) for name in names]
    return read


def seed_generators(generators: Sequence[Generator], seed: int) -> None:
    """Seed the three global generators and these. NumPy and torch would draw the same numbers from the same 32 bits."""
    random.seed(seed)
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed)
    for generator in generators:
        seed = (seed + _STRIDE) % 2**64
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        elif isinstance(generator, np.random.RandomState):
            generator.seed(seed >> 32)
        elif isinstance(generator, random.Random):
            generator.seed(seed)
        else:
            generator.manual_seed(seed)


@contextmanager
def kept_states(generators: Sequence[Generator]) -> Iterator[None]:
    """Leave these generators as they were, since the script may use them too."""
    with ExitStack() as undo:
        for generator in generators:
            if isinstance(generator, np.random.Generator):
                undo.callback(setattr, generator.bit_generator, "state", generator.bit_generator.state)
            elif isinstance(generator, random.Random):
                undo.callback(generator.setstate, generator.getstate())
            else:
                undo.callback(generator.set_state, generator.get_state())  # type: ignore[arg-type]
        yield
