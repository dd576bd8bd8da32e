"""Adds up the gradients of whichever parameters a pass has used, after its last lane.

DDP is built for one set of parameters, and exchanges all of them. This is for a task that has several losses, or that
freezes and unfreezes parameters. It follows the same tree, but its exchange doesn't overlap the backward pass.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from cm6.distributed.tree_sum import joined, subtrees_by_rank, tree_sum
from cm6.distributed.world import World
from cm6.torch_private import copy_each, copy_into, sum_each

Gradients = dict[int, Tensor]  # by the parameter's place. One that no lane has used is left out.


class UsedOnly:
    def __init__(
        self,
        module: nn.Module,
        parameters: Sequence[nn.Parameter],
        totals: Sequence[nn.Parameter],
        lanes: int,
        world: World,
        group: dist.ProcessGroup | None,
        loss_name: Callable[[], str],
        copy_lanes: bool = False,
    ) -> None:
        """`totals` are summed like gradients, and `loss_name` gives that of the present pass.

        `copy_lanes` is for CUDA graphs, which overwrite a lane's gradients.
        """
        self.group, self.parameters = group, parameters
        self._module, self._summed, self._copy_lanes = module, [*parameters, *totals], copy_lanes
        self._lanes, self._own, self._by_rank = lanes, world.own_lanes(lanes), subtrees_by_rank(lanes, world.size)
        self._sums: list[tuple[range, Gradients]] = []
        self._loss_name, self._last_used = loss_name, dict[str, list[int]]()
        self._expected: Callable[[], Gradients] = dict

    def begin_lane(self, lane: int, has_rows: bool) -> None:
        if lane == self._own[0]:
            self._take_gradients()

    def forward(self, lane: int, batch: Any, rows: int) -> Any:
        return self._module.forward(batch, rows)

    def end_lane(self, lane: int) -> list[bool]:
        own = self._take_gradients()
        if self._copy_lanes and own:
            own = dict(zip(own, copy_each(list(own.values())), strict=True))
        self._sums = joined([*self._sums, (range(lane, lane + 1), own)], self._lanes, _added)
        if lane == self._own[-1] and self.group:  # What this loss used last time sets off before the processes agree.
            self._expected = self._send(self._last_used.get(self._loss_name(), []), self.group)
        return [place in own for place in range(len(self._summed))]

    def finish(self, used: Sequence[int]) -> None:
        """An unused parameter is left without a gradient."""
        places = self._last_used[self._loss_name()] = [place for place, flag in enumerate(used) if flag]
        totals = self._expected() if self.group else self._sums[0][1]
        if self.group:
            totals |= self._send([place for place in places if place not in totals], self.group)()
        self._sums, self._expected = [], dict
        # Adding 0 gives each its own memory. It also turns -0 into 0, as another process's zeros may have.
        for place, total in zip(places, sum_each([totals[at] for at in places], 0) if places else (), strict=True):
            self._summed[place].grad = total

    def _take_gradients(self) -> Gradients:
        taken = {place: one.grad for place, one in enumerate(self._summed) if one.grad is not None}
        for place in taken:
            self._summed[place].grad = None
        return taken

    def _send(self, places: list[int], group: dist.ProcessGroup) -> Callable[[], Gradients]:
        by_type: dict[torch.dtype, list[int]] = defaultdict(list)
        for place in places:
            by_type[self._summed[place].dtype].append(place)
        flats = ([self._flat(sums, alike) for _, sums in self._sums] for alike in by_type.values())
        futures = [tree_sum(subtrees, self._by_rank, group) for subtrees in flats]

        def received() -> Gradients:
            totals: Gradients = {}
            for alike, future in zip(by_type.values(), futures, strict=True):
                weights = [self._summed[place] for place in alike]
                parts = future.wait().split([weight.numel() for weight in weights])
                totals |= dict(zip(alike, map(_laid_out_like, weights, parts), strict=True))
            return totals

        return received

    def _flat(self, gradients: Gradients, places: list[int]) -> Tensor:
        parts = (gradients[at] if at in gradients else torch.zeros_like(self._summed[at]) for at in places)
        return torch.cat([part.reshape(-1) for part in parts])


def _laid_out_like(weight: Tensor, flat: Tensor) -> Tensor:
    """As autograd lays a gradient out, such as channels_last."""
    if weight.is_contiguous():
        return flat.view(weight.shape)
    copy_into([gradient := torch.empty_like(weight)], [flat.view(weight.shape)])
    return gradient


def _added(first: Gradients, second: Gradients) -> Gradients:
    both = [place for place in first if place in second]
    sums = sum_each([first[place] for place in both], [second[place] for place in both]) if both else ()
    return first | second | dict(zip(both, sums, strict=True))
