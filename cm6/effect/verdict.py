"""Any run drifts, and is worse on what it lacked. So a branch has had an effect only if no placebo would look alike."""

import math
from collections.abc import Sequence
from itertools import combinations
from statistics import fmean

import numpy as np

from cm6.branch.placebo import drift_reach
from cm6.types import Array, Report

FEWEST = 3  # placebos
SETS = {
    "withheld": "the samples that the branch excludes",
    "own": "each run's own excluded samples",
    "validation": "validation",
}

# On each side. The target's verdict may be false 5% of the time, and so may those on the two other sets together.
# These aim at 4%, since real reruns stray far a little more often than Student's t expects.
_OF_THE_TARGET, _OF_A_SET = 0.98, 0.99


def judged(changed: Sequence[Report], lists: Sequence[Array], target: Report | None = None) -> Report:
    """The first of the runs is the branch. `target` has its `change` and the `placebo_changes`."""
    found: Report = {"beyond_placebos": {}, "target": target and target | {"beyond_placebos": False}}
    if lack := _lack(lists):
        return found | {"verdict": f"Can't tell this from drift, the change that excluding any samples causes: {lack}."}
    sentences = []
    if target:
        changes = target["change"], *target["placebo_changes"]
        found["target"]["beyond_placebos"], sentence = _beyond(target["about"], changes, _OF_THE_TARGET)
        sentences.append(sentence)
    for name in (name for name in ("own", "validation") if all(one[name] for one in changed)):
        changes = tuple(one[name]["mean_change"] for one in changed)
        found["beyond_placebos"][name], sentence = _beyond(SETS[name], changes, _OF_A_SET)
        if not (name == "validation" and target and target["is_validation"]):
            sentences.append(sentence)
    return found | {"verdict": " ".join(sentences)}


def _lack(lists: Sequence[Array]) -> str | None:
    if (shared := max((len(np.intersect1d(a, b)) / len(a) for a, b in combinations(lists, 2)), default=0)) > 0.5:
        return f"two of these runs share {shared:.0%} of their excluded samples. Exclude fewer"
    if len(lists) - 1 < FEWEST:
        return f"that takes {FEWEST} placebos or more. `cm6 effect RUN --without FILE` trains them"
    return None


def _beyond(about: str, changes: Sequence[float | None], confidence: float) -> tuple[bool, str]:
    """A change is None if its rerun has diverged."""
    ours, *drift = (math.nan if change is None else change for change in changes)
    if not np.isfinite(drift).all():
        return False, f"On {about}, a placebo's loss is not finite, so the run is too unstable to tell."
    if not math.isfinite(ours):
        return True, f"On {about}, the branch's loss is not finite, unlike that of any placebo."
    mean, reach = fmean(drift), drift_reach(drift, confidence)
    is_beyond = abs(ours - mean) > reach
    return is_beyond, (
        f"On {about}, one more placebo would change the loss by {mean - reach:+.4f} to {mean + reach:+.4f}. The "
        f"branch's {ours:+.4f} {'lies beyond that' if is_beyond else 'may be drift'}."
    )
