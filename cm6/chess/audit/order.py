"""The checks of a schedule: ranges and caps, each state's showings, their spacing, and how well it mixes."""

import numpy as np

from cm6.chess.audit.structure import Arrays, Caution, Fault, chunks, forbid
from cm6.chess.rows import Array
from cm6.data.manifest import Manifest

_DRAWS = 512  # consecutive entries in which mixing is judged
_STRETCHES = 16
_LEAST_VARIETY = 0.7  # of what a shuffle gives


def check_showings(arrays: Arrays, manifest: Manifest) -> str:
    """A composite schedule may leave out states and showings, and take the sources in any order."""
    schedule, kind, offsets = arrays["schedule"], arrays["kind"], arrays["offsets"]
    own_order = manifest.shuffle == "composite"
    times, showings = np.zeros(len(kind), np.int32), np.zeros(len(kind), np.uint8)
    ordinary_so_far = 0
    for part in chunks(len(schedule)):
        ids, showing, tie = (schedule[name][part] for name in ("id", "showing", "tie"))
        forbid(ids >= len(kind), "entry {} names a state that doesn't exist", part.start)
        theory = kind[ids] > 0
        forbid(showing > 2 * theory, "entry {} is past its state's cap: exposure 0, or 0 to 2 for theory", part.start)
        counts = offsets[ids + 1] - offsets[ids]
        expected = (showing if own_order else ids + showing + np.uint64(manifest.seed) % counts) % counts
        forbid(tie != expected, "entry {} has the wrong tie", part.start)
        if not own_order:
            turn = ordinary_so_far + np.cumsum(~theory) - 1
            astray = ~theory & (arrays["source"][ids] != turn % 2)
            forbid(astray, "entry {} breaks the sources' alternation", part.start)
        ordinary_so_far += int((~theory).sum())
        np.add.at(times, ids, np.int32(1))
        np.bitwise_or.at(showings, ids[theory], np.uint8(1) << showing[theory])
    caps = np.where(kind > 0, np.uint8(3), np.uint8(1))
    if not own_order:
        forbid((times < caps) | ((kind > 0) & (showings != 7)), "state {} lacks a showing")
    forbid(times > caps, "state {} is shown more often than its cap: once, or three times for theory")
    if not own_order:
        return "ordinary states once, theory states three times"
    ordinary, theory = np.bincount(times[kind == 0], minlength=2), np.bincount(times[kind > 0], minlength=4)
    return (
        f"covers {ordinary[1]:,} of {ordinary.sum():,} ordinary states; "
        f"theory states shown 0, 1, 2 and 3 times: {', '.join(f'{count:,}' for count in theory)}"
    )


def check_spacing(arrays: Arrays, manifest: Manifest) -> str:
    schedule = arrays["schedule"]
    places = np.concatenate(
        [p.start + np.flatnonzero(arrays["kind"][schedule["id"][p]]) for p in chunks(len(schedule))]
    )
    ids = schedule["id"][places]
    order = np.argsort(ids, kind="stable")
    again = np.diff(ids[order]) == 0
    if not again.any():
        return "no state is shown twice"
    gaps, states = np.diff(places[order])[again], ids[order][1:][again]
    # Stages differ in length by a pair, and spreading rounds each place.
    slack = {"windows": 1, "spread": 4}.get(manifest.theory_layout, len(schedule))
    if gaps.min() < len(schedule) // 3 - slack:
        raise Fault(f"showings of state {states[gaps.argmin()]} are less than a third of the schedule apart")
    return f"showings at least {gaps.min():,} entries apart, and {np.median(gaps):,.0f} at the median"


def check_mixing(arrays: Arrays, manifest: Manifest, by_game: bool) -> str:
    """Rows with no origin may well lie game by game, so for them, neighbours in storage stand in for a game."""
    schedule, rng = arrays["schedule"], np.random.default_rng(0)
    what = "games" if by_game else "thousandths of the stored states"

    def variety(ids: Array) -> int:
        if not by_game:
            return len(np.unique(ids.astype(np.int64) * 1000 // manifest.unique_states))
        return len(np.unique(arrays["origin"][ids][["file", "game"]]))

    def pool(ids: Array, source: int) -> Array:
        return ids[(arrays["kind"][ids] == 0) & (arrays["source"][ids] == source)] if "kind" in arrays else ids

    for source in range(2):
        shuffled = pool(
            schedule["id"][rng.choice(len(schedule), min(len(schedule), 8 * _DRAWS), replace=False)], source
        )
        found = expected = 0
        for start in np.linspace(0, max(0, len(schedule) - 2 * _DRAWS), _STRETCHES).astype(int):
            ids = pool(schedule["id"][start : start + 2 * _DRAWS], source)[: min(_DRAWS, len(shuffled))]
            found, expected = found + variety(ids), expected + variety(rng.permutation(shuffled)[: len(ids)])
        if found < _LEAST_VARIETY * expected:
            remedy = {"affine": ". Use --shuffle full", "sequential": ". Use --order permuted"}.get(
                manifest.shuffle, ""
            )
            share = f"{found / expected:.0%}"
            raise Caution(f"consecutive entries cluster: they come from {share} as many {what} as a shuffle's{remedy}")
    return f"consecutive entries come from about as many {what} as a shuffle's"
