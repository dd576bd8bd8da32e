"""What is known to differ, for the message when a step gives other bytes than it did."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from cm6.files import sha256_file
from cm6.store.identity import describe, differences
from cm6.task import Task

_VARIABLES = re.compile(r"(MKL|OMP|GOMP|KMP|OPENBLAS|ONEDNN|DNNL|ATEN|CUBLAS|CUDNN|NVIDIA_TF32|TORCH_ALLOW)\w*")


def circumstances(task: Task) -> dict[str, str]:
    """The usual suspects. No list could be complete, which is why the step itself is measured."""
    found = {name: value for name, value in os.environ.items() if _VARIABLES.fullmatch(name)}
    found |= {"NumPy": np.__version__, "the precision of fp32 products": torch.get_float32_matmul_precision()}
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
    changes = differences(there, here) | differences(then or now, now)
    if not changes:
        return "Nothing that cm6 notes differs, so look for hidden state, and at the code that the task calls"
    return f"What is known to differ: {describe(changes, 'in the run', 'now', most=8)}"
