"""Finds where a run's recorded loss jumps: where it rises for whole steps, and not for one sample."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cm6.types import Array

_TRIMMED = 0.125  # the share of a step's samples, those with the highest losses, that its level leaves out
_BEFORE, _FEWEST_BEFORE, _AFTER = 30, 8, 8  # steps that give the usual level, and in which a jump must reach its top
_NOISES = 5  # that two steps in a row must lie above the usual level
_LEAST_SHARE = 0.03  # of the run's first losses. A smaller rise matters to nobody.
_CHUNK = 1 << 16


@dataclass(frozen=True)
class Jump:
    step: int  # the first whose loss is high, or not finite
    rise: float  # at its top. It is infinite for a loss that isn't finite.
    harmless: float  # the largest rise that counts as none


@dataclass(frozen=True)
class Climb:
    first: int
    last: int
    rise: float
    steepest: Jump


def level_of(losses: Array) -> float:
    """Of one step's samples. NaN if it has none."""
    known = np.sort(losses[~np.isnan(losses)]).astype(float)
    return float(known[: max(1, len(known) - math.ceil(_TRIMMED * len(known)))].mean()) if len(known) else math.nan


class Levels:
    """Each step's, from step 1. A step that has none takes that of the one before."""

    def __init__(self, levels: Array) -> None:
        known = np.flatnonzero(~np.isnan(levels))
        places = known[np.maximum(known.searchsorted(np.arange(len(levels)), "right") - 1, 0)] if len(known) else known
        self.values = levels[places]
        self._least = _LEAST_SHARE * float(np.median(np.abs(self.values[:3]))) if len(known) else 0

    def jumps(self) -> list[Jump]:
        """In the order of their steps. Those that follow each other closely are one."""
        found: list[Jump] = []
        steps, rises, noise = self._rises()
        for step in steps[rises > np.maximum(_NOISES * noise, self._least)].tolist():
            if not found or step > found[-1].step + _BEFORE // 2:
                found.append(self.at(step))
        return found

    def climb(self) -> Climb | None:
        """The largest rise of the usual level, however slow, if that is more than noise."""
        steps, rises, noise = self._rises()
        if not len(steps):
            return None
        usual = np.minimum(self.values[steps - 1], self.values[steps]) - rises
        top = int(np.argmax(usual - np.minimum.accumulate(usual)))
        foot = int(np.argmin(usual[: top + 1]))
        if usual[top] - usual[foot] <= max(_NOISES * float(np.median(noise[: top + 1])), self._least):
            return None
        steepest = int(steps[foot + np.argmax(rises[foot:top])])
        return Climb(int(steps[foot]), int(steps[top]), float(usual[top] - usual[foot]), self.at(steepest))

    def _rises(self) -> tuple[Array, Array, Array]:
        """The steps that could be a jump, how far each and the next lie above the usual level, and the noise there."""
        steps = np.arange(_FEWEST_BEFORE + 1, len(self.values))
        parts = [self._usual(steps[first : first + _CHUNK]) for first in range(0, len(steps), _CHUNK)]
        usual, noise = np.hstack(parts) if parts else np.empty((2, 0))
        return steps, np.minimum(self.values[steps - 1], self.values[steps]) - usual, noise

    def at(self, step: int, is_finite: bool = True) -> Jump:
        """Whether or not the loss jumps there."""
        if step < 2 or not len(self.values):
            return Jump(step, 0 if is_finite else math.inf, self._least)
        (usual,), (noise,) = self._usual(np.array([min(step, len(self.values) + 1)]))
        top = self.values[step - 1 : step - 1 + _AFTER].max(initial=usual) if is_finite else math.inf
        return Jump(step, float(top - usual), float(max(self._least, 2 * noise)))

    def _usual(self, steps: Array) -> tuple[Array, Array]:
        """The level before each, and how much that varies from step to step."""
        padded = np.concatenate([np.full(_BEFORE, np.nan), self.values])
        before = sliding_window_view(padded, _BEFORE)[steps - 1]
        changes = np.abs(np.diff(before, axis=1, append=before[:, -1:]))  # With one step before, that gives 0.
        return np.nanmedian(before[:, -_BEFORE // 2 :], 1), np.nanmedian(changes, 1)
