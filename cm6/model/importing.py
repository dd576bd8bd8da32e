"""Finds the class that `model.kind` names. Only this file imports a user's code."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from cm6 import builtin
from cm6.errors import UserError
from cm6.hardware.flags import PINNED, Values, kept_flags, read_flags, set_flags
from cm6.task import Task
from cm6.users_code import in_users_code

# The flags that each one set as it was imported. A caller gets its own flags back, and no module is imported twice.
_FLAGS_OF_MODULES: dict[str, Values] = {}


def find_task(kind: str) -> type[Task]:
    """`kind` is a built-in name, `package.module:Class` or `file.py:Class`."""
    place, _, name = builtin.TASKS.get(kind, kind).rpartition(":")
    if not place:
        raise UserError(f"{kind} names no class. Write FILE.py:Class or package.module:Class.")
    if "." in place and Path(f"{place}.py").is_file():  # An export has only the stem of a name like train.v2.py.
        place += ".py"
    if place.endswith(".py") and not Path(place).is_file():
        raise UserError(f"model.kind: there is no file {place}. A relative path starts at the working folder.")
    with in_users_code(), kept_flags(PINNED):
        found: Any = _import_file(Path(place)) if place.endswith(".py") else _import_module(place)
    for part in name.split("."):
        if (found := getattr(found, part, None)) is None:
            raise UserError(f"model.kind: {place} has no class {name}. Check the spelling.")
    return require_task(found, kind)


def permitted_task(kind: str, task: type[Task] | str | None, trust_code: bool) -> type[Task]:
    """The class for a stored model, whose files name `kind`. No folder makes cm6 import code unless it is trusted."""
    if task is None and not (kind in builtin.TASKS or trust_code):
        raise UserError(
            f"This would run the code that the run names, {kind!r}. If you trust it, add --trust-code, or name the "
            "class with --task. In Python, those are trust_code=True and task=Mine."
        )
    return find_task(task or kind) if isinstance(task, str | None) else require_task(task, f"{task!r:.60}")


def require_task(found: Any, name: str) -> type[Task]:
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise UserError(f"{name} is not a subclass of cm6.Task. Give the class itself, and derive it from cm6.Task.")
    return found


def kind_of(task: type[Task]) -> str:
    """The `model.kind` of a class. One that is in no package is named by its file, so that it is found again."""
    file = getattr(sys.modules.get(task.__module__), "__file__", None) or ""
    by_file = "." not in task.__module__ and file.endswith(".py") and not file.endswith("__init__.py")
    return f"{file if by_file else task.__module__}:{task.__qualname__.rpartition('<locals>.')[2]}"


def _import_file(path: Path) -> ModuleType:
    """Under a name that no library has, and able to import the files beside it."""
    _search(path.absolute().parent)
    spec = importlib.util.spec_from_file_location(f"cm6_task_{path.stem.replace('.', '_')}", path)
    assert spec and spec.loader  # noqa: PT018
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_module(name: str) -> ModuleType:
    if name.startswith("."):
        raise UserError(f"model.kind: there is no module {name}. Give its full name, or FILE.py:Class.")
    if importlib.util.find_spec(name.partition(".")[0]) is None:
        _search(Path.cwd())  # Only then: it may be a stranger's, and torch imports optional packages wherever they are.
    before = read_flags()
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # It is there, and lacks something itself.
        raise UserError(f"model.kind: there is no module {error.name}. Install it, or give FILE.py:Class.") from error
    changed = {flag: value for flag, value in read_flags().items() if value != before[flag]}
    set_flags(_FLAGS_OF_MODULES.setdefault(name, changed))
    return module


def _search(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
