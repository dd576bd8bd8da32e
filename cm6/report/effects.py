"""The report of `cm6 effect`, as text and as a page."""

from html import escape
from pathlib import Path
from typing import Any

from cm6.report.inspection import Table
from cm6.report.page import columns, html_table, whole_page
from cm6.report.plots import interval_plot
from cm6.tables import table

_SETS = {"withheld": "the withheld states", "validation": "validation"}


def _changes(report: dict[str, Any]) -> Table:
    runs = [("branch", report), *(("placebo", placebo) for placebo in report["placebos"])]
    sets = [name for name in _SETS if report[name]]
    header = [f"{_SETS[name]} ({report[name]['states']:,}, loss {report[name]['loss_before']:.4f})" for name in sets]
    rows = [(f"{role} {run['run']}", *(_change_text(run[name]) for name in sets)) for role, run in runs]
    return Table(("Change in loss, with its 95% interval, on", *header), rows)


def _change_text(change: dict[str, Any]) -> str:
    ends = " to ".join(f"{end:+.4f}" for end in change["interval"] or ()) or "one group, so no interval"
    return f"{change['mean_change']:+.4f} ({ends})"


def _remarks(report: dict[str, Any]) -> str:
    withheld = report["withheld"]
    return (f"The withheld states are from {withheld['groups']:,} group(s). " if withheld else "") + report["verdict"]


def render_effect(report: dict[str, Any]) -> str:
    changes = _changes(report)
    return f"{table(changes.rows, changes.header)}\n\n{_remarks(report)}"


def render_effect_page(report: dict[str, Any]) -> str:
    runs = report, *report["placebos"]
    plots = (
        interval_plot(
            f"Change in loss on {title}",
            [(Path(run["run"]).name, run[name]["mean_change"], run[name]["interval"]) for run in runs],
        )
        for name, title in _SETS.items()
        if report[name]
    )
    body = f"{columns(*plots)}<section>{html_table(_changes(report))}</section><p>{escape(_remarks(report))}</p>"
    return whole_page(f"cm6 effect: {Path(report['run']).name} beside {Path(report['parent']).name}", body)
