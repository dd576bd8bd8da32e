"""Tells a user's own code from a library's, and an error inside it from one of cm6's."""

import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import FunctionType, ModuleType

_USERS_PACKAGES = {"__main__"}  # which under `python -m cProfile`, for one, has the file of a library


class TaskError(Exception):
    """An error of the system inside a task. In cm6's own code, one would be told in a line, with no traceback."""


@contextmanager
def in_users_code() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TaskError(f"the task raised {error!r}") from error


def count_as_users(task: type) -> None:
    """The package of a task is the user's own, even if pip has installed it."""
    _USERS_PACKAGES.add(task.__module__.partition(".")[0])


def is_users(code: type | FunctionType | ModuleType) -> bool:
    module = code.__name__ if isinstance(code, ModuleType) else code.__module__ or ""
    package = module.partition(".")[0]
    if package in ("cm6", "torch"):
        return False
    if package in _USERS_PACKAGES:
        return True
    file = getattr(sys.modules.get(module), "__file__", None)
    return file is not None and not _is_installed(Path(file))


@cache
def _is_installed(file: Path) -> bool:
    """By Python or a package manager, wherever that is: a cluster's modules put libraries on PYTHONPATH."""
    if file.is_relative_to(sysconfig.get_path("stdlib")) or {"site-packages", "dist-packages"} & set(file.parts):
        return True
    roots = (root for root in map(Path, sys.path) if file.is_relative_to(root))
    records = ((root, record) for root in roots for record in root.glob("*.dist-info/RECORD"))
    return any(f"\n{file.relative_to(root)},".encode() in b"\n" + record.read_bytes() for root, record in records)
