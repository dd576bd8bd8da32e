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
