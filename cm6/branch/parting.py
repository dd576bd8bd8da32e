"""The first step at which a run would differ from another, found without training either."""

from dataclasses import dataclass

import numpy as np

from cm6.config.settings import TrainSettings
from cm6.data.content import Chains, read_again
from cm6.data.curriculum import Curriculum
from cm6.data.gather import fed_entries
from cm6.data.plan import Plan
from cm6.store.identity import Identity, differences, understood, with_defaults
from cm6.train.optimizer import lr_scale

# These decide only which entries and which share of the learning rate each step has.
_BY_STEP = ("max_steps", "tail", "without", "warmup_steps", "decay", "decay_fraction", "final_lr_fraction")


@dataclass(frozen=True)
class Course:
    """All that decides a run's steps."""

    identity: Identity
    curriculum: Curriculum

    @property
    def settings(self) -> TrainSettings:
        return understood(TrainSettings, self.identity["train"])

    @property
    def plan(self) -> Plan:
        return Plan(len(self.curriculum.schedule), self.settings)


def from_the_start(first: Course, second: Course, scheduled: bool = False) -> list[str]:
    """The settings by which the two don't even share a step 0. A task's own schedulers may go by any of them."""
    changes = differences(with_defaults(first.identity), with_defaults(second.identity))
    by_step = tuple(f"train.{name}" for name in (("without",) if scheduled else _BY_STEP))
    settings = [name for name in changes if name not in by_step and not name.startswith("curriculum.sha256")]
    return settings or (["the number of steps"] if scheduled and first.plan.steps != second.plan.steps else [])


def first_difference(first: Course, second: Course, scheduled: bool = False) -> tuple[int | None, str]:
    """The step, and what differs at it. None if the two are one run."""
    if settings := from_the_start(first, second, scheduled):
        return 1, ", ".join("what model.options load" if name == "loaded" else name for name in settings)
    sides = [(course.curriculum, course.plan, course.settings) for course in (first, second)]
    same_rows = first.curriculum.manifest.hashes() == second.curriculum.manifest.hashes()
    begun, steps = Chains.begun(0, first.settings.lanes), [plan.steps for _, plan, _ in sides]
    for step in range(1, min(steps) + 1):
        ours, theirs = (fed_entries(curriculum, plan.entries(step)) for curriculum, plan, _ in sides)
        if not np.array_equal(ours, theirs):
            return step, "an entry"
        if len({lr_scale(step, plan.steps, settings) for _, plan, settings in sides}) > 1:
            return step, "the learning rate"
        in_doubt = not same_rows or (ours[0] < 0).any()  # A blank row may be another's.
        if in_doubt and len({read_again(curriculum, plan, begun, step - 1, step) for curriculum, plan, _ in sides}) > 1:
            return step, "the content of a row"
    return (min(steps) + 1, "the number of steps") if steps[0] != steps[1] else (None, "nothing")
