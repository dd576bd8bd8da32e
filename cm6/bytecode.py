"""What a user's functions name, and which of those names they read."""

import dis
import re
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from itertools import groupby, pairwise
from types import CodeType, FunctionType

from cm6.users_code import is_users

# Methods of lists, meters, progress bars and trackers, which take a value and give none back.
_WRITING = re.compile(r"append|extend|add|update|write|log|set_|clear|reset|flush|close|refresh")
_NOT_TRAINING = "__init__", "report", "show"


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        yield from nested_code(inner) if isinstance(inner, CodeType) else ()


@lru_cache(4096)
def _words_of(code: CodeType) -> set[str]:
    words = (word for inner in nested_code(code) for word in (*inner.co_names, *inner.co_consts))
    return {word for word in words if isinstance(word, str)} | set(code.co_freevars)


def names_in(function: FunctionType) -> set[str]:
    """Its attributes, globals and the variables of its closure, and its strings, which `getattr` may take."""
    return set(_words_of(function.__code__))


def names_read(function: FunctionType) -> set[str]:
    return {name for code in nested_code(function.__code__) for name in _read_by(code)}


@lru_cache(4096)
def _read_by(code: CodeType) -> set[str]:
    """Not those that it only assigns, adds to or appends to, nor those whose old value it has just replaced.

    In `self.a.b += 1` and in `self.a.append(1)`, what loads `a` begins where what writes begins. A call counts
    as writing only if its result goes unheeded, unlike that of `self.a.log()` in a sum.
    """
    instructions = list(dis.get_instructions(code))
    unheeded = {_start(one) for one, following in pairwise(instructions) if following.opname == "POP_TOP"}
    calls = {_start(one) for one in instructions if _is_writing_method(one)} & unheeded
    written = (calls | {_start(one) for one in instructions if one.opname.startswith("STORE")}) - {(None, None)}
    written |= {_start(one) for one in _running_values(instructions)}
    read, loaded, replaced, may_have_jumped = set(), set(), set(), False
    for one, following in pairwise(instructions):
        may_have_jumped |= "JUMP" in one.opname or one.opname == "FOR_ITER"
        if one.opname == "STORE_ATTR" and not (may_have_jumped or one.argval in loaded):
            replaced.add(one.argval)
        if one.opname.startswith("LOAD") and "FAST" not in one.opname and isinstance(one.argval, str):
            loaded.add(one.argval)
            if not (_start(one) in written or one.argval in replaced or following.opname.endswith("_NONE")):
                read.add(one.argval)
    return read


def _running_values(instructions: list[dis.Instruction]) -> Iterator[dis.Instruction]:
    """The loads that feed only themselves, as in `self.best = min(self.best, loss)`."""
    for _, line in groupby(instructions, lambda one: _start(one)[0]):
        own = list(line)
        stores, calls = ([one for one in own if one.opname.startswith(kind)] for kind in ("STORE", "CALL"))
        if len(stores) == len(calls) == 1 and own[0].argval in ("min", "max"):
            yield from (one for one in own if one.opname.startswith("LOAD") and one.argval == stores[0].argval)


def _is_writing_method(instruction: dis.Instruction) -> bool:
    is_method = instruction.opname == "LOAD_METHOD" or (
        instruction.opname == "LOAD_ATTR" and "|" in instruction.argrepr
    )
    return is_method and bool(_WRITING.match(instruction.argval))


def _start(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    return (at.lineno, at.col_offset) if (at := instruction.positions) else (None, None)


def users_classes(holders: Iterable[object]) -> list[type]:
    kinds = dict.fromkeys(one for kind in dict.fromkeys(map(type, holders)) for one in kind.__mro__)
    return list(filter(is_users, kinds))


def methods_of(holders: Iterable[object]) -> list[tuple[str, FunctionType]]:
    """Of the user's own classes, each with its name. A decorator is looked through."""
    found = []
    for name, one in (item for kind in users_classes(holders) for item in vars(kind).items()):
        while hasattr(one, "__wrapped__") or isinstance(one, property):
            one = one.fget if isinstance(one, property) else one.__wrapped__
        found += [(name, one)] if isinstance(one, FunctionType) else []
    return found


def names_in_methods(holders: Collection[object], first: Iterable[str]) -> set[str]:
    """Those names, what the methods of those names name, and so on."""
    methods, named, before = methods_of(holders), set(first), 0
    while len(named) > before:
        before = len(named)
        named = named.union(*(names_in(one) for name, one in methods if name in named and name != "__init__"))
    return named


def training_methods(holders: Collection[object]) -> list[FunctionType]:
    """All but `__init__`, `report` and `show`, and the helpers that only those two call."""
    methods = [(name, one) for name, one in methods_of(holders) if name not in _NOT_TRAINING]
    for_people = names_in_methods(holders, _NOT_TRAINING[1:]) - {"forward", "augment"}
    used = names_in_methods(holders, {name for name, _ in methods} - for_people)
    return [one for name, one in methods if name in used]
