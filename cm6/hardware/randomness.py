"""Each lane's own random state, which follows the lane from process to process."""

import ctypes
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import numpy as np
import torch

RandomState = dict[str, Any]  # python, numpy, torch and cuda, in types that load with weights_only=True

CPU = torch.device("cpu")


_NUMPYS, _SEEDING = np.random.RandomState(), threading.Lock()  # Making one takes far longer than seeding it.


class Purpose(IntEnum):
    """Whatever a task draws outside a lane comes from a state that is seeded for the occasion."""

    BUILD, TRIAL, VALIDATION, UPDATE, REPORT, STEP, SCORE, AFTER_VALIDATION = range(8)


def seeded_state(seed: int, key: int | tuple[int, ...], device: torch.device) -> RandomState:
    """The key is a lane, or a purpose and some numbers."""
    seeds = np.random.SeedSequence(seed, spawn_key=[key] if isinstance(key, int) else key).generate_state(4).tolist()
    with _SEEDING:
        _NUMPYS.seed(seeds[1])
        numpy_state = _plain(_NUMPYS.get_state())
    return {
        "python": random.Random(seeds[0]).getstate(),
        "numpy": numpy_state,
        "torch": torch.Generator().manual_seed(seeds[2]).get_state(),
        "cuda": torch.Generator(device).manual_seed(seeds[3]).get_state() if device.type == "cuda" else None,
    }


def generator_of(device: torch.device) -> str:
    """The part of a random state that torch draws from on that device."""
    return "cuda" if device.type == "cuda" else "torch"


@contextmanager
def drawing_from(state: RandomState, device: torch.device) -> Iterator[None]:
    """Put a lane's state into the global generators, then take back what it has become."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device.type == "cuda":
        torch.cuda.set_rng_state(state["cuda"], device)  # A seed and an offset on the host: no wait for the GPU.
    python_before, numpy_before = _pythons_memory(), _numpys_memory()
    yield
    state["torch"] = torch.get_rng_state()
    # A generator that holds a spare normal value can give that one out with no change to its memory.
    python_has_a_spare, numpy_has_a_spare = state["python"][2] is not None, state["numpy"][3]
    if python_has_a_spare or _pythons_memory() != python_before:
        state["python"] = random.getstate()
    if numpy_has_a_spare or _numpys_memory() != numpy_before:
        state["numpy"] = _plain(np.random.get_state())
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)


@contextmanager
def drawing_apart(device: torch.device) -> Iterator[None]:
    """Within `drawing_from`, round the use of other states."""
    with torch.random.fork_rng(devices=[device] * (device.type == "cuda"), device_type="cuda"), _kept_on_the_host():
        yield


@contextmanager
def kept_randomness(gpus: bool = False) -> Iterator[None]:
    """Leave the global generators as they were."""
    devices = range(torch.cuda.device_count() if gpus else 0)
    with torch.random.fork_rng(devices=devices, device_type="cuda"), _kept_on_the_host():
        yield


@contextmanager
def _kept_on_the_host() -> Iterator[None]:
    """Python's and NumPy's."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _pythons_memory() -> bytes:
    """All of its generator's object after the header. getstate takes twenty times as long."""
    generator = random.getstate.__self__  # type: ignore[attr-defined]
    start, stop = object.__basicsize__, random.Random.__bases__[0].__basicsize__
    return ctypes.string_at(id(generator) + start, stop - start)


def _numpys_memory() -> bytes:
    """Its 624 words and its place among them. get_state takes seventy times as long, which a small step feels."""
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    return ctypes.string_at(generator.ctypes.state_address, 4 * 625)


def _plain(numpy_state: Any) -> tuple[Any, ...]:
    name, keys, *rest = numpy_state
    return name, keys.tolist(), *rest
