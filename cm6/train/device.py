"""Chooses this process's device and makes torch repeat itself on it."""

import ctypes
import os
from dataclasses import dataclass

import torch

import cm6
from cm6.config.settings import Config
from cm6.errors import UserError
from cm6.train.team import Team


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
    trim_threshold, mmap_threshold, libc = -1, -3, ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):
        libc.mallopt(trim_threshold, 1 << 30)
        libc.mallopt(mmap_threshold, 32 << 20)  # the largest that it takes


def set_up_hardware(config: Config, team: Team) -> Hardware:
    _keep_freed_memory()
    # Since 2.10, torch repeats itself without this. It could only change cuBLAS's kernels between two launches, and
    # torch 2.11 would parse it at every matrix product.
    os.environ.pop("CUBLAS_WORKSPACE_CONFIG", None)
    torch.set_num_threads(config.train.threads)
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]

    precision = config.train.precision
    if config.run.device == "cpu" or (config.run.device == "auto" and not torch.cuda.is_available()):
        return Hardware(torch.device("cpu"), precision == "bf16" or (precision == "auto" and bool(_cpu_bf16())), "gloo")
    if not torch.cuda.is_available():
        raise UserError("run.device is cuda, but torch sees no GPU. Ask for one, or set run.device=cpu.")
    device = torch.device("cuda", team.local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    bf16 = precision == "bf16" or (precision == "auto" and torch.cuda.is_bf16_supported(including_emulation=False))
    # NCCL refuses two processes on one GPU.
    return Hardware(device, bf16, "nccl" if team.local_size <= torch.cuda.device_count() else "gloo")
