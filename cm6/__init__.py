"""cm6: a DDP trainer that can prove what the model saw. docs/python.md describes the names below.

Each is imported when it is first used, so that `import cm6` loads neither torch nor NumPy.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cm6.api.fit import fit
    from cm6.api.preparing import prepare_arrays
    from cm6.api.run import Run
    from cm6.errors import RunFailure, UserError
    from cm6.step.optim.schedulers import every_pass
    from cm6.step.own_step import Step
    from cm6.task import Losses, Task, cross_entropy

__version__ = "0.4.0"
__all__ = [
    "Losses",
    "Run",
    "RunFailure",
    "Step",
    "Task",
    "UserError",
    "cross_entropy",
    "every_pass",
    "fit",
    "prepare_arrays",
]

_HOMES = {
    **dict.fromkeys(("Losses", "Task", "cross_entropy"), "cm6.task"),
    **dict.fromkeys(("RunFailure", "UserError"), "cm6.errors"),
    **{"Run": "cm6.api.run", "fit": "cm6.api.fit", "prepare_arrays": "cm6.api.preparing"},
    **{"Step": "cm6.step.own_step", "every_pass": "cm6.step.optim.schedulers"},
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'cm6' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*globals(), *_HOMES]
