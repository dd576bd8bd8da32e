"""Chooses this process's device, and makes torch repeat itself on it."""

import ctypes
import os
from dataclasses import dataclass

import torch

import cm6
from cm6.hardware.flags import PINNED, set_flags
from cm6.hardware.gpus import choose_device

WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    bf16: bool
    gradient_backend: str

    @property
    def name(self) -> str:
        return device_name(self.device)

    def environment(self) -> dict[str, str]:
        """What must stay the same, beyond the settings, for a resume to be exact."""
        return {"device": self.name, "cm6": cm6.__version__, "torch": str(torch.__version__)}


def device_name(device: torch.device) -> str:
    """Its type, down to what selects its kernels: the model, and a CPU's vector instructions too."""
    if device.type == "cuda":
        return f"cuda ({torch.cuda.get_device_name(device)})"
    features = [torch.cpu.get_capabilities().get("cpu_name"), torch.backends.cpu.get_cpu_capability(), *_cpu_bf16()]
    return f"cpu ({', '.join(filter(None, features))})"


def _cpu_bf16() -> list[str]:
    """The CPU's instructions for bf16. Without any, it is emulated and slower than fp32."""
    return [name for name in ("avx512_bf16", "amx_bf16") if torch.cpu.get_capabilities().get(name)]


def _keep_freed_memory() -> None:
    """By default glibc returns a step's activations to the kernel, and the next step faults every page in again."""
    trim_threshold, most_maps, libc = -1, -4, ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(most_maps, 0)  # Its threshold for a map stops at 32 MiB, and logits are larger.


def set_up_hardware(wanted: str, precision: str, threads: int, local_rank: int = 0, local_size: int = 1) -> Hardware:
    """`wanted` is `run.device`."""
    _keep_freed_memory()
    # Since 2.10, torch repeats itself without this. It could only change cuBLAS's kernels between two launches, and
    # torch 2.11 would parse it at every matrix product.
    os.environ.pop(WORKSPACE, None)
    torch.set_num_threads(threads)
    set_flags(PINNED)

    device = choose_device(wanted, local_rank, "run.device")
    if device.type == "cpu":
        return Hardware(device, precision == "bf16" or (precision == "auto" and bool(_cpu_bf16())), "gloo")
    torch.cuda.set_device(device)
    bf16 = precision == "bf16" or (precision == "auto" and torch.cuda.is_bf16_supported(including_emulation=False))
    # NCCL refuses two processes on one GPU.
    return Hardware(device, bf16, "nccl" if local_size <= torch.cuda.device_count() else "gloo")


def capacity(kind: str) -> int:
    """The bytes of this process's GPU, or those that the node gives its job."""
    if kind == "cuda":
        return torch.cuda.mem_get_info()[1]
    of_job = int(os.environ.get("SLURM_MEM_PER_NODE", 0)) << 20
    return of_job or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
