"""What a branch's change did: the paired change in each row's loss, beside that of placebos."""

from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from cm6.branch.placebo import doses, drift_reach
from cm6.data.items import Datasets
from cm6.errors import UserError
from cm6.model.building import load_tensors
from cm6.report.intervals import means
from cm6.report.page import Page, Part, interval_plot
from cm6.run.replay import open_replay
from cm6.store.folder import RunFolder
from cm6.store.identity import Identity, describe, differences, with_defaults
from cm6.store.losses import RowValues
from cm6.store.record import Record, open_record, withheld_by
from cm6.store.weights import load_weights
from cm6.tables import Table
from cm6.task import Task
from cm6.types import Array

_SETS = {
    "withheld": "the samples that the branch excludes",
    "own": "the samples that each run excludes",
    "validation": "validation",
}
_FEWEST = 3  # placebos
_CONFIDENCE = 0.9875  # on each side, so that each of two verdicts may be false 2.5% of the time


def effect(
    run: Path,
    branch: Path,
    placebos: Sequence[Path] = (),
    data: Path | Datasets | None = None,
    task: type[Task] | str | None = None,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Each is scored on the states that `branch` withholds, on those that it withholds itself, and on validation."""
    paths = run, branch, *placebos
    found = (withheld_by(RunFolder(path), _comparable(path, run)) for path in paths)
    already, *whole = (np.empty(0, np.int64) if ids is None else ids for ids in found)
    lists = [np.setdiff1d(ids, already) for ids in whole]
    with open_replay(RunFolder(run), data, task, trust_code, device="auto") as again:
        trainer, curriculum = again.trainer, again.trainer.context.curriculum
        lists = _that_act(open_record(branch, curriculum.folder), lists, placebos)
        held_out = curriculum.held_out()[0]

        def scored(path: Path, ids: Array | None) -> RowValues:
            load_tensors(trainer.task, load_weights(path).tensors)
            rows = held_out if ids is None else curriculum.rows(ids, np.zeros(len(ids), np.uint16))
            return trainer.validator.score_rows(rows)

        shared, changed = {"withheld": scored(run, lists[0]), "validation": scored(run, None)}, []
        for path, own in zip(paths[1:], lists, strict=True):
            before, changes = shared | {"own": scored(run, own)}, dict[str, Any](run=str(path))
            for name, ids in (("withheld", lists[0]), ("own", own), ("validation", None)):
                groups = np.arange(len(before[name])) if ids is None else curriculum.groups(ids)
                changes[name] = _change(before[name], scored(path, ids), groups)
            changed.append(changes)
    return changed[0] | {"parent": str(run), "placebos": changed[1:]} | judged(changed, lists)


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


def _change(before: RowValues, after: RowValues, groups: Array) -> dict[str, Any] | None:
    if not (counted := before.counted & after.counted).any():
        return None
    before, groups = before[counted], groups[counted]
    change = means({"loss": after.values["loss"][counted] - before.values["loss"]}, groups, before.weights, fewest=2)
    return {
        "states": len(before),
        "groups": len(np.unique(groups)),
        "loss_before": before.means()["loss"],
        "mean_change": change["loss"],
        "interval": change["loss_interval"],
    }


def judged(changed: Sequence[dict[str, Any]], lists: Sequence[Any]) -> dict[str, Any]:
    """Any run drifts, and is worse on what it lacked. So the branch, the first, must differ as no placebo would."""
    found: dict[str, Any] = {"beyond_placebos": {}}
    shared = max((len(np.intersect1d(a, b)) / len(a) for a, b in combinations(lists, 2)), default=0)
    if len(changed) - 1 < _FEWEST or shared > 0.5:
        lack = (
            f"two of these runs share {shared:.0%} of their excluded samples"
            if shared > 0.5
            else f"that takes {_FEWEST} placebos or more"
        )
        return found | {
            "verdict": (
                f"Can't tell this from drift, the change that excluding any samples causes: {lack}. Make placebos with "
                "`cm6 branch --placebo SEED`."
            )
        }
    sentences = []
    for name in (name for name in ("own", "validation") if all(one[name] for one in changed)):
        ours, *drift = (one[name]["mean_change"] for one in changed)
        reach = drift_reach(drift, _CONFIDENCE)
        beyond = found["beyond_placebos"][name] = abs(ours - fmean(drift)) > reach
        sentences.append(
            f"On {_SETS[name]}, one more placebo would change the loss by {fmean(drift) - reach:+.4f} to "
            f"{fmean(drift) + reach:+.4f}. The branch's {ours:+.4f} {'lies beyond that' if beyond else 'may be drift'}."
        )
    return found | {"verdict": " ".join(sentences)}


def render_effect(report: dict[str, Any]) -> Page:
    runs, sets = (report, *report["placebos"]), {name: title for name, title in _SETS.items() if report[name]}
    if not report["placebos"]:  # Its own states are the branch's.
        sets.pop("own", None)
    header = [
        f"{title} ({report[name]['states']:,}, loss {report[name]['loss_before']:.4f})" for name, title in sets.items()
    ]
    rows = [
        (f"{'branch' if run is report else 'placebo'} {run['run']}", *(_change_text(run[name]) for name in sets))
        for run in runs
    ]
    plots = [
        interval_plot(
            f"Change in loss on {title}",
            [(Path(run["run"]).name, run[name]["mean_change"], run[name]["interval"]) for run in runs if run[name]],
        )
        for name, title in sets.items()
    ]
    groups = f"The excluded samples are from {report['withheld']['groups']:,} group(s). " if report["withheld"] else ""
    parts: list[Part] = [*plots, Table(("Change in loss, with its 95% interval, on", *header), rows)]
    title = f"cm6 effect: {Path(report['run']).name} beside {Path(report['parent']).name}"
    return Page(title, [*parts, groups + report["verdict"]])


def _change_text(change: dict[str, Any] | None) -> str:
    if change is None:
        return ""
    ends = " to ".join(f"{end:+.4f}" for end in change["interval"] or ()) or "one group, so no interval"
    return f"{change['mean_change']:+.4f} ({ends})"
