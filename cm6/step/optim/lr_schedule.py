"""The learning rate and the other settings of the update, as functions of the step."""

import math
from bisect import bisect_right

from cm6.config.settings import TrainSettings, UpdateSettings
from cm6.data.plan import Plan


def lr_scale(step: float, steps: int, settings: UpdateSettings) -> float:
    """The share of the peak learning rate at `step` of `steps`: a linear warm-up, a plateau, then the decay.

    >>> settings = UpdateSettings(warmup_steps=2, decay_fraction=0.5)
    >>> [lr_scale(step, 8, settings) for step in range(1, 9)]
    [0.5, 1.0, 1.0, 1.0, 1.0, 0.75, 0.5, 0.25]
    """
    warm_up = min(1.0, step / max(settings.warmup_steps, 1))
    left = min(1.0, (steps - step + 1) / max(settings.decay_fraction * steps, 1))
    height = left if settings.decay == "linear" else (1 - math.cos(math.pi * left)) / 2
    return warm_up * (settings.final_lr_fraction + (1 - settings.final_lr_fraction) * height)


class Phases:
    """The stretches between a run's `train.changes`. No change reaches back to an earlier step."""

    def __init__(self, settings: TrainSettings, plan: Plan) -> None:
        self._firsts = [0, *(change["step"] for change in settings.changes)]
        self._settings = [settings.model_copy(update=settings.changed_by(first)) for first in self._firsts]
        self._lengths = [plan.before(first + 1).steps for first in self._firsts]  # of the run, as each phase plans it

    def settings(self, step: int) -> TrainSettings:
        return self._settings[bisect_right(self._firsts, step) - 1]

    def lr_scale(self, step: int) -> float:
        """If another batch size leaves more or fewer steps, the rest of the curve is stretched to fit them."""
        place: float = step
        for phase in range(bisect_right(self._firsts, step) - 1, 0, -1):
            done, before, after = self._firsts[phase] - 1, *self._lengths[phase - 1 : phase + 1]
            if before != after:
                place = done + (place - done) * (before - done) / (after - done)
        return lr_scale(place, self._lengths[0], self.settings(step))
