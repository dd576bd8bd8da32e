"""Refuses a collective inside a task, whose result would depend on the number of processes."""

import re
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch.distributed as dist

from cm6.errors import UserError

_TALKING = re.compile(r"_?(all|barrier|broadcast|gather|monitored|recv|reduce|scatter|send)\w*")


class _Task(threading.local):
    is_running = False
    is_alone = False
    allowed: dist.ProcessGroup | None = None


_task = _Task()


def refusing_collectives(but: dist.ProcessGroup | None = None, alone: bool = False) -> AbstractContextManager[None]:
    """One inside a task would make its result depend on the number of processes. `but` is the gradient's group.

    Every function of torch.distributed that talks to other processes ends in a method of ProcessGroup, however it was
    imported, and the functional ones ask the group for its name. So it is those that are guarded.

    `alone` is for code that needs nothing from other processes. `is_initialized` then says False, so that a library
    such as torchmetrics doesn't try to reach them.
    """
    _guard_the_methods()
    return _as(True, alone and not but, but)


def cm6s_own_collectives() -> AbstractContextManager[None]:
    """For where a task's code has called cm6's."""
    return _as(False, False, None)


@contextmanager
def _as(is_running: bool, is_alone: bool, allowed: dist.ProcessGroup | None) -> Iterator[None]:
    before = _task.is_running, _task.is_alone, _task.allowed
    _task.is_running, _task.is_alone, _task.allowed = is_running, is_alone, allowed
    try:
        yield
    finally:
        _task.is_running, _task.is_alone, _task.allowed = before


@cache
def _guard_the_methods() -> None:
    is_initialized = dist.is_initialized
    dist.is_initialized = lambda: not _task.is_alone and is_initialized()
    for name in filter(_TALKING.fullmatch, dir(dist.ProcessGroup)):
        setattr(dist.ProcessGroup, name, _guarded(getattr(dist.ProcessGroup, name)))
    dist.ProcessGroup.group_name = property(_guarded(vars(dist.ProcessGroup)["group_name"].fget))  # type: ignore[method-assign, assignment]


def _guarded(method: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(group: dist.ProcessGroup, *arguments: Any, **keywords: Any) -> Any:
        if _task.is_running and group is not _task.allowed:
            raise UserError(
                f"The task calls torch.distributed's {_called()}, so its result would depend on the number of "
                "processes. Remove the call: cm6 sums the gradients itself, and train.micro_batch sets how many "
                "samples a forward pass sees together."
            )
        return method(group, *arguments, **keywords)

    return guarded


def _called() -> str:
    """The function by which the task's code entered torch.distributed."""
    home, names = Path(dist.__file__).parent, ["ProcessGroup"]
    for frame in reversed(traceback.extract_stack()[:-2]):
        if not Path(frame.filename).is_relative_to(home.parent):
            break
        if Path(frame.filename).is_relative_to(home) and frame.name != "wrapper":
            names.append(frame.name)
    return names[-1]
