"""Keeps a task's own references to its weights and buffers true when those move to a GPU or become shards.

`__init__` may keep a list such as `list(net.state_dict().values())` for an EMA. Left alone, it would go on naming the
first weights on the CPU, and the EMA would never change.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy

from cm6.errors import UserError
from cm6.task import is_dense

_REGISTERED = "_parameters", "_buffers", "_modules"  # torch moves what is in these
_DEEPEST = 5  # level of containers and objects that is looked into


@dataclass(frozen=True)
class _Reference:
    tensor: Tensor  # as the task holds it
    name: str  # of the weight or buffer whose memory it shares
    is_itself: bool  # Is it the very same object?
    offset: int | None  # of its first value from that one's, or None if it shows all of that one in the same shape

    def renewed(self, owners: dict[str, Tensor]) -> Tensor:
        owner = owners[self.name]
        if self.is_itself:
            return owner
        if self.offset is None:
            return owner.detach()
        if isinstance(owner, DTensor):
            raise UserError(
                f"The task keeps a part of {self.name}, or a view of it in another shape, and train.shard divides "
                "that weight among the processes. Keep the whole weight, and take the view where it is used."
            )
        return owner.detach().as_strided(self.tensor.shape, self.tensor.stride(), owner.storage_offset() + self.offset)


@contextmanager
def references_following(task: nn.Module) -> Iterator[None]:
    """Round whatever moves or replaces the task's weights and buffers."""
    references = _references(task)
    yield
    owners = _owners(task)
    if renewed := {id(one.tensor): one.renewed(owners) for one in references}:
        _Replacing(lambda tensor: renewed.get(id(tensor), tensor)).in_attributes(task)


def move_task(task: nn.Module, device: torch.device) -> None:
    with references_following(task) if device.type != "cpu" else nullcontext():
        task.to(device)


def _owners(task: nn.Module) -> dict[str, Tensor]:
    return dict(task.named_parameters(remove_duplicate=False)) | dict(task.named_buffers(remove_duplicate=False))


def _references(task: nn.Module) -> list[_Reference]:
    owners, found = _owners(task), []
    names, by_memory = {id(owner): name for name, owner in owners.items()}, defaultdict(list)
    for name, owner in owners.items():
        by_memory[_memory_of(owner)].append(name)

    def note(tensor: Tensor) -> Tensor:
        if id(tensor) in names:
            found.append(_Reference(tensor, names[id(tensor)], True, None))
        elif (memory := _memory_of(tensor)) and tensor.grad_fn is None:
            for name in (name for name in by_memory[memory] if _is_within(tensor, owners[name])):
                found.append(_Reference(tensor, name, False, _offset(tensor, owners[name])))
        return tensor

    _Replacing(note).in_attributes(task)
    return found


def _memory_of(tensor: Tensor) -> int | None:
    return tensor.untyped_storage().data_ptr() if not is_lazy(tensor) and is_dense(tensor) and tensor.numel() else None


def _is_within(tensor: Tensor, owner: Tensor) -> bool:
    """Several weights may be parts of one piece of memory, as when they were loaded from one file."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    offset = tensor.storage_offset() - owner.storage_offset()
    return tensor.dtype == owner.dtype and 0 <= offset < owner.numel() - last


def _offset(tensor: Tensor, owner: Tensor) -> int | None:
    is_whole = (tensor.shape, tensor.stride()) == (owner.shape, owner.stride())
    return None if is_whole else int(tensor.storage_offset() - owner.storage_offset())


class _Replacing:
    """Goes through containers, objects and closures, and puts in what `change` makes of each tensor."""

    def __init__(self, change: Callable[[Tensor], Tensor]) -> None:
        self._change, self._seen = change, set[tuple[int, int]]()

    def in_attributes(self, task: nn.Module) -> None:
        for attributes in map(vars, task.modules()):
            for name in attributes.keys() - _REGISTERED:
                attributes[name] = self._of(attributes[name], _DEEPEST)

    def _of(self, value: Any, depth: int) -> Any:
        if isinstance(value, Tensor):
            return self._change(value)
        if not depth or isinstance(value, str | int | float | nn.Module | ModuleType | type):
            return value
        if isinstance(value, tuple):
            items = [self._of(item, depth - 1) for item in value]
            is_same = all(new is old for new, old in zip(items, value, strict=True))
            return value if is_same else getattr(value, "_make", type(value))(items)
        if (id(value), depth) not in self._seen:
            self._seen.add((id(value), depth))
            self._in_place(value, depth - 1)
        return value

    def _in_place(self, value: Any, depth: int) -> None:
        if isinstance(value, FunctionType):
            for cell in value.__closure__ or ():
                with suppress(ValueError):  # The cell is still empty.
                    cell.cell_contents = self._of(cell.cell_contents, depth)
            return
        holder: Any = value if isinstance(value, list | dict) else getattr(value, "__dict__", {})
        for key, item in list(enumerate(holder) if isinstance(holder, list) else holder.items()):
            if (new := self._of(item, depth)) is not item:
                holder[key] = new
