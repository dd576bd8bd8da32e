"""A task's buffers as state of the step. Each lane starts from the step's, and then one result is agreed on.

A normalization layer's statistics become the mean over the lanes that had rows, and any other buffer the first such
lane's, as under DDP. A task may change a buffer in place or bind its name to another tensor, and other names may share
the first tensor, so the result is put in place the way that the task did it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from cm6.errors import UserError
from cm6.store.nested import content_hash
from cm6.torch_private import copy_into

_STATISTICS = "running_mean", "running_var"
_SMALL = 1 << 16  # bytes


@dataclass(frozen=True)
class _Place:
    module: nn.Module
    key: str
    name: str  # in the whole task
    shape: torch.Size
    dtype: torch.dtype

    def tensor(self) -> Tensor:
        found = getattr(self.module, self.key)
        if found is None or found.shape != self.shape or found.dtype != self.dtype:
            raise UserError(
                f"The task changes the shape or type of its buffer {self.name} as it runs, which the processes could "
                "not share. Create it in __init__, with its final shape and type."
            )
        return found


class _Kind:
    """Buffers of one type that are treated alike. Their values travel as one flat tensor."""

    def __init__(self, places: Sequence[_Place]) -> None:
        self.places, self._sizes = places, [place.shape.numel() for place in places]

    def tensors(self) -> list[Tensor]:
        return [place.tensor() for place in self.places]

    def read(self) -> Tensor:
        return torch.cat([tensor.detach().flatten() for tensor in self.tensors()])

    @torch.no_grad()
    def write(self, flat: Tensor, tensors: Sequence[Tensor]) -> None:
        """Bind the names to these tensors, and give them these values."""
        for place, tensor in zip(self.places, tensors, strict=True):
            if getattr(place.module, place.key) is not tensor:
                setattr(place.module, place.key, tensor)
        parts = zip(flat.split(self._sizes), self.places, strict=True)
        copy_into(tensors, [part.view(place.shape) for part, place in parts])


class Buffers:
    """All that can change. A module with `constant_buffers = True` spares its tables the copying."""

    def __init__(self, task: nn.Module) -> None:
        self._task, by_kind = task, defaultdict(list)
        for prefix, module in task.named_modules():
            for key, tensor in module.named_buffers(recurse=False, remove_duplicate=False):
                if can_be_written(tensor) and not getattr(module, "constant_buffers", False):
                    place = _Place(module, key, f"{prefix}.{key}".lstrip("."), tensor.shape, tensor.dtype)
                    averaged = key in _STATISTICS and tensor.is_floating_point()
                    by_kind[averaged, tensor.dtype, tensor.device].append(place)
        self.statistics = [_Kind(places) for (averaged, *_), places in by_kind.items() if averaged]
        self.others = [_Kind(places) for (averaged, *_), places in by_kind.items() if not averaged]
        self.kinds = self.statistics + self.others

    def named(self) -> dict[str, Tensor]:
        return {place.name: place.tensor() for kind in self.kinds for place in kind.places}

    def beyond_state_dict(self) -> dict[str, Tensor]:
        """Those that are not persistent."""
        persistent = self._task.state_dict().keys()
        return {name: tensor for name, tensor in self.named().items() if name not in persistent}

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        """What load_state_dict leaves: those that aren't persistent, and those that shared a tensor only at first."""
        for place in (place for kind in self.kinds for place in kind.places if place.name in saved):
            if content_hash(saved[place.name]) != content_hash(now := place.tensor()):
                setattr(place.module, place.key, saved[place.name].to(now.device, copy=True))

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Undo what the task does to them outside a step."""
        before = [(kind.read(), kind.tensors()) for kind in self.kinds]
        try:
            yield
        finally:
            for kind, (flat, tensors) in zip(self.kinds, before, strict=True):
                kind.tensors()  # Refuses a change of shape.
                kind.write(flat, tensors)


def can_be_written(tensor: Tensor) -> bool:
    """A lazy, a sparse or an expanded one can't."""
    if is_lazy(tensor) or tensor.layout != torch.strided:
        return False
    return all(stride or size == 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True))


class StepBuffers:
    """What the lanes of one step make of the buffers."""

    def __init__(
        self, buffers: Buffers, with_rows: Sequence[int], own: range, places: list[int], group: dist.ProcessGroup | None
    ) -> None:
        """`places` are those of `World.places`."""
        self._with_rows, self._own, self._places, self._group = with_rows, own, places, group
        self._before = {kind: (kind.read(), kind.tensors()) for kind in buffers.kinds}
        self._statistics: dict[_Kind, list[Tensor]] = {kind: [] for kind in buffers.statistics}  # by own lane
        self._firsts = {kind: self._before[kind][0] for kind in buffers.others}
        self.rebound = [False for kind in buffers.kinds for _ in kind.places]  # by the first lane that had rows

    def end_lane(self, lane: int) -> None:
        for kind, by_lane in self._statistics.items():
            by_lane.append(kind.read())
        if self._with_rows and lane == self._with_rows[0]:
            self._firsts = {kind: kind.read() for kind in self._firsts}
            pairs = (zip(kind.tensors(), tensors, strict=True) for kind, (_, tensors) in self._before.items())
            self.rebound = [now is not before for pair in pairs for now, before in pair]
        if lane != self._own[-1] or not self._with_rows:
            for kind, (flat, tensors) in self._before.items():
                kind.write(flat, tensors)

    def begin_sharing(self) -> Callable[[Sequence[int]], None]:
        """The function that is returned puts the result in place. It takes `rebound` as all processes know it."""
        if not self._with_rows:
            return lambda _: None
        group, first_rank = self._group, self._places[self._with_rows[0]] // len(self._own)
        # A message costs more than a few bytes do, so small buffers go along with the statistics.
        small = {kind: flat for kind, flat in self._firsts.items() if flat.nbytes <= _SMALL}
        gathered = _begin_gathering(small | {kind: torch.stack(own) for kind, own in self._statistics.items()}, group)
        large = (flat.view(torch.uint8) for kind, flat in self._firsts.items() if group and kind not in small)
        broadcasts = [dist.broadcast(flat, first_rank, group, async_op=True) for flat in large]

        def finish(rebound: Sequence[int]) -> None:
            for work in broadcasts:
                work.wait()
            by_rank, flags = gathered(), iter(rebound)
            results = self._firsts | {kind: by_rank[kind][first_rank] for kind in small}
            results |= {kind: self._mean(by_rank[kind]) for kind in self._statistics}
            for kind, (_, tensors) in self._before.items():
                kind.write(results[kind], [torch.empty_like(one) if next(flags) else one for one in tensors])

        return finish

    def _mean(self, by_rank: Tensor) -> Tensor:
        """Around the first lane's, so that statistics which no lane has changed keep their bytes."""
        values = torch.stack([by_rank[divmod(self._places[lane], len(self._own))] for lane in self._with_rows]).double()
        return (values[0] + (values - values[0]).mean(0)).to(by_rank.dtype)


def _begin_gathering(own: dict[_Kind, Tensor], group: dist.ProcessGroup | None) -> Callable[[], dict[_Kind, Tensor]]:
    """Send them off as one message. The function that is returned gives those of all processes, with the rank first."""
    if not (group and own):
        return lambda: {kind: tensor[None] for kind, tensor in own.items()}
    kinds = sorted(own, key=lambda kind: -own[kind].element_size())  # Each then begins where its type can be read.
    sizes = [own[kind].nbytes for kind in kinds]
    parts = [own[kind].flatten().view(torch.uint8) for kind in kinds]
    padding = [parts[0][: -sum(sizes) % own[kinds[0]].element_size()]]
    sent = torch.cat(parts + padding) if parts[1:] else parts[0]
    whole = sent.new_empty(group.size(), len(sent))
    work = dist.all_gather(list(whole), sent, group=group, async_op=True)

    def result() -> dict[_Kind, Tensor]:
        work.wait()  # On a GPU, it is the stream that waits.
        received = zip(kinds, whole[:, : sum(sizes)].split(sizes, 1), strict=True)
        return {kind: part.view(own[kind].dtype).unflatten(1, own[kind].shape) for kind, part in received}

    return result
