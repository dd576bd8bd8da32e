"""The checks of a curriculum of decisions, in their order."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from cm6.audit.files import NamedCheck
from cm6.audit.mixing import check_mixing
from cm6.chess.audit import order, packed, structure
from cm6.data.manifest import Manifest
from cm6.types import Array, Rows

_OWN_LAYOUTS = "cm6-chess-v1", structure.PACKED
_CHECKS = {
    "labels": structure.check_labels,
    "rows": structure.check_rows,
    "ties": structure.check_ties,
    "balance": structure.check_balance,
    "showings": order.check_showings,
    "spacing": order.check_spacing,
    "summary": structure.check_summary,
}


def checks(folder: Path, manifest: Manifest, full: bool, workers: int | None) -> Iterator[NamedCheck]:
    arrays: Rows = {}
    own = manifest.rows.layout in _OWN_LAYOUTS

    def check_arrays() -> str:
        arrays.update(structure.load_arrays(folder, manifest))
        return "types and lengths agree with the manifest"

    def ordinary_of(source: int, ids: Array) -> Array:
        return ids[(arrays["kind"][ids] == 0) & (arrays["source"][ids] == source)]

    yield "arrays", check_arrays
    named = _CHECKS | ({"rows": packed.check_rows} if manifest.rows.layout == structure.PACKED else {})
    yield from ((name, partial(check, arrays, manifest)) for name, check in named.items())
    games = ("games", lambda ids: arrays["origin"][ids][["file", "game"]]) if own else None
    pools = [partial(ordinary_of, source) for source in range(2)]
    yield "mixing", partial(check_mixing, arrays["schedule"], manifest, games, pools)
    if own:
        from cm6.chess.audit import legality  # Only these need python-chess.

        yield "contexts", partial(legality.check_contexts, arrays, manifest)
        yield "legality", partial(legality.check_legality, arrays, manifest, full, workers)
