"""`cm6 effect RUN --without FILE`: trains the branch and its placebos as reruns, and keeps only their scores."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cm6.blame.answer import Question
from cm6.blame.rankings import has_ranked
from cm6.branch.placebo import doses, placebos_for
from cm6.data.curriculum import Curriculum
from cm6.data.items import Datasets
from cm6.data.plan import Plan
from cm6.data.withheld import withholding
from cm6.effect.scoring import Scoring
from cm6.effect.verdict import FEWEST
from cm6.errors import UserError, whole
from cm6.model.trained import Trained
from cm6.reruns.opening import newest_of, open_run
from cm6.reruns.rerun import Rerun, Reruns
from cm6.store.nested import quick_hash
from cm6.store.record import read_list
from cm6.types import Array, Report

_SELECTED = (
    "blame chose these samples by their effect on this very target, so the change overstates what they do to any "
    "other samples. Ask about samples that blame never saw, as with --rows."
)
_KEPT_BYTES = 2e9  # of the scores of earlier questions


def effect_without(
    trained: Trained,
    question: Question,
    without: Any,
    placebos: int = 4,
    from_step: int = 1,
    datasets: Datasets | None = None,
) -> Report:
    """`without` is a file or the ids themselves."""
    if 0 < (count := whole("--placebos", placebos, 1000)) < FEWEST:
        raise UserError(f"--placebos needs {FEWEST} or more to show how they vary, or 0 for a change with no verdict.")
    end = newest_of(trained, "effect")
    first = whole("--from-step", from_step, end["step"], least=1)
    with open_run(trained, datasets, end["environment"]["device"], "effect") as opened:
        trainer, progress, folder = opened.again.trainer, opened.progress, opened.folder
        context, world = trainer.context, trainer.context.world
        if not end["terminal"]:
            progress.say(f"note: the run has not ended, so effect is about its checkpoint of step {end['step']:,}.")
        target = next(iter(world.together(lambda: question(context))), None)
        plan = Plan.of(context.curriculum, context.settings.model_copy(update={"max_steps": end["step"]}))
        lists = world.from_leader(partial(_lists, context.curriculum, plan, without, count, first))
        reruns, scoring = Reruns(opened.again, end), Scoring(trainer, lists, target)
        del end  # Its tensors are as large as the model and its optimizer.
        target_key = target.fingerprint() if target else ""
        is_selected = world.from_leader(lambda: has_ranked(trained.model, target_key, lists[0]))
        if is_selected:
            progress.say(f"warning: {_SELECTED}")

        is_exact = reruns.is_exact_from(reruns.start_before(first))
        pairs = [reruns.without(ids, first, is_exact) for ids in lists]
        baseline = pairs[0][1] or Rerun(reruns.last_step)
        steps = sum(reruns.last_step - rerun.start for rerun in (baseline, *(rerun for rerun, _ in pairs)))
        drift = "" if is_exact else " The run doesn't repeat exactly here, so it is trained again too."
        progress.say(
            f"effect trains the run again without {len(lists[0]):,} sample(s), and {count} time(s) without as many "
            f"others. That is {steps:,} steps, or {steps / reruns.last_step:.1f} times the run.{drift}"
        )
        reruns.restore(reruns.last_step)
        key = quick_hash([reruns.key, target_key, scoring.of_run(0)["target"], lists[0].tolist(), first])[:16]
        with folder.at_work(key := world.from_leader(lambda: key), progress.say, _KEPT_BYTES):
            progress.expect(steps)
            kept = partial(reruns.result, folder=folder, name=key, progress=progress, doing="training the reruns")
            parent = kept(baseline, ["parent", count], scoring.of_the_parent)
            runs = [kept(rerun, [], partial(scoring.of_run, number)) for number, (rerun, _) in enumerate(pairs)]
        name = Path(without).name if isinstance(without, str | os.PathLike) else "the list"
        names = [f"without {name}", *(f"placebo {number}" for number in range(1, count + 1))]
        report = scoring.report(parent, runs, names, str(trained.model))
        if report["target"]:
            report["target"]["chosen_by_blame"] = is_selected
        report["verdict"] += f" But {_SELECTED}" * is_selected
        return report | {"steps": steps} | ({"rank": world.rank} if world.rank else {})


def _lists(curriculum: Curriculum, plan: Plan, without: Any, count: int, from_step: int) -> list[Array]:
    """Those of the samples that the run trained on from that step, and then each placebo's."""
    is_file = isinstance(without, str | os.PathLike)
    ids = read_list(Path(without).expanduser(), curriculum) if is_file else _given_ids(without)
    withholding(curriculum, ids, where=without if is_file else "without")
    from_then = replace(curriculum, withheld_from=plan.cursor(from_step - 1))
    ids = ids[doses(from_then, plan)[1][ids] < plan.schedule_entries]
    if not len(ids := ids if curriculum.withheld is None else np.setdiff1d(ids, curriculum.withheld)):
        raise UserError(
            f"The run trained on none of the listed samples from step {from_step:,} on, so they had no effect."
        )
    return [ids, *placebos_for(from_then, plan, [ids], count)]


def _given_ids(given: Any) -> Array:
    ids = np.asarray(sorted(given) if isinstance(given, set | frozenset) else given)
    if ids.ndim != 1 or (len(ids) and (ids.dtype.kind not in "iu" or ids.min() < 0)):
        raise UserError("without must be a file, or a list of sample ids: whole numbers from 0, and not a mask.")
    return np.unique(ids).astype(np.int64)
