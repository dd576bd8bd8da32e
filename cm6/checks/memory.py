"""How much memory a process will need, from a sketch of the task that has no values and so loads no weights."""

import logging
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cm6.checks.rehearsal import rehearse_backward
from cm6.config.settings import Config, TrainSettings
from cm6.data.curriculum import Curriculum
from cm6.data.gather import first_fed, gather
from cm6.data.manifest import RowFormat
from cm6.distributed.buffers import Buffers
from cm6.distributed.fsdp import units_of
from cm6.distributed.fsdp_bf16 import Watching
from cm6.distributed.world import World
from cm6.errors import explain
from cm6.feed.loader import Loader
from cm6.hardware.device import Hardware, capacity
from cm6.hardware.flags import PINNED, set_flags
from cm6.hardware.randomness import Purpose, seeded_state
from cm6.model.building import build_task
from cm6.model.importing import find_task
from cm6.parallel import fresh_process
from cm6.step.forward import TaskRunner, TrainingForward
from cm6.task import Task
from cm6.torch_private import PeakMemory, without_values
from cm6.types import Rows

_CANDIDATES = 1024  # rows, of which the fullest make the lane that is tried


@dataclass(frozen=True)
class Needs:
    """In bytes, beyond what an idle process has."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    gathered_blocks: int
    checkpoint_copy: int  # always on the host

    @property
    def on_device(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations + self.gathered_blocks

    def on_host(self, device: torch.device) -> int:
        return self.checkpoint_copy + (self.on_device if device.type == "cpu" else 0)


def estimate(config: Config, hardware: Hardware, processes: int, curriculum: Curriculum) -> Needs | str:
    """Or why there is none. It has its own process, since a table that the task caches would stay without values."""
    rows = _fullest(curriculum, config.train.micro_batch)
    with fresh_process() as apart:
        return apart.submit(_attempt, config, hardware, processes, curriculum.manifest.rows, rows).result()


def _fullest(curriculum: Curriculum, size: int) -> Rows:
    """The rows are real, so the task may look at them, as for their lengths."""
    rows = gather(curriculum, first_fed(curriculum, _CANDIDATES)).rows
    filled = sum(np.count_nonzero(array.reshape(len(array), -1), 1) for array in rows.values())
    fullest = np.resize(np.argsort(-filled, kind="stable"), size)
    return {name: array[fullest] for name, array in rows.items()}


def _attempt(config: Config, hardware: Hardware, processes: int, form: RowFormat, rows: Rows) -> Needs | str:
    logging.disable()  # torch has much to say of tensors without values.
    warnings.simplefilter("ignore")
    set_flags(PINNED)  # They bear on the choice of attention's kernel.
    try:
        return _needs(config, hardware, processes, form, Loader(form, hardware.device).batch(rows))
    except Exception as error:  # A task may need its values for anything.
        return explain(error)


def _needs(config: Config, hardware: Hardware, processes: int, form: RowFormat, batch: Any) -> Needs:
    """A task's own optimizers are taken for AdamW."""
    settings, kind = config.train, find_task(config.model.kind)
    with without_values():
        task = build_task(config.model, form, settings.seed, kind, "sketch")
        runner = TaskRunner(task, hardware.device, hardware.bf16, keeps_casts=not settings.shard)
        _move(task, hardware.device)
    trained = [weight for weight in task.parameters() if weight.requires_grad]
    matrices = set(task.matrices() if settings.optimizer != "adamw" else ()) & set(trained)
    weights, optimizer = _size(task.parameters()), 2 * _size(trained) - _size(matrices)
    stored = _size(weight for name, weight in task.named_parameters() if name not in task.reloaded)
    if not settings.shard:
        lanes = settings.lanes // processes
        copies = 1 if settings.lanes == 1 else lanes.bit_length() + 1  # the sums of subtrees, and DDP's buckets
        activations = _activations(runner, settings.micro_batch, batch)
        return Needs(weights, copies * _size(trained), optimizer, activations, 0, stored + optimizer)
    shares = [size // processes for size in (weights, _size(trained), optimizer)]
    if hardware.bf16:
        _narrow(runner, settings.micro_batch, batch)
    activations = _activations(runner, settings.micro_batch, batch)
    *blocks, root = ([unit.get_parameter(name) for name in names] for unit, names in units_of(runner, task).items())
    # Each is there whole with its gradient, while the next block or the pieces of a gradient are on their way.
    whole = _with_gradients(root) + max(map(_with_gradients, blocks), default=0)
    arriving = max([*map(_size, blocks), *(weight.nbytes for weight in task.parameters() if weight.requires_grad)])
    if hardware.device.type == "cpu":  # It keeps the buffers that they came in.
        arriving += _size(root) + 2 * max(map(_size, blocks), default=0)
    return Needs(*shares, activations, whole + arriving, (stored + optimizer) // processes)  # type: ignore[call-arg]


def _narrow(runner: TaskRunner, size: int, batch: Any) -> None:
    """Give the weights the types in which they would be gathered."""
    task = runner.task
    in_blocks = {weight for block in task.sharded_blocks() for weight in block.parameters()}
    with Watching({name: weight for name, weight in task.named_parameters() if weight in in_blocks}) as watching:
        TrainingForward(runner)(batch, size)
    _replace(task, {weight: weight.detach().bfloat16() for weight in watching.narrowed()})


def _move(task: Task, device: torch.device) -> None:
    """Module.to can't move weights that have no values."""
    _replace(task, {weight: weight.detach().to(device) for weight in task.parameters()})
    for module in task.modules():
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, buffer.to(device))


def _replace(task: Task, values: dict[Tensor, Tensor]) -> None:
    new = {weight: nn.Parameter(value, weight.requires_grad) for weight, value in values.items()}
    for module in task.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, new.get(weight, weight))


def _size(weights: Iterable[Tensor]) -> int:
    return sum(weight.nbytes for weight in weights)


def _with_gradients(weights: Iterable[Tensor]) -> int:
    return sum(weight.nbytes * (1 + weight.requires_grad) for weight in weights)


def _activations(runner: TaskRunner, size: int, batch: Any) -> int:
    state, buffers = seeded_state(0, (Purpose.TRIAL, 0), runner.device), Buffers(runner.task)
    with PeakMemory() as peak:
        rehearse_backward(runner, batch, size, state, buffers)
    return peak.bytes


def shortage(needs: Needs, settings: TrainSettings, device: torch.device, world: World) -> str | None:
    """What doesn't fit, and what to turn on."""
    on_host = needs.on_host(device) * world.local_size
    on_host -= 0 if settings.shard else needs.checkpoint_copy * (world.local_size - 1)  # Only the leader has one.
    limits = [("The node", on_host, capacity("cpu"))]
    if device.type == "cuda":
        sharing = -(-world.local_size // torch.cuda.device_count())
        limits.insert(0, ("A GPU", needs.on_device * sharing, capacity("cuda")))
    for what, needed, present in limits:
        if needed > present:
            return (
                f"{what} needs about {needed / 1e9:,.1f} GB, and only {present / 1e9:,.1f} GB are available. "
                f"{_remedy(needs, settings)}"
            )
    return None


def _remedy(needs: Needs, settings: TrainSettings) -> str:
    if 2 * needs.activations > needs.on_device:
        return (
            "Halve train.micro_batch and double train.lanes, or with model.kind=hf set "
            "model.options.gradient_checkpointing."
        )
    sharding = "Launch on more GPUs or nodes" if settings.shard else "Set train.shard=true and launch on several"
    return f"{sharding}, ask for more memory, or with model.kind=hf set model.options.lora."
