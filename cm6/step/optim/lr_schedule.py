"""The learning rate as a function of the step."""

import math

from cm6.config.settings import UpdateSettings


def lr_scale(step: int, steps: int, settings: UpdateSettings) -> float:
    """The share of the peak learning rate at `step` of `steps`: a linear warm-up, a plateau, then the decay.

    >>> settings = UpdateSettings(warmup_steps=2, decay_fraction=0.5)
    >>> [lr_scale(step, 8, settings) for step in range(1, 9)]
    [0.5, 1.0, 1.0, 1.0, 1.0, 0.75, 0.5, 0.25]
    """
    warm_up = min(1.0, step / max(settings.warmup_steps, 1))
    left = min(1.0, (steps - step + 1) / max(settings.decay_fraction * steps, 1))
    height = left if settings.decay == "linear" else (1 - math.cos(math.pi * left)) / 2
    return warm_up * (settings.final_lr_fraction + (1 - settings.final_lr_fraction) * height)
