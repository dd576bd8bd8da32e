"""Finds the samples that make a step's gradient large, by taking that step again without some of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from cm6.diagnose.narrowing import smallest
from cm6.diagnose.trials import Trials

LOUD, _QUIET = 3, 2  # times the usual gradient norm: a suspect step's, and that of one that is rid of its culprits
_PARTS, _TRIED_PARTS = 16, (0, 1 / 3, 2 / 3, 1)  # of a step, and the places of those that must each be loud


def usual_norm(norms: Sequence[float]) -> float:
    """Of the steps before a jump. Most of them lie below it."""
    known = [norm for norm in norms if 0 < norm < math.inf]
    return float(np.quantile(known, 0.75)) if known else math.inf


@dataclass
class Suspects:
    trials: Trials
    usual_norm: float
    in_a_stretch: set[int] = field(default_factory=set)  # steps that are bad throughout, and the step after them

    def is_loud(self, norm: float) -> bool:
        return norm > LOUD * self.usual_norm

    def from_step(self, steps: range, known: list[int]) -> dict[int, list[int]]:
        """Those of the first of these steps, and if it is bad throughout, as with a corrupt file, of the next ones.

        The model that has lacked the `known` culprits takes each of them. There are no suspects if another step's
        samples give it a large gradient too.
        """
        origin, found = steps.start - 1, dict[int, list[int]]()
        of_others = self.trials.norm(self.trials.other_step, known, origin)
        usual = max(self.usual_norm, of_others)
        for step in steps:
            norm = self.trials.norm(step, known, origin)
            if norm <= LOUD * usual:
                break
            tried = _Step(self.trials, step, known, origin)
            is_bad_throughout = tried.is_loud_throughout(norm, usual)
            self.in_a_stretch |= {step} if is_bad_throughout or found else set()
            found[step] = tried.samples if is_bad_throughout else tried.loudest(_QUIET * usual)
            if not is_bad_throughout:
                break
        return {step: samples for step, samples in found.items() if samples}


class _Step:
    def __init__(self, trials: Trials, step: int, known: list[int], origin: int) -> None:
        self._trials, self._step, self._known, self._origin = trials, step, known, origin
        self.samples = [sample for sample in trials.samples_of(step) if sample not in known]

    def _norm_without(self, samples: list[int]) -> float:
        return self._trials.norm(self._step, [*self._known, *samples], self._origin)

    def loudest(self, quiet: float) -> list[int]:
        return smallest(self.samples, lambda some: self._norm_without(some) <= quiet)

    def is_loud_throughout(self, norm: float, usual: float) -> bool:
        """Ordinary samples' gradients partly cancel, so that a share of a step has the root of that share's norm."""
        if len(self.samples) < len(_TRIED_PARTS):
            return False
        parts = np.array_split(self.samples, min(_PARTS, len(self.samples)))
        for part in (parts[round(place * (len(parts) - 1))] for place in _TRIED_PARTS):
            share = len(part) / len(self.samples)
            alone = self._norm_without(np.setdiff1d(self.samples, part).tolist())
            if alone < max(1.5 * usual * math.sqrt(share), share * norm / 2):
                return False
        return True
