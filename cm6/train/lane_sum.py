"""Adds the lanes' gradients as one fixed tree, ((0 + 1) + (2 + 3)) + ..., however they are spread over processes.

Floating-point addition commutes but does not associate, so the tree is what must be fixed. Accumulation under
`no_sync` would add from left to right, and an all-reduce over three or more processes picks an order of its own.
The tree splits n lanes at the largest power of two below n.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future

from cm6.torch_private import add_each, copy_each, copy_into, sum_each

Value = TypeVar("Value")


def joined(
    parts: Iterable[tuple[range, Value]], lanes: int, add: Callable[[Value, Value], Value]
) -> list[tuple[range, Value]]:
    """Add up the sums of consecutive subtrees, as far as the tree over so many lanes allows.

    >>> def sums(some, lanes):
    ...     parts = [(range(lane, lane + 1), lane) for lane in some]
    ...     return [total for _, total in joined(parts, lanes, "({} {})".format)]
    >>> sums(range(6), lanes=6), sums(range(3, 6), lanes=6)
    (['(((0 1) (2 3)) (4 5))'], [3, '(4 5)'])
    """
    done: list[tuple[range, Value]] = []
    for right, total in parts:
        while done and _are_halves(done[-1][0], right, lanes):
            left, earlier = done.pop()
            right, total = range(left.start, right.stop), add(earlier, total)
        done.append((right, total))
    return done


def _are_halves(left: range, right: range, lanes: int) -> bool:
    return left.start % (2 * len(left)) == 0 and right.stop == min(left.stop + len(left), lanes)


def subtrees_by_rank(lanes: int, processes: int) -> list[list[range]]:
    """The sums that each process can finish alone."""
    leaves, own = [(range(lane, lane + 1), 0) for lane in range(lanes)], lanes // processes
    shares = (leaves[start : start + own] for start in range(0, lanes, own))
    return [[subtree for subtree, _ in joined(share, lanes, operator.add)] for share in shares]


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


def tree_sum(flats: Sequence[Tensor], by_rank: Sequence[Sequence[range]], group: dist.ProcessGroup) -> Future[Tensor]:
    """Given a flat sum for each of this process's subtrees, replace the last by the sum of the whole tree."""
    size, buffer, subtrees = group.size(), flats[-1], [subtree for own in by_rank for subtree in own]
    if len(subtrees) == 2:
        return dist.all_reduce(buffer, group=group, async_op=True).get_future().then(lambda done: done.value()[0])
    # Each process adds up one shard. The first half is no callback, since those may run in any order.
    shard = -(-len(buffer) // size)
    padded = [nn.functional.pad(flat, (0, size * shard - len(flat))).view(size, shard) for flat in flats]
    sent, received = torch.stack(padded, 1).flatten(0, 1), buffer.new_empty(len(subtrees), shard)
    dist.all_to_all_single(received, sent, [len(own) for own in by_rank], [len(flats)] * size, group=group)
    ((_, total),) = joined(zip(subtrees, received, strict=True), subtrees[-1].stop, torch.add)
    whole = padded[0]
    gathering = dist.all_gather(list(whole), total, group=group, async_op=True)

    def unpad(done: Future[Tensor]) -> Tensor:
        done.value()  # raises if the collective failed
        if whole.is_cuda:
            whole.record_stream(torch.cuda.current_stream())  # A callback runs on a stream of its own.
        return buffer.copy_(whole.flatten()[: len(buffer)])

    return gathering.get_future().then(unpad)
