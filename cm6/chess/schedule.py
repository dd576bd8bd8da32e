"""The order of decision rows: pairs from two sources, and three showings of theory. docs/formats.md gives the rules."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cm6.chess.context import ORDINARY, SHOWINGS, SOURCES
from cm6.data.manifest import ENTRY
from cm6.data.passes import shuffled
from cm6.errors import UserError
from cm6.hashing import key_of
from cm6.types import Array

DEFAULT_SEED = 20261029
THEORY_LAYOUTS = ("windows", "spread")
SHUFFLES = ("affine", "full")

_CHUNK = 1 << 18
_THEORY_KEY = 100


@dataclass(frozen=True)
class Order:
    """How a schedule is made, as its manifest records it."""

    seed: int = DEFAULT_SEED
    theory_layout: str = "windows"
    shuffle: str = "affine"

    def check(self) -> None:
        """Refuse one that `paired_entries` can't make."""
        if self.theory_layout not in THEORY_LAYOUTS or self.shuffle not in SHUFFLES:
            raise UserError(f"--theory-layout must be one of {THEORY_LAYOUTS}, and --shuffle one of {SHUFFLES}.")


@dataclass(frozen=True)
class Labels:
    source: Array
    kind: Array
    offsets: Array
    sources: Sequence[int] = range(SOURCES)  # that are in use

    def ordinary_ids(self) -> list[Array]:
        """By source."""
        ids = [np.flatnonzero((self.kind == ORDINARY) & (self.source == source)) for source in self.sources]
        if len(ids[0]) != len(ids[-1]):
            raise UserError(
                f"The sources have {len(ids[0]):,} and {len(ids[1]):,} ordinary (not theory) positions. "
                f"Give both sources the same number."
            )
        return ids

    def tie_counts(self, ids: Array) -> Array:
        return (self.offsets[ids + 1] - self.offsets[ids]).astype(np.int64)


def stored_labels(folder: Path, sources: Sequence[int] = range(SOURCES)) -> Labels:
    source, kind, offsets = (np.load(folder / f"{name}.npy", mmap_mode="r") for name in ("source", "kind", "offsets"))
    return Labels(source, kind, offsets, sources)


def summary(labels: Labels, order: Order) -> dict[str, Any]:
    """What the manifest says of the states and their order."""
    return asdict(order) | {
        "ordinary_positions_per_source": int(np.count_nonzero(labels.kind == ORDINARY)) // len(labels.sources),
        "theory_states": int(np.count_nonzero(labels.kind != ORDINARY)),
    }


def paired_entries(labels: Labels, order: Order) -> Iterator[Array]:
    """Three stages. Each has a third of the ordinary states, alternating by source, and all of the theory."""
    ordinary, theory = labels.ordinary_ids(), np.flatnonzero(labels.kind != ORDINARY)
    ordinary_at = [_permutation(ids, order.seed + source, order.shuffle) for source, ids in enumerate(ordinary)]
    theory_at = _permutation(theory, order.seed + _THEORY_KEY, order.shuffle)
    for stage in range(SHOWINGS):
        first_pair, stop_pair = (len(ordinary[0]) * edge // SHOWINGS for edge in (stage, stage + 1))
        pairs = stop_pair - first_pair
        size = len(ordinary) * pairs + len(theory)
        for start in range(0, size, _CHUNK):
            places = np.arange(start, min(start + _CHUNK, size) + 1)
            theory_before = _theory_before(places, len(ordinary), pairs, len(theory), order.theory_layout)
            is_theory, entries = np.diff(theory_before) > 0, np.zeros(len(places) - 1, ENTRY)

            ids = theory_at(theory_before[:-1][is_theory])
            tie_counts = labels.tie_counts(ids)
            entries["record"][is_theory], entries["ordinal"][is_theory] = ids, stage
            entries["tie"][is_theory] = (ids + order.seed % tie_counts + stage) % tie_counts

            pair, turn = np.divmod((places - theory_before)[:-1], len(ordinary))
            for source, ids_at in enumerate(ordinary_at):
                here = ~is_theory & (turn == source)
                entries["record"][here] = ids_at(first_pair + pair[here])
            yield entries


def _theory_before(places: Array, sources: int, pairs: int, theory: int, layout: str) -> Array:
    """How many of a stage's theory entries lie before each of these places in it."""
    if layout == "windows":
        return np.clip(places - sources * (pairs // 2), 0, theory)
    size = sources * pairs + theory
    return (2 * theory * places + size - 1) // (2 * size)


def _permutation(items: Array, key: int, shuffle: str) -> Callable[[Array], Array]:
    """A function from places to the items that lie there."""
    size = len(items)
    if shuffle == "full" or size == 0:
        return lambda places: items[shuffled(places, size, f"{key}:full")]
    shift = key_of(f"{key}:b") % size
    stride = 1 + key_of(f"{key}:a") % size
    while math.gcd(stride, size) != 1:
        stride = (stride + 1) % size or 1
    return lambda places: items[(stride * places + shift) % size]
