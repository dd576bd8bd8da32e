"""Builds a task from the seed, and puts stored weights into it."""

import inspect
from contextlib import ExitStack
from typing import Any

import torch

from cm6.config.settings import ModelSettings
from cm6.data.items import Length
from cm6.data.manifest import RowFormat
from cm6.distributed.dtensors import sharded_like
from cm6.errors import UserError
from cm6.hardware.flags import PINNED, kept_flags
from cm6.hardware.randomness import CPU, Purpose, drawing_from, kept_randomness, seeded_state
from cm6.model.importing import find_task
from cm6.store.nested import content_hash
from cm6.task import BUILDING, CLASS_DIMS, Building, Task, is_dense, ties
from cm6.users_code import in_users_code


def build_task(
    settings: ModelSettings, rows: RowFormat, seed: int, task: type[Task] | None = None, building: Building = "whole"
) -> Task:
    """On the CPU, so that the first weights depend on the seed and not on the device."""
    if rows.length and settings.built_in:
        raise UserError(
            f"model.kind: {settings.kind} needs a curriculum (a folder from `cm6 prepare`). For a Dataset, give a "
            "task of your own."
        )
    options, data = settings.task_options(), Length(rows.length) if rows.length else rows
    state = seeded_state(seed, (Purpose.BUILD, 0), CPU) | {"torch": torch.Generator().manual_seed(seed).get_state()}
    with kept_randomness(), kept_flags(PINNED):
        task = task or find_task(settings.kind)
        _check_options(task, options)
        CLASS_DIMS.clear()
        with drawing_from(state, CPU), in_users_code(), ExitStack() as undo:
            undo.callback(BUILDING.reset, BUILDING.set(building))
            return task(data, **options)


def _check_options(task: type[Task], options: dict[str, Any]) -> None:
    signature = inspect.signature(task.__init__)
    try:
        signature.bind("self", "data", **options)
    except TypeError as error:
        if len(signature.parameters) < 2:
            raise UserError(f"{task.__name__} takes no data. Write __init__(self, data).") from error
        known = ", ".join(list(signature.parameters)[2:]) or "none"
        call = f"{task.__name__}(data, ...)"
        raise UserError(f"model.options don't fit {call}: {error}. Its options are: {known}.") from error


def _reloaded(task: Task) -> dict[str, torch.Tensor]:
    return {name: tensor for name, tensor in task.state_dict().items() if name in task.reloaded}


def reloaded_sha256(task: Task) -> str | None:
    return content_hash(_reloaded(task)) if task.reloaded else None


def load_tensors(task: Task, tensors: dict[str, torch.Tensor]) -> None:
    for name, twin in ties(task).items():
        if {twin, name} <= set(tensors) and not torch.equal(tensors[twin], tensors[name]):
            raise UserError(f"the stored weights don't fit {type(task).__name__}, which ties {name} to {twin}")
    weights = dict(task.named_parameters(remove_duplicate=False))
    tensors = {name: sharded_like(weights.get(name), tensor) for name, tensor in tensors.items()}
    try:
        sparse = {name: one for name, one in task.state_dict().items() if not is_dense(one)}
        task.load_state_dict(_reloaded(task) | sparse | tensors)
    except RuntimeError as error:
        causes = " ".join(str(error).split()).partition(": ")[2]
        raise UserError(f"the stored weights don't fit {type(task).__name__}: {causes:.300}".rstrip(". ")) from error
