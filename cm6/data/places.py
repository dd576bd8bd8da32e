"""Where in the schedule things lie."""

from collections.abc import Iterator

import numpy as np

from cm6.chess.rows import ORDINARY, SHOWINGS, Array
from cm6.data.folder import Curriculum
from cm6.hashing import mix

_CHUNK = 1 << 18
_MOST_TIES = 64


def entries_of(curriculum: Curriculum, wanted: Array) -> Iterator[Array]:
    """The indexes of the entries whose state is flagged in `wanted`, ascending and in chunks."""
    ids = curriculum.schedule["record"]
    for start in range(0, len(ids), _CHUNK):
        yield start + np.flatnonzero(wanted[ids[start : start + _CHUNK].astype(np.int64)])


def theory_windows(curriculum: Curriculum) -> dict[int, range]:
    """For each showing, the entries from its first theory state to its last. Without theory there are none."""
    edges: list[list[int]] = [[] for _ in range(SHOWINGS)]
    for entries in entries_of(curriculum, curriculum.kind != ORDINARY):
        showings = curriculum.schedule["ordinal"][entries]
        for showing in np.unique(showings).tolist():
            edges[showing] += entries[showings == showing][[0, -1]].tolist()
    return {showing: range(found[0], found[-1] + 1) for showing, found in enumerate(edges) if found}


def theory_sample(curriculum: Curriculum, kind: int, size: int) -> Array:
    """The same states for every run on this curriculum. Scoring costs a row for each tie, hence their limit."""
    ids = np.flatnonzero(curriculum.kind == kind)
    ids = ids[curriculum.offsets[ids + 1] - curriculum.offsets[ids] <= _MOST_TIES]
    return np.sort(ids[np.argsort(mix(ids, curriculum.manifest.seed))[:size]])
