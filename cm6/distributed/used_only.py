"""Adds up the gradients of whichever parameters a pass has used, after its last lane.

DDP is built for one set of parameters, and exchanges all of them. This is for a task that has several losses, or that
freezes and unfreezes parameters. It follows the same tree, but its exchange doesn't overlap the backward pass.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from cm6.distributed.guard import cm6s_own_collectives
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
        copy_lanes: bool = False,
    ) -> None:
        """`totals` are summed like gradients. `copy_lanes` is for CUDA graphs, which overwrite a lane's."""
        self.group, self.parameters = group, parameters
        self._module, self._summed, self._world, self._copy_lanes = module, [*parameters, *totals], world, copy_lanes
        self._lanes, self._own, self._by_rank = lanes, world.own_lanes(lanes), subtrees_by_rank(lanes, world.size)
        self._sums: list[tuple[range, Gradients]] = []

    def begin_lane(self, lane: int, has_rows: bool) -> None:
        if lane == self._own[0]:
            self._take_gradients()

    def forward(self, lane: int, batch: Any, rows: int) -> Any:
        return self._module.forward(batch, rows)

    def end_lane(self, lane: int) -> list[bool]:
        """An unused parameter is left without a gradient, so the caller has none to take away."""
        own = self._take_gradients()
        if self._copy_lanes and own:
            own = dict(zip(own, copy_each(list(own.values())), strict=True))
        self._sums = joined([*self._sums, (range(lane, lane + 1), own)], self._lanes, _added)
        if lane == self._own[-1]:
            subtrees, self._sums = [sums for _, sums in self._sums], []
            totals = self._exchanged(subtrees, self.group) if self.group else subtrees[0]
            # Adding 0 gives each its own memory. It also turns -0 into 0, as another process's zeros may have.
            for place, total in zip(totals, sum_each(list(totals.values()), 0) if totals else (), strict=True):
                self._summed[place].grad = total
        return [True] * len(self.parameters)

    def _take_gradients(self) -> Gradients:
        taken = {place: one.grad for place, one in enumerate(self._summed) if one.grad is not None}
        for place in taken:
            self._summed[place].grad = None
        return taken

    def _exchanged(self, subtrees: list[Gradients], group: dist.ProcessGroup) -> Gradients:
        with cm6s_own_collectives():
            own = set().union(*subtrees)
            used = self._world.begin_maximum([place in own for place in range(len(self._summed))])()
        by_type: dict[torch.dtype, list[int]] = defaultdict(list)
        for place, weight in enumerate(self._summed):
            if used[place]:
                by_type[weight.dtype].append(place)
        totals: Gradients = {}
        for places in by_type.values():
            weights = [self._summed[place] for place in places]
            flats = [self._flat(gradients, places) for gradients in subtrees]
            flat = tree_sum(flats, self._by_rank, group).wait()
            parts = zip(flat.split([weight.numel() for weight in weights]), weights, strict=True)
            totals |= dict(zip(places, (_laid_out_like(weight, part) for part, weight in parts), strict=True))
        return totals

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
