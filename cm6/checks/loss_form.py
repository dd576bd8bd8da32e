"""Finds out whether a loss that is one number is the mean that cm6 takes it for, when it joins the lanes' losses."""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

_DRAWS = 3  # One batch may hold only one class.

Scalar = tuple[float, float]  # a batch's loss and its weight
ScalarOf = Callable[[Sequence[int], int], Scalar]  # of the samples at these places, under that random state

SUM = (
    "The task's {name} returns a sum over its batch, and cm6 would average the sums of its {lanes} lanes "
    '(micro-batches), which gives a smaller gradient. Return each sample\'s loss, as from reduction="none". To keep '
    "the gradient's size, multiply that by your batch size."
)
OTHER_MEAN = (
    "The task's {name} returns a mean over tokens or with class weights, and cm6 doesn't have its divisor. So, as "
    "under DDP, a step of {lanes} lanes (micro-batches) isn't quite the step of one batch. Return "
    "cm6.cross_entropy(logits, labels, weight), or cm6.Losses(mean, weights=divisor). A causal language model divides "
    "by (labels[:, 1:] != -100).sum()."
)


def form_of(scalar_of: ScalarOf, size: int, rounding: float) -> Literal["sum", "other mean"] | None:
    """None if it is the right mean, or if its samples act on each other or it draws, so that there is no telling."""
    size = max(size, 2)
    once, repeated = (np.array([scalar_of([place] * count, 0)[0] for place in range(_DRAWS)]) for count in (1, size))
    if once.all() and np.allclose(repeated, size * once, rtol=0.15, atol=0):
        return "sum"
    if not np.allclose(repeated, once, rtol=rounding, atol=0):
        return None
    for places in (range(start, start + size) for start in range(0, _DRAWS * size, size)):
        alone, weights = np.array([scalar_of([place], 0) for place in places]).T
        together, again = (scalar_of(places, state)[0] for state in range(2))
        is_a_mean = together == again and min(alone) < together < max(alone) and weights.all()
        if is_a_mean and not np.isclose(together, np.average(alone, weights=weights), rtol=rounding, atol=0):
            return "other mean"
    return None
