"""The checks of a curriculum of decisions: its arrays, each state's showings, and their spacing."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from cm6.audit.checking import Fault, NamedCheck, check_mixing, chunks, first_pass, forbid, load_array, require_totals
from cm6.data.manifest import Manifest
from cm6.types import Array, Rows

PACKED = "cm6-chess-v2"

# Of a packed context's bytes: the squares; the side to move, castling, en passant, fifty moves, repetitions, ratings,
# clock and source; and the moves. A piece is at most 12.
_LEAST = np.array([0] * 32 + [1, 1, 1, 1, 1, 0, 0, 0, 1] + [0, 0] * 8, np.uint8)
_MOST = np.array([0xCF] * 32 + [2, 16, 9, 101, 3, 81, 81, 23, 2] + [0xFF, 0xCF] * 8, np.uint8)
_LOW_SQUARE = np.array([15] * 32 + [0] * 25, np.uint8)


def checks(folder: Path, manifest: Manifest, full: bool, workers: int | None) -> Iterator[NamedCheck]:
    arrays: Rows = {}
    own = manifest.rows.layout in ("cm6-chess-v1", PACKED)

    def check_arrays() -> str:
        arrays.update(load_arrays(folder, manifest))
        return "types and lengths agree with the manifest"

    def ordinary_of(source: int, ids: Array) -> Array:
        return ids[(arrays["kind"][ids] == 0) & (arrays["source"][ids] == source)]

    yield "arrays", check_arrays
    named = {
        "labels": check_labels,
        "rows": _check_packed_rows if manifest.rows.layout == PACKED else check_rows,
        "ties": check_ties,
        "balance": check_balance,
        "showings": check_showings,
        "spacing": check_spacing,
        "summary": check_summary,
    }
    yield from ((name, partial(check, arrays, manifest)) for name, check in named.items())
    games = ("games", lambda ids: arrays["origin"][ids][["file", "game"]]) if own else None
    pools = [partial(ordinary_of, source) for source in range(2)]
    yield "mixing", partial(check_mixing, arrays["schedule"], manifest, games, pools)
    if own:
        from cm6.chess.audit import legality  # Only these need python-chess.

        yield "contexts", partial(legality.check_contexts, arrays, manifest)
        yield "legality", partial(legality.check_legality, arrays, manifest, full, workers)


def load_arrays(folder: Path, manifest: Manifest) -> Rows:
    states, held_out = manifest.unique_states, manifest.validation_states
    if states < 1:
        raise Fault("there are no samples")
    arrays: Rows = {"schedule": first_pass(folder, manifest)}

    def load(name: str, dtype: np.typing.DTypeLike, *shape: int) -> None:
        arrays[name] = load_array(folder, manifest, name, dtype, *shape)

    packed = manifest.rows.layout == PACKED
    target = "u1" if packed else "<u2"
    for prefix, rows in (("", states), ("val_", held_out)):
        if packed:
            load(f"{prefix}context", "u1", rows, 57)
            load(f"{prefix}outcome", [("result", "u1"), ("eval", "<i2")], rows)
        else:
            load(f"{prefix}x", "<u2", rows, 122)
        if prefix or not packed:
            load(f"{prefix}y", target, rows, 3)
        load(f"{prefix}source", "u1", rows)
        load(f"{prefix}phase", "u1", rows)
    load("kind", "u1", states)
    load("offsets", "<u8", states + 1)
    load("ties", target, int(arrays["offsets"][-1]), 3)
    load("origin", [("file", "<u4"), ("game", "<u4"), ("ply", "<u4")], states)
    load("position", "<u4" if packed else "<u8", states)
    load("val_unseen", "?", held_out)
    return arrays


def check_labels(arrays: Rows, manifest: Manifest) -> str:
    for name, values in (("source", 2), ("phase", 3), ("kind", 3), ("val_source", 2), ("val_phase", 3)):
        forbid(arrays[name] >= values, f"sample {{}} has an unknown {name}")
    forbid(arrays["origin"]["file"] >= len(manifest.origin_files), "sample {} comes from an unlisted file")
    return f"{len(arrays['kind']):,} states"


def check_rows(arrays: Rows, manifest: Manifest) -> str:
    for prefix, noun in (("", "sample"), ("val_", "validation sample")):
        for part in chunks(len(arrays[f"{prefix}y"])):
            x, y = arrays[f"{prefix}x"][part], arrays[f"{prefix}y"][part]
            unknown = x.max(axis=1) >= (manifest.rows.vocabulary or 0)
            forbid(unknown, f"{noun} {{}} has a token out of range", part.start)
            forbid(bad_targets(y), f"{noun} {{}} has a target out of range", part.start)
            forbid((x[:, 120:] != y[:, :2]).any(axis=1), f"{noun} {{}}: x[120:122] is not y[0:2]", part.start)
    return "tokens and targets in range"


def check_ties(arrays: Rows, manifest: Manifest) -> str:
    offsets, ties = arrays["offsets"], arrays["ties"]
    if offsets[0] != 0:
        raise Fault("offsets does not start at 0")
    counts: Array = np.diff(offsets.astype(np.int64))
    forbid((counts < 1) | (counts > 65535), "sample {} does not have 1 to 65,535 ties (equally good moves)")
    forbid((arrays["kind"] == 0) & (counts > 1), "ordinary sample {} has several targets")
    for part in chunks(len(counts)):
        these = ties[offsets[part.start] : offsets[part.stop]]
        owners = np.repeat(np.arange(part.start, part.stop), counts[part])
        if (bad := bad_targets(these)).any():
            raise Fault(f"sample {owners[bad.argmax()]} has a tie out of range")
        if "y" in arrays:
            listed = np.zeros(part.stop - part.start, bool)
            listed[owners[(these == arrays["y"][owners]).all(axis=1)] - part.start] = True
            forbid(~listed, "the y of sample {} is not among its ties", part.start)
    return f"{len(ties):,} ties, at most {counts.max()} for a state"


def bad_targets(y: Array) -> Array:
    return (y[:, 0] > 63) | (y[:, 1] > 63) | (y[:, 2] < 64) | (y[:, 2] > 68)


def check_balance(arrays: Rows, manifest: Manifest) -> str:
    first, second = np.bincount(arrays["source"][arrays["kind"] == 0], minlength=2)
    if manifest.rows.layout == PACKED and not (first and second):
        return f"{first + second:,} ordinary states from one source"
    if first != second:
        raise Fault(f"the sources have {first:,} and {second:,} ordinary samples")
    return f"{first:,} ordinary states from each source"


def check_summary(arrays: Rows, manifest: Manifest) -> str:
    states, theory = len(arrays["kind"]), int(np.count_nonzero(arrays["kind"]))
    per_source = (states - theory) // (2 if has_two_sources(arrays) else 1)
    require_totals(manifest, theory_states=theory, ordinary_positions_per_source=per_source)
    return f"{theory:,} theory states"


def _check_packed_rows(arrays: Rows, manifest: Manifest) -> str:
    forbid(bad_targets(arrays["val_y"]), "validation sample {} has a target out of range")
    for prefix, noun in (("", "sample"), ("val_", "validation sample")):
        forbid(arrays[f"{prefix}outcome"]["result"] > 3, f"{noun} {{}} has an unknown result")
        for part in chunks(len(arrays[f"{prefix}context"])):
            rows = np.asarray(arrays[f"{prefix}context"][part])
            bad = (rows - _LEAST > _MOST - _LEAST) | (rows & _LOW_SQUARE >= 13)
            if bad.any():
                forbid(bad.any(axis=1), f"{noun} {{}} has a token out of range", part.start)
    return "tokens, targets and results in range"


def check_showings(arrays: Rows, manifest: Manifest) -> str:
    """A composite schedule may leave out states and showings, and take the sources in any order."""
    schedule, kind, offsets = arrays["schedule"], arrays["kind"], arrays["offsets"]
    own_order = manifest.shuffle == "composite"
    times, showings = np.zeros(len(kind), np.int32), np.zeros(len(kind), np.uint8)
    alternating, ordinary_so_far = not own_order and has_two_sources(arrays), 0
    for part in chunks(len(schedule)):
        ids, showing, tie = (np.array(schedule[name][part]) for name in ("id", "showing", "tie"))
        forbid(ids >= len(kind), "place {} in the schedule names a sample that doesn't exist", part.start)
        theory = kind[ids] > 0
        forbid(
            showing > 2 * theory,
            "place {} in the schedule repeats its sample too often: "
            "the exposure number must be 0, or 0 to 2 for theory",
            part.start,
        )
        own, expected = ids[theory], np.zeros(len(ids), np.uint64)  # An ordinary state is known to have one tie.
        counts, turn = offsets[own + 1] - offsets[own], showing[theory]
        expected[theory] = (turn if own_order else own + turn + np.uint64(manifest.seed) % counts) % counts
        forbid(tie != expected, "place {} in the schedule has the wrong tie", part.start)
        if alternating:
            turn = ordinary_so_far + np.cumsum(~theory) - 1
            astray = ~theory & (arrays["source"][ids] != turn % 2)
            forbid(astray, "place {} in the schedule breaks the sources' alternation", part.start)
        ordinary_so_far += int((~theory).sum())
        np.add.at(times, ids, np.int32(1))
        np.bitwise_or.at(showings, ids[theory], np.uint8(1) << showing[theory])
    caps = np.where(kind > 0, np.uint8(3), np.uint8(1))
    if not own_order and (manifest.passes or 1) >= 1:
        forbid((times < caps) | ((kind > 0) & (showings != 7)), "sample {} is scheduled too few times")
    forbid(times > caps, "sample {} is scheduled more often than its limit: once, or three times for theory")
    if not own_order:
        return "ordinary states once, theory states three times"
    ordinary, theory = np.bincount(times[kind == 0], minlength=2), np.bincount(times[kind > 0], minlength=4)
    return (
        f"covers {ordinary[1]:,} of {ordinary.sum():,} ordinary states; "
        f"theory states shown 0, 1, 2 and 3 times: {', '.join(f'{count:,}' for count in theory)}"
    )


def check_spacing(arrays: Rows, manifest: Manifest) -> str:
    schedule = arrays["schedule"]
    by_chunk = [part.start + np.flatnonzero(arrays["kind"][schedule["id"][part]]) for part in chunks(len(schedule))]
    places = np.concatenate(by_chunk)
    ids = schedule["id"][places]
    order = np.argsort(ids, kind="stable")
    again = np.diff(ids[order]) == 0
    if not again.any():
        return "no state is shown twice"
    gaps, states = np.diff(places[order])[again], ids[order][1:][again]
    # Stages differ in length by a pair, and spreading rounds each place.
    slack = {"windows": 1, "spread": 4}.get(getattr(manifest, "theory_layout", ""), len(schedule))
    if gaps.min() < len(schedule) // 3 - slack:
        raise Fault(f"repeats of sample {states[gaps.argmin()]} are less than a third of the schedule apart")
    return f"showings at least {gaps.min():,} entries apart, and {np.median(gaps):,.0f} at the median"


def has_two_sources(arrays: Rows) -> bool:
    sources = arrays["source"][arrays["kind"] == 0]
    return bool(sources.any() and not sources.all())
