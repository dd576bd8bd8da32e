"""`cm6 effect RUN BRANCH`: compares branches that the user has trained."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cm6.blame.answer import Question
from cm6.branch.placebo import doses
from cm6.data.items import Datasets
from cm6.effect.scoring import Scoring
from cm6.errors import UserError
from cm6.model.building import load_tensors
from cm6.model.trained import Trained
from cm6.run.replay import open_replay
from cm6.store.folder import RunFolder
from cm6.store.identity import Identity, describe, differences, with_defaults
from cm6.store.record import Record, open_record, withheld_by
from cm6.store.weights import load_weights
from cm6.types import Report


def compare_branches(
    trained: Trained, question: Question, branches: Sequence[Path], datasets: Datasets | None = None
) -> Report:
    """The first is the branch, and the others are its placebos."""
    run, (branch, *placebos) = trained.model, branches
    found = (withheld_by(RunFolder(path), _comparable(path, run)) for path in (run, *branches))
    already, *whole = (np.empty(0, np.int64) if ids is None else ids for ids in found)
    lists = [np.setdiff1d(ids, already) for ids in whole]
    with open_replay(RunFolder(run), datasets or trained.data, trained.task, trained.trust_code, "auto") as again:
        trainer, context = again.trainer, again.trainer.context
        lists = _that_act(open_record(branch, context.curriculum.folder), lists, placebos)
        scoring, runs = Scoring(trainer, lists, next(iter(question(context)), None)), []
        load_tensors(trainer.task, load_weights(run).tensors)
        parent = scoring.of_the_parent()
        for number, path in enumerate(branches):
            load_tensors(trainer.task, load_weights(path).tensors)
            runs.append(scoring.of_run(number))
        return scoring.report(parent, runs, list(map(str, branches)), str(run))


def _comparable(path: Path, run: Path) -> Identity:
    """Its identity, if it differs from the run in nothing but what it withholds."""
    if not RunFolder(path).results.exists():
        state = RunFolder(path).read_status()["state"]
        raise UserError(f"{path} has not ended: it is {state}. Train it with --config {RunFolder(path).config}.")
    ours, theirs = (RunFolder(one).read_results() for one in (run, path))
    first, second = (with_defaults(one["identity"]) | {"steps": one["steps"]} for one in (ours, theirs))
    if changes := {name: pair for name, pair in differences(first, second).items() if "train.without" not in name}:
        raise UserError(
            f"{path} must be a branch of {run} that only excludes samples, but it differs in more: "
            f"{describe(changes, 'in the run', 'there')}."
        )
    return theirs["identity"]


def _that_act(branch: Record, lists: Sequence[Any], placebos: Sequence[Path]) -> list[Any]:
    """Of each list, the states that the parent was fed in its place. A placebo's must be the branch's dose."""
    dose, firsts = doses(branch.curriculum, branch.plan)
    acting = [ids[firsts[ids] < branch.plan.schedule_entries] for ids in lists]
    wanted, *others = (np.sort(dose[ids]) for ids in acting)
    if not len(wanted):
        raise UserError(f"{branch.folder.path} excludes no sample that its parent was trained on, so it has no effect.")
    for path, found in zip(placebos, others, strict=True):
        first = open_record(path, branch.curriculum.folder).settings.without_from
        if first != branch.settings.without_from or not np.array_equal(found, wanted):
            raise UserError(
                f"{path} is not a placebo for this branch: the samples that it excludes are trained on more or less "
                "often, or come from other parts. Make it with `cm6 branch --placebo`."
            )
    return acting
