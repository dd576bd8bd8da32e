"""Every name that cm6 takes from torch although torch makes no promise about it. A test calls each."""

import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, Self, TypeVar

import torch
import torch._dynamo
import torch._inductor.config
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader
from torch.utils.data._utils import signal_handling

Function = TypeVar("Function", bound=Callable[..., Any])

# Inductor likes to time several forms of a kernel and keep the fastest. The forms may round differently, and another
# launch may time them otherwise. These also overrule the TORCHINDUCTOR_* variables that would turn the timing on.
UNTIMED = {
    "deterministic": True,
    "triton.autotune_pointwise": False,
    "max_autotune": False,
    "max_autotune_gemm": False,
    "max_autotune_pointwise": False,
    "coordinate_descent_tuning": False,
    "benchmark_fusion": False,
}

_TRACING = {
    "optimize_ddp": False,  # It would cut the graph at each of DDP's buckets.
    "recompile_limit": 256,
    "fail_on_recompile_limit_hit": True,  # Past the limit, which shapes run uncompiled would depend on the launch.
}


@contextmanager
def kept_compiler_flags() -> Iterator[None]:
    """Leave those that cm6 sets as they were."""
    tracing = {name: getattr(torch._dynamo.config, name) for name in _TRACING}
    deterministic = {"deterministic": torch._inductor.config.deterministic}
    with torch._dynamo.config.patch(tracing), torch._inductor.config.patch(deterministic):
        yield


def compile_untimed(function: Function, cuda_graphs: bool = False) -> Function:
    """With a graph for each shape of input, and the same kernels at every launch.

    With `cuda_graphs`, the next step overwrites what the function has returned.
    """
    for name, value in _TRACING.items():
        setattr(torch._dynamo.config, name, value)
    options: dict[str, Any] = UNTIMED | {"triton.cudagraphs": cuda_graphs}
    return torch.compile(function, dynamic=False, options=options)  # type: ignore[return-value]


def mark_static(tensor: Tensor) -> Tensor:
    """Promise that this tensor stays where it is, so that a CUDA graph may change it in place."""
    torch._dynamo.mark_static_address(tensor)
    return tensor


def stop_timing(ddp: DistributedDataParallel) -> None:
    """After its first ten steps, DDP would still wait for the GPU at every hundredth, to time itself."""
    ddp._set_ddp_runtime_logging_sample_rate(2**31 - 1)


def hide_from_ddp(module: nn.Module, names: list[str]) -> None:
    """DDP would begin by broadcasting these buffers."""
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, names)


def dead_workers(batches: Any) -> list[int]:
    """Of a DataLoader's iterator. A worker's connections break a moment before it has ended."""
    for worker in batches._workers:
        worker.join(1 / len(batches._workers))
    return [number for number, worker in enumerate(batches._workers) if worker.exitcode]


@contextmanager
def running_workers(loader: DataLoader[Any]) -> Iterator[Iterator[Any]]:
    """Its iterator, whose workers end with this block: they hold the lock of the run's folder.

    The death of one shows when its batch is due. torch's handler of SIGCHLD would raise wherever the trainer is.
    """
    batches: Any = iter(loader)
    signal_handling._remove_worker_pids(id(batches))
    batches._worker_pids_set = False
    try:
        yield batches
    finally:
        batches._shutdown_workers()
        for worker in batches._workers:
            worker.kill()


# For lists of tensors. Each takes a GPU a few launches, however many there are. All but the sum work in place.
add_each: Callable[..., Any] = torch._foreach_add_
sum_each: Callable[..., Any] = torch._foreach_add
copy_into: Callable[..., Any] = torch._foreach_copy_
scale_each: Callable[..., Any] = torch._foreach_mul_


def copy_each(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return torch._foreach_mul(list(tensors), 1)


@cache
def autocast_grouped_products() -> None:
    """Autocast overlooks the product that runs a layer's experts, which would stay in fp32."""
    for device in ("cpu", "cuda"):
        torch.library.register_autocast("aten::_grouped_mm", device, torch.bfloat16)


def gather_as(unit: Any, shards: Collection[Tensor], dtype: torch.dtype | None) -> None:
    """From now on, or with None in their own type.

    FSDP's own policy is for all of a unit's weights, and is fixed before its first pass.
    The unit must be in shards. Each of these weights will be a new object when it is whole.
    """
    for weight in unit._get_fsdp_state()._fsdp_param_group.fsdp_params:
        if weight.sharded_param in shards:
            weight.param_dtype, weight.all_gather_outputs = dtype, []
            vars(weight).pop("_unsharded_param", None)


# Under this, no subclass of Tensor hears of an operation.
without_subclasses: Callable[[], Any] = torch._C.DisableTorchFunctionSubclass


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def fused_attention() -> list[tuple[Any, Any]]:
    """Each kernel's forward and backward operation."""
    kernels = "flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention"
    names = [f"_scaled_dot_product_{kernel}" for kernel in kernels]
    return [(getattr(torch.ops.aten, name), getattr(torch.ops.aten, f"{name}_backward")) for name in names]


class _UncopiedMode(FakeTensorMode):
    """A deep copy of a tensor without values, as of a layer by peft or `AveragedModel`, would copy its mode too.

    The mode holds raw weak references to storages, which both copies would release. That corrupts the heap.
    """

    def __deepcopy__(self, memo: Any) -> Self:
        return self


def without_values() -> Any:
    """Tensors that are made under this take no memory, and neither does what is later computed from them."""
    return _UncopiedMode(allow_non_fake_inputs=True)


class PeakMemory(TorchDispatchMode):
    """Of the tensors without values that are made under it."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.bytes = self._live = 0

    def __torch_dispatch__(self, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = function(*arguments, **keywords or {})
        given = {id(one.untyped_storage()) for one in arguments if isinstance(one, Tensor)}
        for one in result if isinstance(result, tuple | list) else [result]:
            if isinstance(one, FakeTensor) and id(storage := one.untyped_storage()) not in given:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self._live += size
        self.bytes = max(self.bytes, self._live)


class BeforeEachOperation(TorchDispatchMode):
    def __init__(self, call: Callable[[Any, Any], object]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._call = call

    def __torch_dispatch__(self, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        self._call(function, arguments)
        return function(*arguments, **keywords or {})
