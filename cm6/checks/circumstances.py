"""Notes what could change a run's arithmetic, so that a message can say what differs between two launches."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np

from cm6.files import sha256_file
from cm6.hardware.flags import read_flags
from cm6.store.identity import describe, differences
from cm6.task import Task

OF_A_FILE = "the sha256 of"  # begins the name of the hash of a file of the task's code

_VARIABLES = re.compile(r"(MKL|OMP|GOMP|KMP|OPENBLAS|ONEDNN|DNNL|ATEN|CUBLAS|CUDNN|NVIDIA_TF32|TORCH_ALLOW)\w*")


def circumstances(task: Task) -> dict[str, str]:
    """The usual suspects. No list could be complete, which is why the step itself is measured."""
    found = {name: value for name, value in os.environ.items() if _VARIABLES.fullmatch(name)}
    found |= {"NumPy": np.__version__} | {name: str(value) for name, value in read_flags().items()}
    classes = {one for module in task.modules() for one in type(module).__mro__}
    homes = {one.__module__ for one in classes if not one.__module__.startswith("torch.")}
    for file in filter(None, (getattr(sys.modules.get(home), "__file__", None) for home in sorted(homes))):
        with suppress(OSError):
            found[f"{OF_A_FILE} {Path(file).name}"] = sha256_file(Path(file))[:12]
    return found


def known_differences(
    there: dict[str, str], then: dict[str, str] | None, here: dict[str, str], now: dict[str, str]
) -> str:
    """Between two environments, each with its circumstances. It is a sentence without its full stop."""
    hashes_of_step = differences(then or now, now)
    for name in now.keys() ^ (then or now).keys():
        if name.startswith("torch."):  # a flag that only one of two versions has
            del hashes_of_step[name]
    changes = differences(there, here) | hashes_of_step
    if not changes:
        return (
            "Nothing that cm6 records differs, so look for state that the task keeps outside its parameters and "
            "buffers, and for changes in the code that the task calls"
        )
    return f"What is known to differ: {describe(changes, 'in the run', 'now', most=8)}"
