"""`train.shard`: FSDP2 holds the weights in shards and gathers a block at a time, and this adds up their gradients.

FSDP's own reduction would add the lanes in an order that depends on the number of processes, and needs every lane to
use the same parameters. So each gradient is taken as it appears, and its rows go to the process that holds them. In
round k, process r of W runs lane kW + r, and each adds its rows from left to right, ((0 + 1) + 2) + ..., whatever W is.
"""

import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy

from cm6.distributed.dtensors import HostGather, checksums, own_rows, spread_like
from cm6.distributed.fsdp_bf16 import Uses, Watched, may_be_narrowed
from cm6.distributed.world import World
from cm6.errors import UserError
from cm6.hardware.device import Hardware
from cm6.store.nested import leaves, snapshot, with_leaves
from cm6.store.tensor_files import Spread
from cm6.task import Task
from cm6.torch_private import gather_as, is_view


def units_of(root: nn.Module, task: Task) -> dict[nn.Module, list[str]]:
    """The task's blocks and then the root, each with the names of the parameters that are gathered for it."""
    units = {block: [name for name, _ in block.named_parameters()] for block in task.sharded_blocks()}
    in_blocks = [weight for block in units for weight in block.parameters()]
    if len(taken := set(in_blocks)) < len(in_blocks) or not set(units) <= set(task.modules()):
        raise UserError("The task's sharded_blocks() must be submodules of the task, and no two may share a parameter.")
    for name, weight in task.named_parameters():
        if is_lazy(weight) or weight.is_complex() or not (weight.ndim and weight.is_contiguous()):
            raise UserError(
                f"train.shard divides a weight's rows, so {name} must be real, contiguous and not lazy. "
                "Give a scalar the shape (1,)."
            )
    return units | {root: [name for name, weight in root.named_parameters() if weight not in taken]}


class ShardedModel:
    """Every process must call the same blocks in the same order, also for a lane that has no rows."""

    def __init__(self, root: nn.Module, task: Task, hardware: Hardware, world: World) -> None:
        self.group = dist.new_group(backend=hardware.gradient_backend, timeout=world.timeout)
        self._saving = dist.new_group(backend="gloo", timeout=world.timeout)  # for the thread that writes checkpoints
        self._root, self._device, self._names = root, hardware.device, units_of(root, task)
        warnings.filterwarnings("ignore", r".*\(FSDPTaskRunner\) returned a view")  # cm6 changes no loss in place.
        gather = HostGather()
        mesh = DeviceMesh.from_group(self.group, hardware.device.type)
        for unit, names in self._names.items():
            for weight in map(unit.get_parameter, names):
                if task.widens and weight.dtype == torch.bfloat16:
                    weight.data = weight.data.float()
            fully_shard(unit, mesh=mesh, reshard_after_forward=unit is not root)
            if hardware.device.type == "cpu":
                unit.set_custom_all_gather(gather)  # type: ignore[operator]
            unit.register_forward_pre_hook(self._before, prepend=True)
            unit.register_forward_pre_hook(self._watch)
            unit.register_forward_hook(self._after, prepend=True)
        self._shards = {unit: list(map(unit.get_parameter, names)) for unit, names in self._names.items()}
        self._wholes: dict[Tensor, Tensor] = {}  # by shard, once it has been gathered
        self._hooked: set[Tensor] = set()  # those of them whose gradients are taken
        self._in_forward = False
        in_blocks = {shard for unit in self._names if unit is not root for shard in self._shards[unit]}
        named = task.named_parameters() if hardware.bf16 else ()
        self._uses: dict[Tensor, Uses] = {
            one: Uses(name) for name, one in named if one in in_blocks and may_be_narrowed(one)
        }
        self._usual: dict[tuple[str, bool], list[nn.Module]] = {}  # the order of the first pass, by its kind
        self._called: dict[str, list[nn.Module]] = {"forward": [], "backward": []}
        self._gradients: dict[Tensor, Tensor] = {}  # whole ones that this lane has yet to send, by shard
        self._sums: dict[Tensor, Tensor] = {}  # of this process's rows, during a step
        self._unsent: list[nn.Module] = []
        self._counts = False  # Is the pass that of a lane with rows?
        self.reached: set[Tensor] = set()  # by the last backward pass

    def _follow(self, kind: str, unit: nn.Module | None) -> None:
        """Blocks of one size would otherwise be put together from each other's shards. None ends the pass."""
        called, key = self._called[kind], (kind, self._root.training)
        if unit is not None:
            called.append(unit)
        usual = self._usual.setdefault(key, called) if unit is None else self._usual.get(key, called)[: len(called)]
        if called != usual:
            raise UserError(
                f"The task's {kind} pass goes through other blocks than it did before, so the processes can't gather "
                "them together. Let its sharded_blocks() give only parts that every batch uses alike."
            )

    def _before(self, unit: nn.Module, _: Any) -> None:
        if unit is self._root:
            self._in_forward, self._called, self.reached = True, {"forward": [], "backward": []}, set()
            for uses in self._uses.values():
                uses.products = 0
        elif self._in_forward:  # and not in a checkpoint's second run
            self._follow("forward", unit)

    def _watch(self, unit: nn.Module, _: Any) -> None:
        """Its parameters are whole now, and FSDP uses the same objects each time."""
        for name, shard in zip(self._names[unit], self._shards[unit], strict=True):
            if shard not in self._wholes:
                whole = self._wholes[shard] = unit.get_parameter(name)
                if shard in self._uses:
                    Watched.watch(whole, self._uses[shard])
            if shard.requires_grad and shard not in self._hooked:
                self._hooked.add(shard)
                self._wholes[shard].register_post_accumulate_grad_hook(partial(self._take, shard))

    def narrow(self, world: World) -> None:
        """Once the checks before step 1 have shown each weight's uses. Every process calls it, once."""
        by_rank = world.gather({uses.name for uses in self._uses.values() if uses.can_be_narrowed})
        agreed = set.intersection(*by_rank)
        for shard, uses in list(self._uses.items()):
            if uses.name in agreed:
                uses.is_narrowed = True
            else:
                del self._uses[shard]
                if shard in self._wholes:
                    self._wholes[shard].__class__ = nn.Parameter
        self._gather_as(self._uses, torch.bfloat16)

    def _gather_as(self, chosen: Collection[Tensor], dtype: torch.dtype | None) -> None:
        for unit, shards in self._shards.items():
            if own := {shard for shard in shards if shard in chosen}:
                unit.reshard()  # type: ignore[operator]
                gather_as(unit, own, dtype)
        for shard in chosen:
            self._wholes.pop(shard, None)
            self._hooked.discard(shard)

    @contextmanager
    def not_narrowed(self) -> Iterator[None]:
        """For passes without autocast."""
        narrowed, self._uses = self._uses, {}
        self._gather_as(narrowed, None)
        yield
        self._uses = narrowed
        self._gather_as(narrowed, torch.bfloat16)

    def forget_order(self) -> None:
        """Before and after passes with another loss than the task's, which may go through other blocks."""
        self._usual.clear()

    def _take(self, shard: Tensor, whole: Tensor) -> None:
        gradient, whole.grad = whole.grad, None
        self.reached.add(shard)
        if self._counts and gradient is not None:
            self._gradients[shard] = self._gradients[shard] + gradient if shard in self._gradients else gradient

    def _after(self, unit: nn.Module, _: Any, output: Any) -> Any:
        if unit is self._root:
            self._in_forward = False
            for uses in self._uses.values():
                uses.products = None
            self._follow("forward", None)
            return output
        if isinstance(output, Tensor) and is_view(output):  # Changed in place, a view would lose its hooks.
            output = output.clone()
        tensors = [one for _, one in leaves(output) if isinstance(one, Tensor) and one.requires_grad]
        if self._in_forward and tensors:
            reach = partial(self._reach, len(self._called["forward"]))
            torch.autograd.graph.register_multi_grad_hook(tensors, reach, mode="any")
        return output

    def _reach(self, calls: int, _: Any) -> None:
        """Autograd goes back through the calls in order, so it is done with the blocks that only later ones used."""
        called = self._called["forward"]
        self._follow("backward", called[calls - 1])
        self._send(lambda unit: unit is not self._root and unit not in called[:calls])

    def _send(self, is_done: Callable[[nn.Module], bool]) -> None:
        for unit in [unit for unit in self._unsent if is_done(unit)]:
            self._unsent.remove(unit)
            for shard in (shard for shard in self._shards[unit] if shard.requires_grad):
                whole, size, total = self._gradients.pop(shard, None), self.group.size(), self._sums[shard]
                dtype = torch.bfloat16 if shard in self._uses else total.dtype
                sent = total.new_zeros(shard.shape, dtype=dtype) if whole is None else whole.contiguous()
                if lacking := -len(shard) % size:
                    sent = torch.cat([sent, sent.new_zeros(lacking, *shard.shape[1:])])
                received = torch.empty_like(sent) if size > 1 else sent
                if size > 1:
                    dist.all_to_all_single(received, sent, group=self.group)
                for of_a_lane in received.chunk(size):
                    total += of_a_lane[: len(total)]

    def settle(self) -> None:
        """After a pass, with or without a backward one, the weights are shards again."""
        self._root.reshard()  # type: ignore[operator]

    def begin(self, parameters: list[nn.Parameter], tally: Tensor) -> None:
        """Of a step. `tally` gets each lane's Σ weight for a gradient."""
        self._parameters, self._tally, self._total = parameters, tally, torch.zeros_like(tally)
        for weight in (*parameters, tally):
            weight.grad = None
        self._sums = {weight: torch.zeros_like(own_rows(weight)) for weight in parameters}

    def begin_lane(self, has_rows: bool) -> None:
        self._counts, self._unsent = has_rows, list(self._names)

    def end_lane(self, is_last: bool) -> list[bool]:
        """Return which parameters the lane used. After the last, they have the step's sums."""
        self._follow("backward", None)
        self.settle()
        self._send(lambda _: True)
        if (tally := self._tally).requires_grad:
            by_lane = tally.new_empty(self.group.size(), 1)
            own = torch.zeros_like(tally) if tally.grad is None else tally.grad
            dist.all_gather(list(by_lane), own[None], self.group)
            self._total = sum(by_lane[:, 0], self._total)
            tally.grad = self._total if is_last else None
        for weight in self._parameters if is_last else ():
            weight.grad = spread_like(weight, self._sums.pop(weight))
        counted, self._counts = self._counts, False
        return [counted and weight in self.reached for weight in self._parameters]

    def snapshot(self, tensor: DTensor) -> Tensor | Spread:
        own = snapshot(own_rows(tensor))
        return Spread(own, tensor.shape, self._saving) if self.group.size() > 1 else own

    def with_checksums(self, state: Any) -> Any:
        """In place of its sharded tensors. They are the same on every process, and on any number."""
        sharded = {name: leaf for name, leaf in leaves(state) if isinstance(leaf, DTensor)}
        dist.all_reduce(sums := checksums(list(sharded.values()), self._device), group=self.group)
        return with_leaves(state, dict(zip(sharded, sums.tolist(), strict=True)).get)
