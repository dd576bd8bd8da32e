"""The numbers that a user's code is given or has written in it. One step can't show a change to one that acts later."""

import dis
import sys
import time
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import numpy as np
from torch import Tensor

from cm6.store.checkpoint import quick_hash
from cm6.train.hidden_state import Fingerprints, is_users, parts_of

_WRITTEN = "the number "
_SAVED = {"state", "param_groups"}  # of an optimizer
_STARTED = 3600  # seconds ago, at most. A clock's reading from since then differs at every launch, and means nothing.


def constants(holders: list[Any], tensors: bool = True) -> Fingerprints:
    """Those in the user's methods, and in the attributes and globals that those methods name."""
    classes = {one for holder in holders for one in type(holder).__mro__ if is_users(one)}
    codes = [(kind, code) for kind in classes for code in _code_of(kind)]
    literals = {one for _, code in codes for one in code.co_consts if isinstance(one, str)}
    words = literals.union(*(code.co_names for _, code in codes)) - _SAVED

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
    return (code for method in methods for code in _nested(method.__code__))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        yield from _nested(inner) if isinstance(inner, CodeType) else ()


def _is_number(value: Any) -> bool:
    if isinstance(value, float):
        return not any(value > 100 and 0 <= clock - value < _STARTED for clock in (time.time(), time.monotonic()))
    return isinstance(value, int | np.number | np.ndarray) or (isinstance(value, Tensor) and not value.requires_grad)


def _is_read(name: str, words: set[Any]) -> bool:
    """Of a script's arguments, only those that the task's code names."""
    return all(key.partition("']")[0] in words for key in name.split("['")[1:])
