"""From a jump to its cause. A large gradient makes a sample a suspect, and only reruns can convict it."""

import math
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Literal

from cm6.diagnose.jumps import Jump
from cm6.diagnose.suspects import EXTREME, Suspects
from cm6.diagnose.trials import Course, Trials

Cause = Literal["data", "model", "hardware", "none"]

LOOK_BACK, LOOK_AHEAD = 12, 10  # steps round a jump
_MOST_ROUNDS = 8  # each of which looks for the culprits of one blow
_LEAST_DAMAGE = 0.25  # of the recorded rise, that the probe must share, unless it suffers far more than it wanders
_CALM = 1 / 3  # of the damage, that a calm rerun may show. The loss on the probe wanders in any run.
_EARLIER_DAMAGE = 0.1  # of the damage, that the culprits must do to an earlier model, unless it is a jump in any case


@dataclass(frozen=True)
class Finding:
    cause: Cause
    step: int | None  # that did the damage
    reason: str
    culprits: dict[int, list[int]] = field(default_factory=dict)  # by step
    calm: Course | None = None  # without them
    triggers: dict[int, list[int]] = field(default_factory=dict)  # that set off a jump which is the model's fault

    @property
    def states(self) -> list[int]:
        return _all(self.culprits)


def _all(by_step: dict[int, list[int]]) -> list[int]:
    return sorted({sample for samples in by_step.values() for sample in samples})


@dataclass
class Search:
    trials: Trials
    jump: Jump
    steps: range  # that are looked at
    as_it_was: Course  # those steps, each with the probe
    usual_norm: float
    earlier: int  # a step well before them, whose model is to be tried too

    def __post_init__(self) -> None:
        self._suspects = Suspects(self.trials, self.usual_norm)

    def finding(self) -> Finding:
        damage = self.as_it_was.damage()
        wandering = self.as_it_was.damage(before=self.jump.step - 1)
        if damage <= max(self.jump.harmless, min(_LEAST_DAMAGE * self.jump.rise, 2 * wandering)):
            reason = "the model does no worse on other samples than before, so the samples there are only harder"
            return Finding("none", None, reason)
        self._limit = min(damage / 2, self._noticeable(self.as_it_was))
        found = self._by_gradients() or self._by_whole_steps()
        if not found:
            reason = "other samples set it off as well, and it comes back without any that stand out"
            return Finding("model", self._first_damaged(self.as_it_was), reason)
        return self._tested(self._pruned(found), damage)

    def _without(self, found: dict[int, list[int]]) -> Course:
        """From the first suspect step, since the earlier ones are the run's own."""
        steps = range(min(found), self.steps.stop)
        probed = sorted({*steps[1::3], steps[-1]})
        return self.trials.course(steps, _all(found), probed=probed)

    def _damage(self, course: Course) -> float:
        """With any that the steps before it have done."""
        before = min(loss for step, loss in self.as_it_was.probed.items() if step < min(course.norms))
        return course.damage(since=before)

    def _is_calm(self, course: Course) -> bool:
        return self._damage(course) <= self._limit

    def _noticeable(self, course: Course) -> float:
        """The rise on the probe that counts, beside that course's. Beside an infinite one, it is a doubling."""
        damage, first = course.damage(), next(iter(course.probed.values()))
        return max(self.jump.harmless, abs(first) if math.isinf(damage) else _CALM * damage)

    def _first_damaged(self, course: Course) -> int:
        """The step by which the probe has noticeably suffered, or else the last."""
        lowest, noticeable = math.inf, self._noticeable(course)
        for step, loss in course.probed.items():
            if loss - (lowest := min(lowest, loss)) > noticeable:
                return step
        return max(course.norms)

    def _by_gradients(self) -> dict[int, list[int]]:
        """After the first blow every gradient is large, so each round looks at the run without the culprits so far."""
        found, cleared, course = dict[int, list[int]](), set[int](), self.as_it_was
        while len(cleared) < _MOST_ROUNDS and self._damage(course) > self.jump.harmless:
            last = self._first_damaged(course)
            loud = (at for at, norm in course.norms.items() if at <= last and self._suspects.is_loud(norm))
            if (step := next((at for at in loud if at not in cleared), None)) is None:
                break
            cleared.add(step)
            if more := self._suspects.from_step(range(step, self.steps.stop), _all(found)):
                found |= more
                course = self._without(found)
        return found if self._is_calm(course) else {}

    def _by_whole_steps(self) -> dict[int, list[int]]:
        """For samples that do harm with a gradient of the usual size. Where a run is on the edge, any step may seem
        to, so these must do much of the damage to the earlier model too.
        """
        last = self._first_damaged(self.as_it_was)
        stretch = self._suspects.unlike_others(range(self.jump.step, self.steps.stop), self.jump.rise / 2)
        for steps in (stretch, [last], [last - 1]):
            whole = {step: self.trials.samples_of(step) for step in steps if step in self.steps}
            if whole and self._is_calm(self._without(whole)) and self._harm_earlier(whole) > self._limit:
                return whole if len(whole) > 1 else self._halved(*whole.popitem())
        return {}

    def _halved(self, step: int, samples: list[int]) -> dict[int, list[int]]:
        """As long as one half is enough. Each test is a rerun, so a finer search would cost too much."""
        for half in (samples[: len(samples) // 2], samples[len(samples) // 2 :]) if len(samples) > 1 else ():
            if self._is_calm(self._without({step: half})):
                return self._halved(step, half)
        return {step: samples}

    def _pruned(self, found: dict[int, list[int]]) -> dict[int, list[int]]:
        """A step may have been loud and harmless: the run is about as calm with its samples as without."""
        calmest = self._damage(self._without(found))
        as_calm = min(self._limit, calmest + max(calmest, self.jump.harmless))
        for step in sorted(found.keys() - self._suspects.in_a_stretch):
            rest = {at: samples for at, samples in found.items() if at != step}
            if rest and self._damage(self._without(rest)) <= as_calm:
                found = rest
        return found

    def _harm_earlier(self, found: dict[int, list[int]]) -> float:
        """How much worse an earlier model does on the probe if it takes the same steps with those samples."""
        steps = range(min(found), min(max(found) + 6, self.steps.stop))
        with_them, without = (
            self.trials.course(steps, ids, origin=self.earlier, probed=steps[1::2] or steps)
            for ids in ([], _all(found))
        )
        if math.inf in without.norms.values():
            return 0
        if max(with_them.norms.values()) > EXTREME * max(self.usual_norm, *without.norms.values()):
            return math.inf  # If Adam has met them before, it hides what they do.
        if math.inf in with_them.norms.values():
            return math.inf
        return max(with_them.probed[step] - loss for step, loss in without.probed.items())

    def _tested(self, found: dict[int, list[int]], damage: float) -> Finding:
        step, count = min(found), len(_all(found))
        of_the_model = Finding("model", step, "")
        if (others := self._others(found)) and self._is_calm(self._without(others)):
            reason = (
                "it is as calm without other samples as without the suspects, so the run was on the edge in any case"
            )
            return replace(of_the_model, reason=reason)
        if self._harm_earlier(found) <= min(self.jump.harmless, _EARLIER_DAMAGE * damage):
            reason = f"{count:,} sample(s) set it off, but they are harmless to the model of step {self.earlier:,}"
            return replace(of_the_model, reason=reason, triggers=found, calm=self._without(found))
        reason = (
            "the run is calm without them and still jumps without as many others, and they harm the model of step "
            f"{self.earlier:,} too"
        )
        return Finding("data", step, reason, found, self._without(found))

    def _others(self, found: dict[int, list[int]]) -> dict[int, list[int]]:
        """As many from the same steps, or where those have too few, from the nearest ones."""
        taken, others = set(_all(found)), dict[int, list[int]]()
        for step, samples in found.items():
            nearest = sorted(self.steps, key=lambda at: (abs(at - step), -at))
            free = ((at, one) for at in nearest for one in self.trials.samples_of(at) if one not in taken)
            for at, sample in islice(free, len(samples)):
                taken.add(sample)
                others.setdefault(at, []).append(sample)
        return others
