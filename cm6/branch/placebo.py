"""Other states to withhold: as many, from the same parts, shown as often, and first shown at about the same steps."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cm6.data.curriculum import Curriculum
from cm6.data.plan import Plan
from cm6.errors import UserError
from cm6.hashing import mix
from cm6.types import Array

_CHUNK = 1 << 20
_LEAST_CHOICE = 8  # entries that count as one step, so that two seeds can choose otherwise


def drift_reach(changes: Sequence[float], confidence: float) -> float:
    """How far from the mean of these placebos' changes one more stays on one side, with that probability."""
    count = len(changes)
    return students_t(confidence, count - 1) * float(np.std(changes, ddof=1)) * math.sqrt(1 + 1 / count)


def students_t(probability: float, freedom: int) -> float:
    """With t = √freedom · tan(angle), the density of the angle goes as its cosine to the power freedom - 1.

    >>> round(students_t(0.975, 3), 3), round(students_t(0.9875, 14), 3)
    (3.182, 2.51)
    """
    edges = np.linspace(0, math.pi / 2, 20_001)
    masses = np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1)
    angle = np.interp(2 * probability - 1, np.append(0, masses.cumsum()) / masses.sum(), edges)
    return math.sqrt(freedom) * math.tan(angle)


def doses(curriculum: Curriculum, plan: Plan) -> tuple[Array, Array]:
    """For each state, a number for its part and how often withholding it would act, and the first entry where."""
    counts, firsts = np.zeros(curriculum.states, np.int64), np.full(curriculum.states, plan.schedule_entries)
    for start in range(curriculum.withheld_from, end := plan.cursor(plan.steps), _CHUNK):
        ids = curriculum.schedule["record"][start : min(start + _CHUNK, end)].astype(np.int64)
        np.add.at(counts, ids, 1)
        np.minimum.at(firsts, ids, start + np.arange(len(ids)))
    starts = [first for first, _ in curriculum.leaves()]
    return counts * len(starts) + np.searchsorted(starts, np.arange(curriculum.states), "right") - 1, firsts


def placebo(curriculum: Curriculum, plan: Plan, ids: Array, seed: int, strict: bool = True) -> Array:
    """What a step lacks in others, its neighbours make up. Unless `strict`, so do states of the nearest dose."""
    (dose, firsts), chosen = doses(curriculum, plan), [np.empty(0, np.int64)]
    steps = (plan.step_of(firsts) - 1) // -(-_LEAST_CHOICE // plan.step_size)
    taken = np.union1d(ids, ids if curriculum.withheld is None else curriculum.withheld)
    ids = ids if curriculum.withheld is None else np.setdiff1d(ids, curriculum.withheld)
    lacking: list[tuple[int, int]] = []  # each dose that too few others have, and how many more it needs
    for own in np.unique(dose[ids][firsts[ids] < plan.schedule_entries]):
        wanted, others = np.sort(steps[ids[dose[ids] == own]]), np.setdiff1d(np.flatnonzero(dose == own), taken)
        if (spare := len(others) - len(wanted)) < 0 and not strict:
            chosen.append(others)
            lacking.append((own, -spare))
            continue
        if spare < 0:
            raise UserError(
                f"--placebo: there are too few comparable samples for a placebo. It needs {-spare:,} more that are "
                "trained on as often as those on the list. Exclude fewer."
            )
        others, ranks = others[np.lexsort((mix(others, mix(np.array([seed]))), steps[others]))], np.arange(len(wanted))
        chosen.append(others[np.maximum.accumulate(steps[others].searchsorted(wanted) - ranks).clip(max=spare) + ranks])
    for own, count in lacking:
        others = np.setdiff1d(np.flatnonzero(firsts < plan.schedule_entries), np.concatenate([taken, *chosen]))
        chosen.append(others[np.lexsort((mix(others, mix(np.array([seed]))), abs(dose[others] - own)))[:count]])
    return np.sort(np.concatenate(chosen))


def fed_states(curriculum: Curriculum, plan: Plan) -> Array:
    """Those that withholding would act on."""
    fed = np.flatnonzero(doses(curriculum, plan)[1] < plan.schedule_entries)
    return fed if curriculum.withheld is None else np.setdiff1d(fed, curriculum.withheld)


def placebos_for(curriculum: Curriculum, plan: Plan, lists: Sequence[Array], count: int) -> list[Array]:
    """They match the longest of the lists in turn, and share no state as long as there are enough."""
    size = max(map(len, lists))
    models, sets = [ids for ids in lists if len(ids) == size], []
    left = others = np.setdiff1d(fed_states(curriculum, plan), np.concatenate(lists))
    if count and len(others) < size:
        raise UserError(f"The run has only {len(others):,} other samples for a placebo of {size:,}. Exclude fewer.")
    for seed in range(count):
        left, model = left if len(left) >= size else others, models[seed % len(models)]
        barred = np.setdiff1d(np.arange(curriculum.states), np.union1d(left, model))
        sets.append(placebo(replace(curriculum, withheld=barred), plan, np.sort(model), seed, strict=False))
        left = np.setdiff1d(left, sets[-1])
    return sets
