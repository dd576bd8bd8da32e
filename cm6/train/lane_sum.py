"""Adds the lanes' gradients as one fixed tree, ((0 + 1) + (2 + 3)) + ..., however they are spread over processes.

Floating-point addition commutes but does not associate, so the tree is what must be fixed. Accumulation under
`no_sync` would add from left to right, and an all-reduce over three or more processes picks an order of its own.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future
from torch.nn import functional

from cm6.torch_private import add_each, copy_each


class LaneSum:
    """Keeps this process's partial sums, and finishes the tree as DDP's communication hook."""

    def __init__(self, parameters: Sequence[nn.Parameter], group: dist.ProcessGroup, copy_lanes: bool = False) -> None:
        """`copy_lanes` is for CUDA graphs, under which each lane's gradients overwrite those of the one before."""
        self._parameters, self._group, self._copy_lanes = parameters, group, copy_lanes
        self._index: dict[Tensor, int] = {parameter: index for index, parameter in enumerate(parameters)}
        # Like the digits of a binary counter: the sum of each finished subtree, largest first, with its lane count.
        self._subtrees: list[tuple[int, Sequence[Tensor]]] = []

    def begin(self) -> None:
        self._subtrees.clear()
        self._take_gradients()

    def fill_unused(self) -> None:
        """Give zeros to the parameters that a lane didn't use. As a backward pass, this also tells DDP of them."""
        if unused := [parameter for parameter in self._parameters if parameter.grad is None]:
            torch.autograd.backward(unused, [torch.zeros_like(parameter) for parameter in unused])

    def keep_lane(self) -> None:
        """Take the gradients of a lane that is not the process's last."""
        lanes, total = 1, copy_each(self._take_gradients()) if self._copy_lanes else self._take_gradients()
        while self._subtrees and self._subtrees[-1][0] == lanes:
            add_each(total, self._subtrees.pop()[1])
            lanes *= 2
        self._subtrees.append((lanes, total))

    def reduce(self, bucket: dist.GradBucket) -> Future[Tensor]:
        """The bucket holds the last lane's gradients. It closes every open subtree, and then meets the others."""
        for _, total in reversed(self._subtrees):
            add_each(_gradients_in(bucket), [total[self._index[weight]] for weight in bucket.parameters()])
        return tree_sum(bucket.buffer(), self._group)

    def finish(self) -> None:
        """Copy the sums out of DDP's buckets, all at once.

        DDP rearranges its buckets after a launch's first step, and the order of a CUDA reduction depends on the
        alignment of its input. Left there, the gradient's norm would depend on when the run resumed.
        """
        for parameter, gradient in zip(self._parameters, copy_each(self._gradients()), strict=True):
            parameter.grad = gradient

    def _gradients(self) -> list[Tensor]:
        return [gradient for parameter in self._parameters if (gradient := parameter.grad) is not None]

    def _take_gradients(self) -> list[Tensor]:
        gradients = self._gradients()
        for parameter in self._parameters:
            parameter.grad = None
        return gradients


def _gradients_in(bucket: dist.GradBucket) -> list[Tensor]:
    """`bucket.gradients()` takes each for real and contiguous, where DDP lays a dense one out like its parameter."""
    flat, weights = bucket.buffer(), bucket.parameters()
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


def tree_sum(buffer: Tensor, group: dist.ProcessGroup) -> Future[Tensor]:
    """Replace a flat tensor by its pairwise sum over the processes. Each receives less than twice its size."""
    size = group.size()
    if size <= 2:
        return dist.all_reduce(buffer, group=group, async_op=True).get_future().then(lambda done: done.value()[0])
    # Each process adds up one shard. The first half is no callback, since those may run in any order.
    padded = functional.pad(buffer, (0, -len(buffer) % size))
    parts = torch.empty_like(padded)
    dist.all_to_all_single(parts, padded, group=group)
    shards = list(padded.view(size, -1))
    gathering = dist.all_gather(shards, pairwise_sum(list(parts.view(size, -1))), group=group, async_op=True)

    def unpad(done: Future[Tensor]) -> Tensor:
        done.value()  # raises if the collective failed
        if padded.is_cuda:
            padded.record_stream(torch.cuda.current_stream())  # A callback runs on a stream of its own.
        return buffer.copy_(padded[: len(buffer)])

    return gathering.get_future().then(unpad)


def pairwise_sum(parts: Sequence[Tensor]) -> Tensor:
    half = len(parts) // 2
    return pairwise_sum(parts[:half]) + pairwise_sum(parts[half:]) if half else parts[0]
