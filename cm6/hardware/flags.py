"""torch's global flags that bear on arithmetic.

Those that could make one launch differ from the next are pinned. The others only choose a way to round, such as TF32,
so they stay as the script has set them, as in plain PyTorch, and are recorded. A caller gets all of them back.
"""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from operator import attrgetter
from typing import Any

import torch
import torch.utils.deterministic
from torch import nn

Values = Mapping[str, Any]  # by the name of the flag

_OVERRULED = "overruled"  # the value of an older flag for TF32 that a newer one contradicts
_DETERMINISTIC = "torch.use_deterministic_algorithms"
_MHA_FASTPATH = "torch.backends.mha.set_fastpath_enabled"
_TRITON_OPERATIONS = "torch.backends.python_native.triton.enabled"

# On a GPU. From torch 2.13, Triton runs some eager operations, such as the outer products in the board model's
# backward pass and in a rotary embedding. It needs a C compiler and Python's headers, which a compute node may lack.
WITHOUT_A_COMPILER: Values = {_TRITON_OPERATIONS: False}

PINNED: Values = {
    _DETERMINISTIC: {"mode": True, "warn_only": False},
    "torch.utils.deterministic.fill_uninitialized_memory": False,
    "torch.backends.cudnn.benchmark": False,  # It times the kernels, and the fastest may be another at the next launch.
    _MHA_FASTPATH: False,  # In eval mode, it would overlook a CPU's autocast and fail.
    **WITHOUT_A_COMPILER,
}

# Of torch.backends. A precision that isn't set follows an earlier one, so the order matters.
_BACKENDS = (
    *(f"{part}fp32_precision" for part in ("", "cudnn.", "cuda.matmul.", "cudnn.conv.", "cudnn.rnn.")),
    *(f"mkldnn.{part}.fp32_precision" for part in ("matmul", "conv", "rnn")),
    *("cuda.matmul.allow_fp16_accumulation", "cuda.matmul.prefer_cublaslt_grouped_gemm"),
    *("cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic", "cudnn.depthwise_kernel"),
    *("mkldnn.enabled", "mkldnn.deterministic", "opt_einsum.enabled", "opt_einsum.strategy"),
    "python_native.triton.enabled",
)
WITHOUT_TF32: Values = {
    "the precision of fp32 products": "highest",
    "torch.backends.cudnn.allow_tf32": False,
    **{f"torch.backends.{name}": "ieee" for name in _BACKENDS if name.endswith("fp32_precision")},
}
_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d


@dataclass(frozen=True)
class _Flag:
    read: Callable[[], Any]
    write: Callable[[Any], object]


def _attribute(name: str) -> _Flag:
    path, _, last = name.removeprefix("torch.").rpartition(".")
    owner = partial(attrgetter(path), torch)  # This version of torch may lack it.
    return _Flag(lambda: getattr(owner(), last), lambda new: setattr(owner(), last, new))


def _reduction(name: str) -> _Flag:
    """It is set together with its `_split_k`."""
    matmul = torch.backends.cuda.matmul
    return _Flag(partial(attrgetter(name, f"{name}_split_k"), matmul), partial(setattr, matmul, name))


def _read_deterministic() -> dict[str, bool]:
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    return {"mode": torch.are_deterministic_algorithms_enabled(), "warn_only": warn_only}


def _older(flag: _Flag) -> _Flag:
    """torch refuses to read it while an `fp32_precision` says otherwise. Writing it changes some of those."""

    def read() -> Any:
        try:
            return flag.read()
        except RuntimeError:
            return _OVERRULED

    return _Flag(read, lambda new: new == _OVERRULED or flag.write(new))


def _write_precision(flag: _Flag, value: str) -> None:
    """If it would follow a more general flag to that value, it is left to follow."""
    flag.write("none")
    if flag.read() != value:
        flag.write(value)


@cache
def _flags() -> dict[str, _Flag]:
    """Those that this version of torch has."""
    cuda, mha = torch.backends.cuda, torch.backends.mha
    attributes = [f"torch.backends.{name}" for name in _BACKENDS]
    flags = {name: _attribute(name) for name in (*attributes, "torch.utils.deterministic.fill_uninitialized_memory")}
    for kind in ("fp16", "bf16"):
        name = f"allow_{kind}_reduced_precision_reduction"
        flags[f"torch.backends.cuda.matmul.{name}"] = _reduction(name)
    for kernel in ("flash", "mem_efficient", "math", "cudnn"):
        name = f"enable_{kernel}_sdp"
        flags[f"torch.backends.cuda.{name}"] = _Flag(getattr(cuda, f"{kernel}_sdp_enabled"), getattr(cuda, name))
    for name in ("preferred_blas_library", "preferred_linalg_library"):
        flags[f"torch.backends.cuda.{name}"] = _Flag(getattr(cuda, name), getattr(cuda, name))
    matmul_precision = _Flag(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision)
    flags |= {
        "the precision of fp32 products": _older(matmul_precision),
        "torch.backends.cudnn.allow_tf32": _older(_attribute("torch.backends.cudnn.allow_tf32")),
        "torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp": _Flag(
            cuda.fp16_bf16_reduction_math_sdp_allowed, cuda.allow_fp16_bf16_reduction_math_sdp
        ),
        _DETERMINISTIC: _Flag(_read_deterministic, lambda new: torch.use_deterministic_algorithms(**new)),
        _MHA_FASTPATH: _Flag(mha.get_fastpath_enabled, mha.set_fastpath_enabled),
        "torch.set_num_threads": _Flag(torch.get_num_threads, torch.set_num_threads),
        "torch.set_default_dtype": _Flag(torch.get_default_dtype, torch.set_default_dtype),
        "torch.set_flush_denormal": _Flag(lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
    }
    present = {}
    for name, flag in flags.items():
        with suppress(AttributeError):
            flag.read()
            present[name] = flag
    return present


def read_flags() -> dict[str, Any]:
    return {name: flag.read() for name, flag in _flags().items()}


def set_flags(values: Values) -> None:
    for name, flag in 2 * list(_flags().items()):  # The second round undoes what the older flags did to the newer.
        if name in values and flag.read() != values[name]:
            write = partial(_write_precision, flag) if name.endswith("fp32_precision") else flag.write
            write(values[name])


@contextmanager
def kept_flags(names: Iterable[str] | None = None) -> Iterator[None]:
    """Leave these flags as they were. By default, all."""
    before = {name: value for name, value in read_flags().items() if names is None or name in names}
    try:
        yield
    finally:
        set_flags(before)


@contextmanager
def differentiable_in_eval_mode(task: nn.Module) -> Iterator[None]:
    """cuDNN's RNNs have a backward pass only in training mode, so a task with an RNN does without cuDNN here."""
    without_cudnn = {"torch.backends.cudnn.enabled": False} if _has_rnns(task) else {}
    with kept_flags(without_cudnn):
        set_flags(without_cudnn)
        yield


def _has_rnns(task: nn.Module) -> bool:
    return any(isinstance(part, nn.RNNBase) for part in task.modules())


def shortened_fp32(task: nn.Module, device: torch.device) -> dict[str, list[str]]:
    """The task's kinds of operation that may round their fp32 inputs, by the format: TF32 or bf16."""
    has_convolutions = any(isinstance(part, _CONVOLUTIONS) for part in task.modules())
    has_rnns = _has_rnns(task)
    kinds = {"matrix products": ("matmul", True), "convolutions": ("conv", has_convolutions), "RNNs": ("rnn", has_rnns)}
    found: dict[str, list[str]] = {}
    for kind, (operation, is_used) in kinds.items():
        if is_used and (short := _short_format(operation, device)):
            found.setdefault(short, []).append(kind)
    return found


def _short_format(operation: str, device: torch.device) -> str | None:
    """The one that the flags allow, if the device has it."""
    flags = read_flags()
    if device.type == "cuda":
        by_cudnn = operation != "matmul" and flags["torch.backends.cudnn.enabled"]
        allowed = flags[f"torch.backends.{f'cudnn.{operation}' if by_cudnn else 'cuda.matmul'}.fp32_precision"]
        has_tf32 = torch.cuda.get_device_capability(device) >= (8, 0) and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
        return "TF32" if allowed == "tf32" and has_tf32 else None
    allowed, has = flags[f"torch.backends.mkldnn.{operation}.fp32_precision"], torch.cpu.get_capabilities().get
    if allowed == "bf16" and has("amx_bf16"):  # oneDNN takes up the offer only with AMX.
        return "bf16"
    return "TF32" if allowed == "tf32" and has("amx_fp16") else None
