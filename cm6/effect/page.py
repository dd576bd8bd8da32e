"""The report of `cm6 effect`, for people."""

import re
from dataclasses import dataclass
from pathlib import Path

from cm6.effect.verdict import SETS
from cm6.report.page import Page, Part, interval_plot
from cm6.tables import Table
from cm6.types import Report

_HEADER = "Loss on", "in the run", "change in the branch", "its 95% interval", "change in the placebos"


@dataclass(frozen=True)
class _Measure:
    """The lists have the branch first. A change is None if that rerun's loss is not finite."""

    title: str
    loss_before: float
    changes: list[float | None]
    intervals: list[list[float] | None]

    def row(self) -> tuple[str, ...]:
        ours, *others = self.changes
        finite = sorted(change for change in others if change is not None)
        placebos = _span([finite[0], finite[-1]] if finite else None) + ", or not finite" * (None in others)
        change = "not finite" if ours is None else f"{ours:+.4f}"
        return self.title, f"{self.loss_before:.4f}", change, _span(self.intervals[0]), placebos

    def plot(self, labels: list[str]) -> Part:
        points = zip(labels, self.changes, self.intervals, strict=True)
        known = [(label, change, interval) for label, change, interval in points if change is not None]
        return interval_plot(f"Change in loss on {self.title}", known)


def render_effect(report: Report) -> Page:
    measures, labels = _measures(report), [Path(run["run"]).name for run in (report, *report["placebos"])]
    parts: list[Part] = [measure.plot(labels) for measure in measures]
    parts.append(Table(_HEADER, [measure.row() for measure in measures]))
    if (withheld := report["withheld"]) and withheld["groups"] < withheld["states"]:
        parts.append(
            f"The excluded samples are from {withheld['groups']:,} group(s), over which the interval is taken."
        )
    title = f"cm6 effect: {Path(report['run']).name} beside {Path(report['parent']).resolve().name}"
    return Page(title, [*parts, re.sub(r"(?<=\.) (?=On |But )", "\n", report["verdict"])])


def _measures(report: Report) -> list[_Measure]:
    runs, measures = (report, *report["placebos"]), []
    if (target := report["target"]) and not target["is_validation"]:
        changes = [target["change"], *target["placebo_changes"]]
        measures.append(_Measure(target["about"], target["loss_before"], changes, [None] * len(runs)))
    for name, title in SETS.items():
        if report[name] and (name != "own" or report["placebos"]):  # With no placebo, `own` is `withheld` again.
            changes, intervals = ([run[name] and run[name][key] for run in runs] for key in ("mean_change", "interval"))
            title += f" ({report[name]['states']:,})"
            measures.append(_Measure(title, report[name]["loss_before"], changes, intervals))
    return measures


def _span(ends: list[float] | None) -> str:
    return " to ".join(f"{end:+.4f}" for end in ends or ())
