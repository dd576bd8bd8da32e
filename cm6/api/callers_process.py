"""Lets cm6 run inside a user's program, and puts back that program's random state and torch's flags."""

import gc
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from cm6.errors import UserError, as_mistakes
from cm6.hardware.device import WORKSPACE
from cm6.hardware.flags import kept_flags
from cm6.hardware.randomness import kept_randomness
from cm6.torch_private import kept_compiler_flags


@contextmanager
def in_a_callers_process(device: str = "auto") -> Iterator[None]:
    """Leave the random state and the flags as they were, for a caller whose program goes on."""
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        raise UserError(
            "cm6 was called under torch.autocast, whose cache would keep the first step's weights in use. Call cm6 "
            "outside the autocast block, and set train.precision instead."
        )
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
        undo.callback(os.environ.update, {name: value for name, value in os.environ.items() if name == WORKSPACE})
        if torch.cuda.is_initialized():
            undo.callback(torch.cuda.set_device, torch.cuda.current_device())
        yield
