"""Turns a fault on any process into one reason, which the run's status then gives."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from cm6.distributed.world import World
from cm6.errors import RunFailure, UserError, explain, is_out_of_memory
from cm6.store.folder import RunFolder


@contextmanager
def reporting_failure(world: World, folder: RunFolder | None) -> Iterator[None]:
    """Turn a fault into one reason, the first process's, and put it in the status. A refusal changes no status."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            traceback.clear_frames(error.__traceback__)  # They hold what filled it.
        expected = _expected_reason(error, world.rank)
        own = expected or f"Rank {world.rank} failed: {explain(error)}"
        first = record_failure(world, folder, own)
        if first == own and not expected:
            raise  # A fault in the code: show where.
        raise RunFailure(first) from error


def record_failure(world: World, folder: RunFolder | None, reason: str) -> str:
    first = world.first_failure(reason)
    if folder:
        with suppress(OSError, UserError, RunFailure):  # On a full disk, the message on standard error is all there is.
            folder.write_failure(first)
    return first


def _expected_reason(error: Exception, rank: int) -> str | None:
    if isinstance(error, RunFailure):
        return explain(error)
    if is_out_of_memory(error):
        return (
            f"Rank {rank} ran out of memory. Lower train.micro_batch, the model's size (such as model.width and "
            "model.layers), train.lanes or train.threads, or ask for more memory."
        )
    if isinstance(error, OSError):
        return f"Rank {rank} failed: {explain(error)}"
    if isinstance(error, torch.OutOfMemoryError):
        return (
            f"Rank {rank} ran out of GPU memory. Free the GPU, or start a new run with half the train.micro_batch "
            "and twice the train.lanes, which keeps the size of a step."
        )
    if isinstance(error, RuntimeError) and "gloo" in str(error).lower():
        return (
            f"Rank {rank} lost contact with another process, which was killed or hangs. Run the same command again to "
            "resume."
        )
    return None
