"""Each lane's own random state, which follows the lane from process to process."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

RandomState = dict[str, Any]  # python, numpy, torch and cuda, in types that load with weights_only=True


def seeded_state(seed: int, lane: int, device: torch.device) -> RandomState:
    seeds = np.random.SeedSequence(seed, spawn_key=[lane]).generate_state(4).tolist()
    return {
        "python": random.Random(seeds[0]).getstate(),
        "numpy": _plain(np.random.RandomState(seeds[1]).get_state()),
        "torch": torch.Generator().manual_seed(seeds[2]).get_state(),
        "cuda": torch.Generator(device).manual_seed(seeds[3]).get_state() if device.type == "cuda" else None,
    }


@contextmanager
def drawing_from(state: RandomState, device: torch.device) -> Iterator[None]:
    """Put a lane's state into the global generators, then take back what it has become."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device.type == "cuda":
        torch.cuda.set_rng_state(state["cuda"], device)  # A seed and an offset on the host: no wait for the GPU.
    yield
    state.update(python=random.getstate(), numpy=_plain(np.random.get_state()), torch=torch.get_rng_state())
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)


def _plain(numpy_state: Any) -> tuple[Any, ...]:
    name, keys, *rest = numpy_state
    return name, keys.tolist(), *rest
