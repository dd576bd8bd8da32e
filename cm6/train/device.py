"""Chooses this process's device, makes torch repeat itself on it, and notes what else could change the arithmetic."""

import ctypes
import gc
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

import cm6
from cm6.errors import UserError, as_mistakes
from cm6.files import sha256_file
from cm6.store.identity import describe, differences
from cm6.task import Task
from cm6.torch_private import kept_compiler_flags
from cm6.train.flags import PINNED, kept_flags, read_flags, set_flags
from cm6.train.gpus import choose_device
from cm6.train.randomness import kept_randomness
from cm6.train.team import Team

_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"

_VARIABLES = re.compile(r"(MKL|OMP|GOMP|KMP|OPENBLAS|ONEDNN|DNNL|ATEN|CUBLAS|CUDNN|NVIDIA_TF32|TORCH_ALLOW)\w*")


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    bf16: bool
    gradient_backend: str

    @property
    def name(self) -> str:
        """The device type, down to what selects its kernels: the model, and a CPU's vector instructions too."""
        if self.device.type == "cuda":
            return f"cuda ({torch.cuda.get_device_name(self.device)})"
        features = [torch.cpu.get_capabilities().get("cpu_name"), torch.backends.cpu.get_cpu_capability(), *_cpu_bf16()]
        return f"cpu ({', '.join(filter(None, features))})"

    def environment(self) -> dict[str, str]:
        """What must stay the same, beyond the settings, for a resume to be exact."""
        return {"device": self.name, "cm6": cm6.__version__, "torch": str(torch.__version__)}


def _cpu_bf16() -> list[str]:
    """The CPU's instructions for bf16. Without any, it is emulated and slower than fp32."""
    return [name for name in ("avx512_bf16", "amx_bf16") if torch.cpu.get_capabilities().get(name)]


def _keep_freed_memory() -> None:
    """By default glibc returns a step's activations to the kernel, and the next step faults every page in again."""
    trim_threshold, most_maps, libc = -1, -4, ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(most_maps, 0)  # Its threshold for a map stops at 32 MiB, and logits are larger.


@contextmanager
def in_a_callers_process(device: str = "auto") -> Iterator[None]:
    """Leave the random state and the flags as they were, for a caller whose program goes on."""
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        raise UserError("Under autocast, cm6 would go on using the first weights. Set train.precision instead.")
    if (default := torch.get_default_device()).type != "cpu":
        raise UserError(
            f"torch's default device is {default}, and cm6 builds a task on the CPU and then moves it. Leave out "
            "torch.set_default_device, and in forward make new tensors on the batch's device."
        )
    gpus = device != "cpu" and torch.cuda.is_available()
    with ExitStack() as undo, as_mistakes(), kept_randomness(gpus), torch.inference_mode(False), torch.enable_grad():
        undo.callback(gc.collect)  # Frees the process group, on which a later fork, as for a DataLoader, could hang.
        undo.enter_context(kept_compiler_flags())
        undo.enter_context(kept_flags())
        undo.callback(os.environ.update, {name: value for name, value in os.environ.items() if name == _WORKSPACE})
        if torch.cuda.is_initialized():
            undo.callback(torch.cuda.set_device, torch.cuda.current_device())
        yield


def set_up_hardware(wanted: str, precision: str, threads: int, team: Team) -> Hardware:
    """`wanted` is `run.device`."""
    _keep_freed_memory()
    # Since 2.10, torch repeats itself without this. It could only change cuBLAS's kernels between two launches, and
    # torch 2.11 would parse it at every matrix product.
    os.environ.pop(_WORKSPACE, None)
    torch.set_num_threads(threads)
    set_flags(PINNED)

    device = choose_device(wanted, team.local_rank, "run.device")
    if device.type == "cpu":
        return Hardware(device, precision == "bf16" or (precision == "auto" and bool(_cpu_bf16())), "gloo")
    torch.cuda.set_device(device)
    bf16 = precision == "bf16" or (precision == "auto" and torch.cuda.is_bf16_supported(including_emulation=False))
    # NCCL refuses two processes on one GPU.
    return Hardware(device, bf16, "nccl" if team.local_size <= torch.cuda.device_count() else "gloo")


def circumstances(task: Task) -> dict[str, str]:
    """The usual suspects. No list could be complete, which is why the step itself is measured."""
    found = {name: value for name, value in os.environ.items() if _VARIABLES.fullmatch(name)}
    found |= {"NumPy": np.__version__} | {name: str(value) for name, value in read_flags().items()}
    classes = {one for module in task.modules() for one in type(module).__mro__}
    homes = {one.__module__ for one in classes if not one.__module__.startswith("torch.")}
    for file in filter(None, (getattr(sys.modules.get(home), "__file__", None) for home in sorted(homes))):
        with suppress(OSError):
            found[f"the sha256 of {Path(file).name}"] = sha256_file(Path(file))[:12]
    return found


def known_differences(
    there: dict[str, str], then: dict[str, str] | None, here: dict[str, str], now: dict[str, str]
) -> str:
    """Between two environments, each with its circumstances. It is a sentence without its full stop."""
    noted = differences(then or now, now)
    for name in now.keys() ^ (then or now).keys():
        if name.startswith("torch."):  # a flag that only one of two versions has
            del noted[name]
    changes = differences(there, here) | noted
    if not changes:
        return "Nothing that cm6 notes differs, so look for hidden state, and at the code that the task calls"
    return f"What is known to differ: {describe(changes, 'in the run', 'now', most=8)}"
