"""Other states to withhold, as many and from the same steps."""

import numpy as np

from cm6.data.curriculum import Curriculum
from cm6.data.plan import Plan
from cm6.errors import UserError
from cm6.hashing import mix
from cm6.types import Array


def placebo(curriculum: Curriculum, plan: Plan, ids: Array, seed: int) -> Array:
    """A state is from the step that first shows it. What a step lacks in others, the next makes up."""
    met, listed = np.zeros((2, curriculum.states), bool)
    listed[ids] = True
    if curriculum.withheld is not None:
        met[curriculum.withheld] = True
    chosen, owed = [np.empty(0, np.int64)], 0
    for step in range(1, plan.steps + 1):
        shown = np.unique(curriculum.schedule["record"][plan.cursor(step - 1) : plan.cursor(step)]).astype(np.int64)
        new = shown[~met[shown]]
        met[new] = True
        owed += int(listed[new].sum())
        if owed:
            others = new[~listed[new]]
            chosen.append(others[mix(others, mix(np.array([seed]))).argsort()[:owed]])
            owed -= len(chosen[-1])
    if owed:
        raise UserError(f"--placebo: the steps of those states lack {owed:,} others to withhold instead. List fewer.")
    return np.sort(np.concatenate(chosen))
