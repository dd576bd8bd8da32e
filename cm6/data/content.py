"""Running hashes of the bytes that each lane feeds, and of the losses that come of them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import xxhash

from cm6.data.curriculum import Curriculum
from cm6.data.gather import gather
from cm6.data.plan import Plan
from cm6.types import Array, Rows


@dataclass(frozen=True)
class Chains:
    """Each step's digest is hashed onto the hash before it, so that a checkpoint can hold one in progress."""

    after_step: int  # where they began
    hashes: tuple[str, ...]

    @classmethod
    def begun(cls, after_step: int, count: int) -> Self:
        return cls(after_step, ("",) * count)

    def extended(self, digests: Sequence[str]) -> Self:
        pairs = zip(self.hashes, digests, strict=True)
        return type(self)(self.after_step, tuple(xxhash.xxh3_128_hexdigest(f"{a}{b}".encode()) for a, b in pairs))


def digest(arrays: Iterable[Array]) -> str:
    state = xxhash.xxh3_128()
    for array in arrays:
        state.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return state.hexdigest()


def lane_digests(fed: Rows) -> list[str]:
    """Of one step's arrays, whose first axis is the lane."""
    return [digest(lane) for lane in zip(*(fed[name] for name in sorted(fed)), strict=True)]


def read_again(curriculum: Curriculum, plan: Plan, chains: Chains, after_step: int, last_step: int) -> Chains:
    """What the lanes' hashes become over these steps, by the curriculum as it is now."""
    dtypes = curriculum.manifest.rows.dtypes
    for step in range(after_step + 1, last_step + 1):
        rows = gather(curriculum, plan.entries(step)).rows
        chains = chains.extended(lane_digests({name: rows[name].astype(dtypes[name], copy=False) for name in dtypes}))
    return chains
