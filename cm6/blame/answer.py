"""From a question about a run to its checked answer."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial

import numpy as np

from cm6.blame.check import SIGNS, Check
from cm6.blame.inquiry import Inquiry
from cm6.blame.rankings import ranking_file, write_ranking
from cm6.blame.targets import Target
from cm6.blame.walk.credits import Credits
from cm6.data.items import Datasets
from cm6.data.plan import Plan
from cm6.errors import UserError, whole
from cm6.model.trained import Trained
from cm6.reruns.opening import newest_of, open_run
from cm6.reruns.progress import Progress
from cm6.run.context import RunContext
from cm6.types import Array, Report

Question = Callable[[RunContext], list[Target]]


@dataclass(frozen=True)
class Options:
    from_step: int = 1
    check: int = 4  # placebos
    top: int | float | str | None = None  # states in each list, or their share, as 0.05 or "5%"
    disk: float = 20  # GB
    each: bool = False  # Is every target checked, beside their mean?


class Blame(dict[str, Array]):
    """The arrays `state` and `forecast`."""

    check: Report | None  # docs/blame.md describes it


@dataclass(frozen=True)
class Answer:
    context: RunContext
    targets: list[Target]
    losses: Array  # by target
    credits: list[Credits]  # by target
    forecasts: Array  # by target and state
    top: int | None  # states in each list, if the user has said
    check: Report | None = None
    holds_from: int | None = None  # if the check has failed, a later step from which it passes
    later_lists: tuple[str, ...] = ()  # and the lists that do

    @property
    def steps(self) -> range:
        return self.credits[0].steps

    @property
    def status(self) -> str:
        return "UNCHECKED" if self.check is None else "PASS" if self.check["passed"] else "FAIL"

    @property
    def verdict(self) -> str:
        if (check := self.check) is None:
            return "NOT CHECKED: these forecasts may be noise."
        placebos = ", ".join(map(_change_text, check["real"][:8])) + ", ..." * (len(check["real"]) > 8)
        sentences = [_list_text(name, check[name]) for name in SIGNS]
        sentences.append(f"Without as many other samples (the placebos), it changes by {placebos}.")
        if rows := check.get("rows"):
            sentences = [f"A list passes for {sum(row['passed'] for row in rows):,} of the {len(rows):,} samples."]
        if check["passed"]:
            return " ".join(["PASS:", *sentences, "The check is about each list as a group, not each sample in it."])
        later = "No later step passes."
        if self.holds_from:
            which = f"The {self.later_lists[0]} list" if len(self.later_lists) == 1 and not rows else "The check"
            later = f"{which} passes with --from-step {self.holds_from}."
        return " ".join([f"FAIL: reruns don't confirm the forecasts from step {self.steps[0]:,}.", *sentences, later])

    def arrays(self, each: bool = False) -> Blame:
        blame = Blame(state=np.arange(self.forecasts.shape[1]), forecast=self.forecasts if each else self.forecasts[0])
        blame.check = self.check
        return blame


def _passed(check: Report) -> tuple[str, ...]:
    return tuple(name for name in SIGNS if check[name]["passed"])


def _list_text(name: str, tested: Report) -> str:
    if not tested["states"]:
        return f"No sample is forecast to be {name}."
    return (
        f"Without the {len(tested['states']):,} most {name} sample(s), the loss changes by "
        f"{_change_text(tested['real'])} (forecast: {tested['forecast']:+.3g}), so that list "
        f"{'passes' if tested['passed'] else 'fails'}."
    )


def _change_text(change: float | None) -> str:
    return "no finite number" if change is None else f"{change:+.3g}"


@contextmanager
def open_inquiry(
    trained: Trained, question: Question, options: Options, datasets: Datasets | None = None
) -> Iterator[tuple[Inquiry, Progress]]:
    """It has been asked, and holds the lock of its folder."""
    end = newest_of(trained, "blame")
    first = whole("--from-step", options.from_step, end["step"], least=1)
    with open_run(trained, datasets, end["environment"]["device"], "blame") as opened:
        context, progress = opened.again.trainer.context, opened.progress
        if (since := context.settings.without_from) > first:
            raise UserError(f"The run excludes samples from step {since:,} on. Give that step as --from-step.")
        targets = context.world.together(lambda: question(context))
        if not end["terminal"]:
            progress.say(f"note: the run has not ended, so blame is about its checkpoint of step {end['step']:,}.")
        inquiry = Inquiry(opened, end, first, options.disk * 1e9)
        del end  # Its tensors are as large as the model and its optimizer.
        inquiry.ask(targets)
        with inquiry.at_work():
            yield inquiry, progress


def answer(trained: Trained, question: Question, options: Options, datasets: Datasets | None = None) -> Answer:
    """Under torchrun, the processes that call it share the work, and each gets the answer."""
    if (placebos := whole("--check", options.check, 10_000)) in (1, 2):
        raise UserError(
            "--check needs 3 placebos or more to show how they vary, or 0 for an answer that isn't checked."
        )
    _count_of(options.top, 1)
    with open_inquiry(trained, question, options, datasets) as (inquiry, progress):
        context, steps, targets = inquiry.context, inquiry.steps, list(inquiry.targets)
        plan = Plan.of(context.curriculum, context.settings.model_copy(update={"max_steps": steps[-1]}))
        top = _count_of(options.top, context.curriculum.states)
        check = Check(context.curriculum, plan, steps[0], placebos, top)
        reruns = placebos + 2 + 2 * len(targets) * options.each if placebos else 0
        if placebos:
            check.require_states()
        progress.expect(reruns * len(steps))
        credits = inquiry.credits()
        found = Answer(
            context, targets, inquiry.losses, credits, np.array([one.by_state(steps[0]) for one in credits]), top
        )
        named = inquiry.folder.answers, inquiry.key, targets[0].fingerprint()
        values = context.curriculum, found.forecasts.mean(0)
        ranking = context.world.from_leader(partial(write_ranking, *named, *values, replacing=bool(placebos)))
        if not placebos:
            return found
        progress.say(f"the ranking is in {ranking}. Reruns will now check it.")
        report = check.report(found.forecasts, partial(inquiry.real_changes, steps[0]), options.each)
        found = replace(found, check=report)
        mark = "-".join([*_passed(report), "passed"]) if report["passed"] else "failed"
        context.world.from_leader(partial(ranking.replace, ranking_file(*named, mark)))
        for later in _later_starts(steps) if found.status == "FAIL" else ():
            if (check := replace(check, from_step=later)).list_size():
                progress.expect(reruns * (steps.stop - later))
                forecasts = np.array([one.by_state(later) for one in credits])
                retried = check.report(forecasts, partial(inquiry.real_changes, later), options.each)
                if retried["passed"]:
                    return replace(found, holds_from=later, later_lists=_passed(retried))
        return found


def _count_of(top: int | float | str | None, states: int) -> int | None:
    """A share is rounded up.

    >>> [_count_of(top, 110) for top in (7, "10%", 0.055, None)]
    [7, 11, 7, None]
    """
    if isinstance(top, str) or (isinstance(top, float) and top < 1):
        if not re.fullmatch(r"\d{1,2}(\.\d+)?%|0\.\d+", str(top)) or not (share := Fraction(str(top).rstrip("%"))):
            raise UserError("--top must be a number of samples, or a share between 0 and 100%, such as 5%.")
        return math.ceil(states * share / (100 if str(top).endswith("%") else 1))
    return None if top is None else whole("--top", top, 10**9, least=1)


def _later_starts(steps: range) -> list[int]:
    """Each leaves half as many steps as the one before.

    >>> _later_starts(range(1, 21))
    [11, 16, 19, 20]
    """
    return [steps[-(len(steps) >> halvings)] for halvings in range(1, len(steps).bit_length())]
