"""Chooses between a GPU and the CPU, and refuses to fall back to the CPU beside GPUs that torch can't use."""

import ctypes
import os
import re
from pathlib import Path

import torch

from cm6.errors import UserError

_DEVICE_FILES = Path("/dev")
_SLURM_LISTS = "SLURM_JOB_GPUS", "SLURM_STEP_GPUS"
_FIRST_OF_CUDA_13 = (7, 5)  # the oldest compute capability that it has kernels for


def choose_device(wanted: str, local_rank: int | None = None, setting: str = "--device") -> torch.device:
    """`wanted` is auto, cuda or cpu, and `setting` is its name for the user. A GPU always comes with its index.

    Without a `local_rank`, the GPU is that of torchrun's local rank, or else torch's current one.
    """
    if wanted == "cpu":
        return torch.device("cpu")
    use_the_cpu = f"set {setting}=cpu" if "." in setting else f"use {setting} cpu"
    otherwise = f"To compute on the CPU, {use_the_cpu}" + ', or set CUDA_VISIBLE_DEVICES=""' * (wanted == "auto")
    if not torch.cuda.is_available():
        if given := _given_gpus():
            raise UserError(f"{given}, but {_why_unseen()} {otherwise}.")
        if wanted == "cuda":
            raise UserError(f"{setting} is cuda, but torch sees no GPU. Ask for one, or {use_the_cpu}.")
        return torch.device("cpu")
    if local_rank is None:
        local_rank = int(os.environ.get("LOCAL_RANK") or torch.cuda.current_device())
    device = torch.device("cuda", local_rank % torch.cuda.device_count())
    if lack := _lack_of_kernels(device):
        raise UserError(f"{lack} {otherwise}.")
    return device


def _given_gpus() -> str | None:
    """The sign that this process was meant to have a GPU, if there is one."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and not re.match(r"\s*(\d|GPU-|MIG-)", visible):  # Anything else hides them all.
        return None
    if os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0" or any(map(os.environ.get, _SLURM_LISTS)):
        return "SLURM gave this job a GPU"
    if "SLURM_JOB_ID" in os.environ and visible is None:  # The node's GPUs are for other jobs.
        return None
    # CUDA_VISIBLE_DEVICES alone is no sign, since many scripts set it wherever they run.
    return "This machine has a GPU" if any(_DEVICE_FILES.glob("nvidia[0-9]*")) else None


def driver_version() -> tuple[int, int] | None:
    """The newest CUDA that NVIDIA's driver supports, or None without a driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def _why_unseen() -> str:
    driver, build = driver_version(), torch.version.cuda
    if driver is None:
        cause = "NVIDIA's driver can't be loaded. Check nvidia-smi, and start a container with --nv or --gpus."
        return cause if build else f"torch {torch.__version__} has no CUDA. {_install(13)} Also, {cause}"
    if build is None:
        return f"torch {torch.__version__} has no CUDA. {_install(driver[0])}"
    if driver[0] < int(build.partition(".")[0]):
        needs = f"torch {torch.__version__} is built for CUDA {build}"
        return f"{needs}, and the driver supports only CUDA {driver[0]}.{driver[1]}. {_install(driver[0])}"
    return "torch can't start CUDA. Check nvidia-smi and CUDA_VISIBLE_DEVICES."


def _lack_of_kernels(device: torch.device) -> str | None:
    """torch would accept such a GPU, and fail at the first operation."""
    built = [re.fullmatch(r"(sm|compute)_(\d+)(\d)[a-z]?", name) for name in torch.cuda.get_arch_list()]
    targets = [(found[1], (int(found[2]), int(found[3]))) for found in built if found]
    capability = torch.cuda.get_device_capability(device)
    # Machine code runs within its own generation, and PTX on any later GPU.
    usable = (target <= capability and (kind == "compute" or target[0] == capability[0]) for kind, target in targets)
    if not targets or any(usable):
        return None
    gpu = f"{torch.cuda.get_device_name(device)} (compute capability {capability[0]}.{capability[1]})"
    return (
        f"torch {torch.__version__} has no kernels for {gpu}. {_install(12 if capability < _FIRST_OF_CUDA_13 else 13)}"
    )


def _install(cuda: int) -> str:
    """Advice for a driver or GPU that supports at most this major version of CUDA."""
    if cuda < 12:
        return "Every torch that cm6 supports needs a driver for CUDA 12 or later, so update the driver."
    build, release = "cu126" if cuda == 12 else "cu130", torch.__version__.partition("+")[0]
    command = f"pip install torch=={release}+{build} --index-url https://download.pytorch.org/whl/{build}"
    return f"Install the build for CUDA {min(cuda, 13)}: `{command}`."
