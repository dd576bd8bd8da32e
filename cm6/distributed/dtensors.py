"""Tensors whose rows are divided among the processes, and arithmetic on them that no division can change."""

import math
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

_WORDS = {1: torch.uint8, 2: torch.int16}  # by their bytes
_CHUNK = {"cpu": 1 << 17, "cuda": 1 << 25}  # values that are worked on at once
_PRODUCT_BITS = 30  # so that 2³² of them fit an int64


def own_rows(tensor: Tensor) -> Tensor:
    """All, of one that isn't sharded."""
    if not isinstance(tensor, DTensor):
        return tensor.detach()
    with torch.no_grad():
        return tensor.to_local().detach()


def sharded_like(weight: Any, whole: Any) -> Any:
    """If the weight is sharded and has its shape. Every process has all of it, so nothing is sent."""
    if not (isinstance(weight, DTensor) and isinstance(whole, Tensor) and whole.shape == weight.shape):
        return whole
    return distribute_tensor(whole.to(weight.device), weight.device_mesh, weight.placements, src_data_rank=None)


def rows_of(weight: Tensor, whole: Tensor) -> Tensor:
    """Of a tensor that is shaped like the weight, the rows that this process holds of the weight, on its device."""
    if isinstance(weight, DTensor):
        mesh = weight.device_mesh
        whole = whole[mesh.get_local_rank() * -(-len(whole) // mesh.size()) :][: len(own_rows(weight))]
    return whole.to(weight.device)


def spread_like(weight: Tensor, own: Tensor) -> Tensor:
    """From each process's `rows_of` a tensor, that tensor, which is sharded if the weight is."""
    if not isinstance(weight, DTensor):
        return own
    return DTensor.from_local(own, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride())


def whole_of(tensor: Tensor) -> Tensor:
    """Every process calls it."""
    return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


def inner_products(firsts: Iterable[Tensor], seconds: Iterable[Tensor], group: dist.ProcessGroup | None) -> Tensor:
    """Of each pair, in float64. With a `group`, the tensors are its processes' own rows.

    Each product is then rounded to a whole number of some tiny part of the largest, and those add exactly.
    """
    pairs = zip(firsts, seconds, strict=True)
    if group is None:
        return torch.stack([torch.dot(first.flatten(), second.flatten()) for first, second in pairs]).double()
    products = [(first * second).flatten() for first, second in pairs]
    largest = torch.stack([one.abs().max() if len(one) else one.new_zeros(()) for one in products]).float()
    dist.all_reduce(largest := largest.nan_to_num(math.inf, math.inf), dist.ReduceOp.MAX, group)
    factors = 2**_PRODUCT_BITS / largest.clamp(min=1e-28)
    sums = torch.zeros_like(factors, dtype=torch.int64)
    for product, factor, total in zip(products, factors, sums, strict=True):
        for part in product.split(_CHUNK[product.device.type]):
            total += (part * factor).round_().long().sum()
    dist.all_reduce(sums, group=group)
    return sums / factors.double()


def checksums(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Of the bits of each one's own rows. They are added on the device, so this is cheap."""
    sums = torch.zeros(len(tensors), dtype=torch.int64).to(device)
    for tensor, total in zip(map(own_rows, tensors), sums, strict=True):
        words = tensor.flatten().contiguous().view(_WORDS.get(tensor.element_size(), torch.int32))
        for part in words.split(_CHUNK["cuda"] if words.is_cuda else 1 << 22):  # The sum would widen all of them.
            total += part.sum()
    return sums


def exact_norm(tensors: Sequence[Tensor], group: dist.ProcessGroup) -> Tensor:
    """Each square is rounded to a whole number of some tiny part of its tensor's largest, and those add exactly."""
    flats = [own_rows(tensor).flatten() for tensor in tensors]
    ends = [torch.stack(flat.aminmax()).float() if len(flat) else flat.new_zeros(2).float() for flat in flats]
    largest = torch.stack(ends).abs().nan_to_num(math.inf, math.inf).amax(1)
    dist.all_reduce(largest, dist.ReduceOp.MAX, group)
    roots = torch.tensor([2 ** ((61 - tensor.numel().bit_length()) // 2) for tensor in tensors])
    factors = roots.to(largest.device, non_blocking=True) / largest.clamp(min=1e-25)
    sums = torch.zeros_like(factors, dtype=torch.int64)
    for flat, factor, total in zip(flats, factors, sums, strict=True):
        for part in flat.split(_CHUNK[flat.device.type]):
            total += (part.float() * factor).square_().round_().long().sum()
    dist.all_reduce(sums, group=group)
    return (sums / factors.double().square()).sum().sqrt().float()


class HostGather:
    """FSDP's gather on a CPU, in place and in buffers that are used again. New ones would fill the heap with holes."""

    def __init__(self) -> None:
        self._free: dict[int, list[Tensor]] = defaultdict(list)  # by their bytes

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        free = self._free[length := math.prod(size) * dtype.itemsize]
        buffer = free.pop() if free else torch.empty(length, dtype=torch.uint8)
        lent = torch.empty(0, dtype=dtype).set_(buffer.untyped_storage()).resize_(*size)
        weakref.finalize(lent, free.append, buffer)  # Its views keep it alive.
        return lent

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, async_op: bool) -> None:
        """The input is this process's part of the output."""
        parts = enumerate(output_tensor.chunk(group.size()))
        for work in [dist.broadcast(part, rank, group, async_op=True) for rank, part in parts]:
            work.wait()
