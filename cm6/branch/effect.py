"""What a branch's change did: the paired change in each row's loss, beside that of placebos."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cm6.data.items import Datasets
from cm6.errors import UserError
from cm6.report.intervals import means
from cm6.report.page import Page, Part, interval_plot
from cm6.store.folder import RunFolder
from cm6.store.identity import describe, differences
from cm6.store.losses import RowValues
from cm6.store.record import withheld_by
from cm6.store.weights import Weights, load_weights
from cm6.tables import Table
from cm6.task import Task
from cm6.train.recomputation import recomputation
from cm6.train.tasks import load_tensors
from cm6.types import Array

_SETS = {"withheld": "the withheld states", "validation": "validation"}


def effect(
    run: Path,
    branch: Path,
    placebos: Sequence[Path] = (),
    data: Path | Datasets | None = None,
    task: type[Task] | str | None = None,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Every model is scored on the states that `branch` withholds, and on `run`'s validation set."""
    weights = [_final_weights(path) for path in (run, branch, *placebos)]
    for other in weights[1:]:
        if changes := differences({"model": weights[0].identity["model"]}, {"model": other.identity["model"]}):
            raise UserError(f"{other.path} is no branch of {run}: {describe(changes, 'in the run', 'there')}.")
    own, listed = (withheld_by(RunFolder(one.path), one.identity) for one in weights[:2])
    ids = np.empty(0, np.int64) if listed is None else np.setdiff1d(listed, () if own is None else own)
    with recomputation(RunFolder(run), data, task, trust_code, device="auto") as again:
        training, curriculum = again.training, again.training.setup.curriculum
        if len(ids) and ids[-1] >= curriculum.states:
            raise UserError(f"{branch} withholds states that the curriculum of {run} lacks.")
        held_out = curriculum.held_out()[0]
        sets = {"withheld": curriculum.rows(ids, np.zeros(len(ids), np.uint16)), "validation": held_out}
        groups = {"withheld": curriculum.groups(ids), "validation": np.arange(min(map(len, held_out.values())))}
        losses = []
        for one in weights:
            load_tensors(training.learner.task, one.tensors)
            losses.append({name: training.validator.score_rows(rows) for name, rows in sets.items()})
    changed = [
        {"run": str(one.path)} | {name: _change(losses[0][name], after[name], groups[name]) for name in sets}
        for one, after in zip(weights[1:], losses[1:], strict=True)
    ]
    return changed[0] | {"parent": str(run), "placebos": changed[1:], "verdict": _verdict(*changed)}


def _final_weights(path: Path) -> Weights:
    if not RunFolder(path).results.exists():
        state = RunFolder(path).read_status()["state"]
        raise UserError(f"{path} has not ended: it is {state}. Train it with --config {RunFolder(path).config}.")
    return load_weights(path)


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


def _verdict(branch: dict[str, Any], *placebos: dict[str, Any]) -> str:
    name = "withheld" if branch["withheld"] else "validation"
    if not placebos or not branch[name]:
        return (
            "With no placebo, this can't be told from drift: any change sends training down another path. "
            "Make some with `cm6 branch --placebo SEED`."
        )
    drift = [placebo[name]["mean_change"] for placebo in placebos]
    low, high = branch[name]["interval"] or [branch[name]["mean_change"]] * 2
    apart = low > max(0, *drift) or high < min(0, *drift)
    return (
        f"On the {name} states, the placebos change the loss by {min(drift):+.4f} to {max(drift):+.4f}. "
        f"The branch's {'interval' if branch[name]['interval'] else 'change'} "
        + ("lies beyond all of them." if apart else "doesn't lie beyond them and 0, so it may be drift.")
    )


def render_effect(report: dict[str, Any]) -> Page:
    runs, sets = (report, *report["placebos"]), {name: title for name, title in _SETS.items() if report[name]}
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
            [(Path(run["run"]).name, run[name]["mean_change"], run[name]["interval"]) for run in runs],
        )
        for name, title in sets.items()
    ]
    groups = f"The withheld states are from {report['withheld']['groups']:,} group(s). " if report["withheld"] else ""
    parts: list[Part] = [*plots, Table(("Change in loss, with its 95% interval, on", *header), rows)]
    title = f"cm6 effect: {Path(report['run']).name} beside {Path(report['parent']).name}"
    return Page(title, [*parts, groups + report["verdict"]])


def _change_text(change: dict[str, Any]) -> str:
    ends = " to ".join(f"{end:+.4f}" for end in change["interval"] or ()) or "one group, so no interval"
    return f"{change['mean_change']:+.4f} ({ends})"
