"""Whether consecutive entries are as varied as a shuffle's."""

from collections.abc import Callable, Sequence

import numpy as np

from cm6.audit.files import Caution
from cm6.data.manifest import Manifest
from cm6.types import Array

_DRAWS = 512  # consecutive entries in which mixing is judged
_STRETCHES = 16
_LEAST_VARIETY = 0.7  # of what a shuffle gives


def check_mixing(
    schedule: Array,
    manifest: Manifest,
    groups: tuple[str, Callable[[Array], Array]] | None = None,
    pools: Sequence[Callable[[Array], Array]] = (lambda ids: ids,),
) -> str:
    """`groups` is what states come from, and a function that gives theirs. Each of `pools` picks ids to judge apart.

    Rows with no origin may well lie group by group, so for them, neighbours in storage stand in for a group.
    """
    rng = np.random.default_rng(0)
    what, group_of = groups or (
        "thousandths of the stored states",
        lambda ids: ids.astype(np.int64) * 1000 // manifest.unique_states,
    )

    def variety(ids: Array) -> int:
        return len(np.unique(group_of(ids)))

    for pool in pools:
        shuffled = pool(schedule["id"][rng.choice(len(schedule), min(len(schedule), 8 * _DRAWS), replace=False)])
        found = expected = 0
        for start in np.linspace(0, max(0, len(schedule) - 2 * _DRAWS), _STRETCHES).astype(int):
            ids = pool(schedule["id"][start : start + 2 * _DRAWS])[: min(_DRAWS, len(shuffled))]
            found, expected = found + variety(ids), expected + variety(rng.permutation(shuffled)[: len(ids)])
        if found < _LEAST_VARIETY * expected:
            remedies = {"affine": ". Use --shuffle full", "sequential": ". Use --order permuted"}
            share, remedy = f"{found / expected:.0%}", remedies.get(manifest.shuffle, "")
            raise Caution(f"consecutive entries cluster: they come from {share} as many {what} as a shuffle's{remedy}")
    return f"consecutive entries come from about as many {what} as a shuffle's"
