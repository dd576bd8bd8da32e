"""The report of `cm6 effect`, for people."""

from pathlib import Path

from cm6.effect.verdict import SETS
from cm6.report.page import Page, Part, interval_plot
from cm6.tables import Table
from cm6.types import Report


def render_effect(report: Report) -> Page:
    runs, sets = (report, *report["placebos"]), {name: title for name, title in SETS.items() if report[name]}
    if not report["placebos"]:  # Its own states are the branch's.
        sets.pop("own", None)
    names = [f"{'branch' if run is report else 'placebo'} {run['run']}" for run in runs]
    columns = {
        f"{title} ({report[name]['states']:,}, loss {report[name]['loss_before']:.4f})": [
            _text(run[name]) for run in runs
        ]
        for name, title in sets.items()
    }
    changes = {
        title: [run[name] and (run[name]["mean_change"], run[name]["interval"]) for run in runs]
        for name, title in sets.items()
    }
    if (target := report["target"]) and not target["is_validation"]:
        own = [target["change"], *target["placebo_changes"]]
        texts = ["not finite" if change is None else f"{change:+.4f}" for change in own]
        columns = {f"{target['about']} (loss {target['loss_before']:.4f})": texts} | columns
        changes = {"the target": [None if change is None else (change, None) for change in own]} | changes
    labels = [
        Path(run["run"]).name if Path(run["run"]).name[1:] else name for run, name in zip(runs, names, strict=True)
    ]
    parts: list[Part] = [
        interval_plot(
            f"Change in loss on {title}", [(label, *one) for label, one in zip(labels, own, strict=True) if one]
        )
        for title, own in changes.items()
    ]
    parts.append(
        Table(("Change in loss, with its 95% interval, on", *columns), list(zip(names, *columns.values(), strict=True)))
    )
    groups = f"The excluded samples are from {report['withheld']['groups']:,} group(s). " if report["withheld"] else ""
    title = f"cm6 effect: {Path(report['run']).name} beside {Path(report['parent']).name}"
    return Page(title, [*parts, groups + report["verdict"]])


def _text(change: Report | None) -> str:
    if change is None:
        return ""
    ends = " to ".join(f"{end:+.4f}" for end in change["interval"] or ()) or "one group, so no interval"
    return f"{change['mean_change']:+.4f} ({ends})"
