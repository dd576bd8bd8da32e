"""Adds the lanes' gradients as one fixed tree, ((0 + 1) + (2 + 3)) + ..., however they are spread over processes.

Floating-point addition commutes but does not associate, so the tree is what must be fixed. Accumulation under
`no_sync` would add from left to right, and an all-reduce over three or more processes picks an order of its own.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future


class LaneSum:
    """Keeps this process's partial sums, and finishes the tree as DDP's communication hook."""

    def __init__(self, parameters: Sequence[nn.Parameter], group: dist.ProcessGroup) -> None:
        self._parameters, self._group = parameters, group
        self._index: dict[Tensor, int] = {parameter: index for index, parameter in enumerate(parameters)}
        # Like the digits of a binary counter: the sum of each finished subtree, largest first, with its lane count.
        self._subtrees: list[tuple[int, list[Tensor]]] = []

    def begin(self) -> None:
        self._subtrees.clear()
        self._take_gradients()

    def keep_lane(self) -> None:
        """Take the gradients of a lane that is not the process's last."""
        lanes, total = 1, self._take_gradients()
        while self._subtrees and self._subtrees[-1][0] == lanes:
            torch._foreach_add_(total, self._subtrees.pop()[1])
            lanes *= 2
        self._subtrees.append((lanes, total))

    def reduce(self, bucket: dist.GradBucket) -> Future[Tensor]:
        """The bucket holds the last lane's gradients. It closes every open subtree, and then meets the others."""
        for _, total in reversed(self._subtrees):
            torch._foreach_add_(bucket.gradients(), [total[self._index[weight]] for weight in bucket.parameters()])
        buffer = bucket.buffer()
        if self._group.size() <= 2:
            work = dist.all_reduce(buffer, group=self._group, async_op=True)
            return work.get_future().then(lambda done: done.value()[0])
        parts = [torch.empty_like(buffer) for _ in range(self._group.size())]

        def add_parts(done: Future[Tensor]) -> Tensor:
            done.value()  # raises if the collective failed
            for part in parts if buffer.is_cuda else ():
                part.record_stream(torch.cuda.current_stream())  # A callback runs on a stream of its own.
            return buffer.copy_(pairwise_sum(parts))

        return dist.all_gather(parts, buffer, group=self._group, async_op=True).get_future().then(add_parts)

    def _take_gradients(self) -> list[Tensor]:
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        for parameter in self._parameters:
            parameter.grad = None
        return gradients


def pairwise_sum(parts: Sequence[Tensor]) -> Tensor:
    half = len(parts) // 2
    return pairwise_sum(parts[:half]) + pairwise_sum(parts[half:]) if half else parts[0]
