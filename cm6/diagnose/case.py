"""Finds what there is to explain in a run's record, goes back to before it, and has its cause sought."""

import math
import re
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from cm6.checks.circumstances import OF_A_FILE, known_differences
from cm6.diagnose.cause import LOOK_AHEAD, LOOK_BACK, Finding, Search
from cm6.diagnose.jumps import Climb, Jump, Levels, level_of
from cm6.diagnose.suspects import EXTREME, LOUD, usual_norm
from cm6.diagnose.trials import Course, Trials
from cm6.errors import RunFailure, UserError
from cm6.reruns.opening import Opened
from cm6.reruns.rerun import Reruns
from cm6.store.checkpoint import Checkpoint
from cm6.store.identity import differences
from cm6.store.losses import mapped_values
from cm6.store.proof import Proof
from cm6.types import Array

_MOST_JUMPS = 3  # that are looked into, if the first ones turn out to be only harder samples
_LARGE = 5  # times the rise that is harmless
_NEAR = 20  # steps, within which a jump is the one that the user means, or leads to a loss that isn't finite
_LONGEST, _LULL = 50, 5  # steps, of a stretch of large gradients that is looked at, and of a gap in it
_EARLIER = 20  # steps before a jump, at least, of the earlier model


@dataclass(frozen=True)
class Diagnosis:
    finding: Finding
    jump: Jump | None = None
    as_it_was: Course | None = None
    checkpoint: int | None = None


class Case:
    """Every process makes one, and calls its methods."""

    def __init__(self, opened: Opened, reruns: Reruns, end: Checkpoint) -> None:
        self._again, self._reruns, self._progress = opened.again, reruns, opened.progress
        self._context, history = opened.again.trainer.context, end["metrics"]["steps"]
        self._norms = dict(enumerate(history["gradient_norm"].tolist(), 1))
        self._then = end["environment"], Proof.of(end).circumstances
        self._recorded = self._context.world.from_leader(lambda: self._recorded_levels(history["loss"].numpy()))
        self.failed_at: int | None = self._context.world.from_leader(self._step_that_is_not_finite)
        self.last_step = max(len(self._recorded), self.failed_at or 0)

    def _recorded_levels(self, means: Array) -> Array:
        """A run that is training or has failed has recorded steps past its newest checkpoint."""
        plan, losses = self._context.plan, mapped_values(self._again.folder.losses)
        if not self._again.trainer.state.knows_rows:
            return means
        last = max(
            len(means),
            min(int(plan.step_of(len(losses))) - 1, plan.steps) if len(losses) < plan.schedule_entries else plan.steps,
        )
        edges = plan.cursors(np.arange(last + 1)).tolist()
        return np.array([level_of(losses[start:stop]) for start, stop in pairwise(edges)])

    def _step_that_is_not_finite(self) -> int | None:
        status = self._again.folder.read_status()
        found = (
            re.search(r"not finite (?:at|after) step (\d+)", status["reason"]) if status["state"] == "failed" else None
        )
        return int(found[1]) if found else None

    def diagnosis(self, trials: Trials, near: int | None) -> Diagnosis:
        """Of the jump `near` that step, or else of what ended the run, or else of the first large jump."""
        if self.failed_at and near is not None and abs(near - self.failed_at) <= LOOK_AHEAD:
            return self._of_the_failure(trials, self.failed_at)
        levels = Levels(self._recorded)
        jumps = levels.jumps()
        if near is not None:
            nearest = min(jumps, key=lambda jump: abs(jump.step - near), default=None)
            return self._of(trials, nearest if nearest and abs(nearest.step - near) <= _NEAR else levels.at(near))
        if self.failed_at:
            last = self._of_the_failure(trials, self.failed_at)
            if last.finding.cause != "model":
                return last
            # Samples may have brought the model into that state.
            first = self._of_the_first(trials, [jump for jump in jumps if last.jump and jump.step < last.jump.step])
            return first if first.finding.cause == "data" else last
        if not jumps and (climb := levels.climb()):
            return self._of_a_climb(trials, climb)
        return self._of_the_first(trials, jumps)

    def _of_the_first(self, trials: Trials, jumps: list[Jump]) -> Diagnosis:
        """That is large and does damage, since later ones may only follow from it."""
        largest = max((jump.rise for jump in jumps), default=0)
        in_order = sorted(jumps, key=lambda jump: (jump.rise < min(largest / 2, _LARGE * jump.harmless), jump.step))
        found = Diagnosis(Finding("none", None, "no two steps in a row have a clearly higher loss than those before"))
        for jump in in_order[:_MOST_JUMPS]:
            if (found := self._of(trials, jump)).finding.cause != "none":
                break
        return found

    def loudest_step(self) -> tuple[int, float] | None:
        """With how many times the usual gradient it had, if that is extreme."""
        if (usual := usual_norm(list(self._norms.values()))) == math.inf:
            return None
        step = max(self._norms, key=self._norms.__getitem__)
        return (step, self._norms[step] / usual) if self._norms[step] > EXTREME * usual else None

    def _of_a_climb(self, trials: Trials, climb: Climb) -> Diagnosis:
        if (found := self._of(trials, climb.steepest)).finding.cause != "none":
            return found
        reason = (
            f"the loss climbs slowly, by {climb.rise:.3g} from step {climb.first:,} to {climb.last:,}, as it does if "
            "the rate is too high or the later samples are harder"
        )
        return Diagnosis(Finding("none", None, reason))

    def _of_the_failure(self, trials: Trials, step: int) -> Diagnosis:
        """The last steps were never recorded, and may hold a jump that led to it."""
        start, last = self._reruns.start_before(step), min(step + 1, self._context.plan.steps)
        self._progress.expect(last - start)
        replayed = trials.replay(start, last)  # Weights that aren't finite show in the next step.
        if math.inf not in replayed.norms.values():
            return self._not_repeated(Jump(step, math.inf, 0), replayed, start)
        step = max(replayed.norms)
        self._norms |= replayed.norms
        self._recorded = np.array([*self._recorded[:start], *replayed.levels.values()])[: step - 1]
        levels = Levels(self._recorded)
        leading = [jump for jump in levels.jumps() if jump.step >= step - 2 * _NEAR]
        if leading and (found := self._of(trials, leading[-1], step)).finding.cause != "none":
            return found
        return self._of(trials, levels.at(step, is_finite=False))

    def _of(self, trials: Trials, jump: Jump, through: int = 0) -> Diagnosis:
        last = min(max(jump.step + LOOK_AHEAD, through, self._last_loud_step(jump) + 3), self._context.plan.steps)
        if not (kept := [step for step in self._reruns.checkpoints if step < jump.step]):
            raise UserError(f"{self._again.folder.path} keeps no checkpoint before step {jump.step:,}.")
        steps = range(max(jump.step - LOOK_BACK, kept[0] + 1), last + 1)
        start = self._reruns.start_before(steps.start)
        self._progress.say(
            f"the loss jumps at step {jump.step:,}, so diagnose goes back to the checkpoint of step {start:,}."
        )
        self._progress.expect(steps.stop - start + 200)
        trials.look_at(steps, start)
        as_it_was = trials.course(steps, probed=steps)
        if self._was_milder(as_it_was, jump):
            return self._not_repeated(jump, as_it_was, start)
        self._norms |= as_it_was.norms
        well_before = [step for step in kept if 0 < step <= min(jump.step - _EARLIER, steps.start - 1)]
        on_the_way = max(start, min(jump.step - 2 * _EARLIER, steps.start - 1), (start + steps.start) // 2)
        earlier = well_before[-1] if well_before else on_the_way
        finding = Search(trials, jump, steps, as_it_was, self._usual_norm(jump), earlier).finding()
        return Diagnosis(finding, jump, as_it_was, start)

    def _usual_norm(self, jump: Jump) -> float:
        return usual_norm([self._norms.get(step, 0) for step in range(jump.step - 40, jump.step - 3)])

    def _last_loud_step(self, jump: Jump) -> int:
        """Of those that closely follow the jump and each other, since a corrupt file may fill many."""
        loud, last = LOUD * self._usual_norm(jump), jump.step
        for step in range(jump.step, jump.step + _LONGEST):
            if step <= last + _LULL and self._norms.get(step, 0) > loud:
                last = step
        return last

    def _was_milder(self, course: Course, jump: Jump) -> bool:
        """Have the steps come out otherwise than in the record, with less than half its jump?"""
        if math.inf in course.norms.values():
            return False
        steps = [step for step in course.levels if jump.step <= step <= len(self._recorded)]
        own = course.levels if self._again.trainer.state.knows_rows else course.means
        now, then = (
            np.array(levels) for levels in ([own[step] for step in steps], self._recorded[np.array(steps, int) - 1])
        )
        return math.isinf(jump.rise) or bool(
            steps and np.nanmax(then) - np.nanmax(now) > max(jump.rise / 2, jump.harmless)
        )

    def _not_repeated(self, jump: Jump, course: Course, start: int) -> Diagnosis:
        trainer, (there, then) = self._again.trainer, self._then
        here, now = trainer.context.hardware.environment(), trainer.circumstances
        code = [name for name in differences(then or now, now) if name.startswith(OF_A_FILE)]
        if not self._reruns.was_exact or differences(there, here) or code:
            raise RunFailure(
                f"Taken again here, the steps up to {jump.step:,} don't jump. Only a bitwise identical replay could "
                "say why, which needs an exact run, its own code and its own kind of hardware. "
                f"{known_differences(there, then, here, now)}."
            )
        reason = "the same steps don't jump when they are taken again, on the same kind of hardware, in an exact run"
        return Diagnosis(Finding("hardware", jump.step, reason), jump, course, start)
