"""Finds suspect samples cheaply: by taking single steps again from one state, with and without some samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile

import numpy as np

from cm6.diagnose.narrowing import smallest
from cm6.diagnose.trials import Course, Trials

LOUD, _QUIET = 3, 2  # times the usual gradient norm: a suspect step's, and that of one that is rid of its culprits
EXTREME = 100  # times the usual gradient norm, which no ordinary sample gives any model
_ALIKE = 0.7  # of the first bad step's extra loss, that a later step must have to be bad throughout too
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
        other = _Step(self.trials, self.trials.other_step, known, steps.start - 1)
        usual, found = max(self.usual_norm, other.norm), dict[int, list[int]]()
        first = replace(other, step=steps.start)
        for tried in (replace(other, step=step) for step in steps):
            is_loud = tried.norm > LOUD * usual
            is_like_the_first = found and tried.level - other.level > _ALIKE * (first.level - other.level) > 0
            if not (is_like_the_first or (is_loud and tried.is_loud_throughout(usual))):
                self.in_a_stretch |= {*found, tried.step} if found else set()
                return found | ({tried.step: tried.loudest(_QUIET * usual)} if is_loud else {})
            found[tried.step] = tried.samples
        self.in_a_stretch |= set(found)
        return found

    def unlike_others(self, steps: range, by: float) -> list[int]:
        """The first of these steps, as long as one model's loss on them is so much higher than on other samples."""
        other = _Step(self.trials, self.trials.other_step, [], steps.start - 1)
        found = list(takewhile(lambda step: replace(other, step=step).level > other.level + by, steps))
        if not 1 < len(found) < len(steps):
            return []
        self.in_a_stretch |= set(found)
        return found


@dataclass(frozen=True)
class _Step:
    """Taken without the `known` culprits, by the model as it was after the step `origin`."""

    trials: Trials
    step: int
    known: list[int]
    origin: int

    @cached_property
    def samples(self) -> list[int]:
        return [sample for sample in self.trials.samples_of(self.step) if sample not in self.known]

    @property
    def norm(self) -> float:
        return self._without([]).norms[self.step]

    @property
    def level(self) -> float:
        return self._without([]).levels[self.step]

    def _without(self, samples: list[int]) -> Course:
        return self.trials.course(range(self.step, self.step + 1), [*self.known, *samples], self.origin)

    def loudest(self, quiet: float) -> list[int]:
        return smallest(self.samples, lambda some: self._without(some).norms[self.step] <= quiet)

    def is_loud_throughout(self, usual: float) -> bool:
        """Ordinary samples' gradients partly cancel, so that a share of a step has the root of that share's norm."""
        if len(self.samples) < len(_TRIED_PARTS):
            return False
        parts = np.array_split(self.samples, min(_PARTS, len(self.samples)))
        for part in (parts[round(place * (len(parts) - 1))] for place in _TRIED_PARTS):
            share = len(part) / len(self.samples)
            alone = self._without(np.setdiff1d(self.samples, part).tolist()).norms[self.step]
            if alone < max(1.5 * usual * math.sqrt(share), share * self.norm / 2):
                return False
        return True
