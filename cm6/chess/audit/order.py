"""The checks of a schedule: ranges and caps, each state's showings, and their spacing."""

import numpy as np

from cm6.audit.files import Fault, chunks, forbid
from cm6.chess.audit.structure import has_two_sources
from cm6.data.manifest import Manifest
from cm6.types import Rows


def check_showings(arrays: Rows, manifest: Manifest) -> str:
    """A composite schedule may leave out states and showings, and take the sources in any order."""
    schedule, kind, offsets = arrays["schedule"], arrays["kind"], arrays["offsets"]
    own_order = manifest.shuffle == "composite"
    times, showings = np.zeros(len(kind), np.int32), np.zeros(len(kind), np.uint8)
    alternating, ordinary_so_far = not own_order and has_two_sources(arrays), 0
    for part in chunks(len(schedule)):
        ids, showing, tie = (schedule[name][part] for name in ("id", "showing", "tie"))
        forbid(ids >= len(kind), "entry {} names a state that doesn't exist", part.start)
        theory = kind[ids] > 0
        forbid(showing > 2 * theory, "entry {} is past its state's cap: exposure 0, or 0 to 2 for theory", part.start)
        counts = offsets[ids + 1] - offsets[ids]
        expected = (showing if own_order else ids + showing + np.uint64(manifest.seed) % counts) % counts
        forbid(tie != expected, "entry {} has the wrong tie", part.start)
        if alternating:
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


def check_spacing(arrays: Rows, manifest: Manifest) -> str:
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
    slack = {"windows": 1, "spread": 4}.get(manifest.theory_layout or "", len(schedule))
    if gaps.min() < len(schedule) // 3 - slack:
        raise Fault(f"showings of state {states[gaps.argmin()]} are less than a third of the schedule apart")
    return f"showings at least {gaps.min():,} entries apart, and {np.median(gaps):,.0f} at the median"
