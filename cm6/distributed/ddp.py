"""Adds up the lanes' gradients on one process, or on several under DDP. Both follow the tree of `tree_sum.py`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from cm6.config.settings import TrainSettings
from cm6.distributed.buffers import can_be_written
from cm6.distributed.tree_sum import joined, subtrees_by_rank, tree_sum
from cm6.distributed.world import World
from cm6.torch_private import add_each, copy_each, copy_into, hide_from_ddp, stop_timing, sum_each

# From torch 2.13, DDP fills a bucket with one launch instead of one for each gradient.
_BATCHED_COPY: dict[str, Any] = {"batched_grad_copy": True} if torch.__version__ >= "2.13" else {}


class LaneSum:
    """Keeps this process's partial sums. With other processes, it finishes the tree as DDP's communication hook."""

    def __init__(
        self, parameters: Sequence[nn.Parameter], lanes: int, group: dist.ProcessGroup | None, copy_lanes: bool = False
    ) -> None:
        """`copy_lanes` is for CUDA graphs, under which each lane's gradients overwrite those of the one before."""
        self._parameters, self._lanes, self._group, self._copy_lanes = parameters, lanes, group, copy_lanes
        self._index: dict[Tensor, int] = {parameter: index for index, parameter in enumerate(parameters)}
        self._by_rank = subtrees_by_rank(lanes, group.size() if group else 1)
        self._last = self._by_rank[group.rank() if group else 0][-1][-1]
        self._sums: list[tuple[range, Sequence[Tensor]]] = []

    def begin(self) -> None:
        self._take_gradients()

    def end_lane(self, lane: int) -> list[bool]:
        """Follow its backward pass. Return which parameters that used. After the last, they have the step's sums."""
        used = [parameter.grad is not None for parameter in self._parameters]
        if unused := [parameter for parameter in self._parameters if parameter.grad is None]:
            # As a backward pass, which tells DDP of them.
            torch.autograd.backward(unused, [torch.zeros_like(parameter) for parameter in unused])
        gradients, last = self._take_gradients(), lane == self._last
        if last and self._group:
            # DDP rearranges its buckets after a launch's first step, and the order of a CUDA reduction depends on the
            # alignment of its input. Left there, the gradient's norm would depend on when the run resumed.
            self._sums = [(range(self._lanes), copy_each(gradients))]
        else:
            needs_copies = self._copy_lanes or (self._lanes == 1 and _share_memory(gradients))
            own = copy_each(gradients) if needs_copies else gradients
            self._sums = joined([*self._sums, (range(lane, lane + 1), own)], self._lanes, sum_each)
        if last:
            for parameter, total in zip(self._parameters, self._sums.pop()[1], strict=True):
                parameter.grad = total
        return used

    def reduce(self, bucket: dist.GradBucket) -> Future[Tensor]:
        """The bucket holds the last lane's gradients. It closes the subtrees that it can, and meets the others."""
        assert self._group
        weights, flats = bucket.parameters(), [bucket.buffer()]
        if self._sums:
            parts = [(lanes, [total[self._index[weight]] for weight in weights]) for lanes, total in self._sums]
            last = range(self._last, self._last + 1), _gradients_in(bucket.buffer(), weights)
            for _, total in joined([*parts, last], self._lanes, _add_to_second)[:-1]:
                flats.insert(-1, torch.empty_like(bucket.buffer()))
                copy_into(_gradients_in(flats[-2], weights), total)
        return tree_sum(flats, self._by_rank, self._group)

    def _take_gradients(self) -> Sequence[Tensor]:
        gradients = [gradient for parameter in self._parameters if (gradient := parameter.grad) is not None]
        for parameter in self._parameters:
            parameter.grad = None
        return gradients


def _share_memory(gradients: Sequence[Tensor]) -> bool:
    """As those of a.view(...) + b.view(...) do. Scaling or clipping would then act on each twice."""
    return len({gradient.untyped_storage().data_ptr() for gradient in gradients}) < len(gradients)


def _add_to_second(first: list[Tensor], second: list[Tensor]) -> list[Tensor]:
    add_each(second, first)
    return second


def _gradients_in(flat: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    """`bucket.gradients()` takes each for real and contiguous, where DDP lays a dense one out like its parameter."""
    if weights[0].is_complex():
        flat = torch.view_as_complex(flat.view(-1, 2))
    parts = zip(flat.split([weight.numel() for weight in weights]), weights, strict=True)
    return [
        part.as_strided(weight.shape, weight.stride()) if _is_permuted(weight) else part.view(weight.shape)
        for part, weight in parts
    ]


def _is_permuted(weight: Tensor) -> bool:
    """Dense, but in another order, as when transposed or channels_last."""
    return not weight.is_contiguous() and torch.empty_like(weight, device="meta").stride() == weight.stride()


class DataParallel:
    """Every process has the whole model. With several, DDP exchanges the gradients during the last lane's backward."""

    def __init__(
        self,
        module: nn.Module,
        parameters: Sequence[nn.Parameter],
        total_weight: nn.Parameter,
        settings: TrainSettings,
        world: World,
        backend: str,
    ) -> None:
        """`module` is the training forward pass. `total_weight` is summed like a gradient, if it requires one."""
        self.group = dist.new_group(backend=backend, timeout=world.timeout) if world.size > 1 else None
        self.parameters, self._module, self._lanes = parameters, module, world.own_lanes(settings.lanes)
        summed = [*parameters, total_weight] if total_weight.requires_grad else parameters
        self._sum = LaneSum(summed, settings.lanes, self.group, copy_lanes=settings.cuda_graphs)
        self._for_last_lane = self._wrapped_in_ddp(settings.compile) if self.group else module.forward

    def _wrapped_in_ddp(self, compiled: bool) -> Callable[..., Any]:
        options = dict(_BATCHED_COPY)
        if compiled:
            options["bucket_cap_mb"] = 1024  # All gradients come at once, so smaller buckets would overlap nothing.
        hide_from_ddp(self._module, [name for name, one in self._module.named_buffers() if not can_be_written(one)])
        ddp = DistributedDataParallel(self._module, process_group=self.group, gradient_as_bucket_view=True, **options)
        ddp.broadcast_buffers = False
        stop_timing(ddp)
        ddp.register_comm_hook(self._sum, LaneSum.reduce)
        return ddp

    def begin_lane(self, lane: int, has_rows: bool) -> None:
        if lane == self._lanes[0]:
            self._sum.begin()

    def forward(self, lane: int, batch: Any, rows: int) -> Any:
        run = self._for_last_lane if lane == self._lanes[-1] else self._module.forward
        return run(batch, rows)

    def end_lane(self, lane: int) -> list[bool]:
        return self._sum.end_lane(lane)[: len(self.parameters)]

    def finish(self, used: Sequence[int]) -> None:
        pass
