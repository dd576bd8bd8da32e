"""`cm6 inspect --html`: the report as one page that needs no other file and runs no script."""

from collections.abc import Callable, Iterator
from html import escape
from pathlib import Path
from typing import Any

from cm6.report import inspection
from cm6.report.inspection import Report, Table
from cm6.report.plots import Points, line_plot, timeline
from cm6.report.showings import origin_text
from cm6.tables import Cell

_STYLE = Path(__file__).with_name("page.css")


# From a state's FEN and target, a picture of it and the target's name.
Picture = Callable[[str, str], tuple[str, str]]


def render_page(report: Report, name: str, picture: Picture | None = None) -> str:
    sections = "\n".join(f"<section><h2>{heading}</h2>{body}</section>" for heading, body in _sections(report, picture))
    return whole_page(f"cm6 {report['type']}: {name}", f"{html_table(inspection.facts(report))}\n{sections}")


def whole_page(title: str, body: str) -> str:
    title = escape(title)
    return (
        f'<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8"><title>{title}</title>\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">\n'
        f"<style>{_STYLE.read_text()}</style></head>\n"
        f"<body><h1>{title}</h1>{body}</body></html>\n"
    )


def _sections(report: Report, picture: Picture | None) -> Iterator[tuple[str, str]]:
    windows, cursor = report.get("theory_windows", []), report.get("exposures", {}).get("cursor")
    spans = [(window["first_entry"], window["last_entry"] + 1) for window in windows]
    about = "" if cursor is None else "<p>The dark line below the schedule is what the run has committed.</p>"
    yield "Timeline", about + timeline(inspection.schedule_entries(report), spans, cursor)

    if (stages := inspection.stages(report)).rows:
        yield "Stages", html_table(stages)

    def plot(title: str, lines: dict[str, Points]) -> str:
        shaded = [(window["first_step"] - 1, window["last_step"]) for window in windows if "last_step" in window]
        lines = {name: points for name, points in lines.items() if points}
        return line_plot(title, lines, report["steps"], shaded, percent=title == "Accuracy") if lines else ""

    curves = report.get("curves", {})
    if curves:
        train = [(at["step"], at["loss"]) for at in curves["train"]]
        losses = {"validation": _points(curves["validations"], "all", "loss"), "training": train}
        yield "Learning", columns(plot("Loss", losses), html_table(inspection.scores(report)))
    if probes := curves.get("probes"):
        plots = (
            plot(measure.capitalize(), {group: _points(probes, group, measure) for group in inspection.probed(report)})
            for measure in dict.fromkeys((inspection.probe_measure(report), "loss"))
        )
        about = "<p>A fixed sample of theory states, with any tie right. It is taught in the shaded steps.</p>"
        tables = html_table(inspection.probes(report)), html_table(inspection.showings(report))
        yield "Learning and forgetting theory", about + columns(*plots, *tables)
    elif (by_showing := inspection.showings(report)).rows:
        yield "Repeats", html_table(by_showing)
    yield "Breakdown", _breakdown(inspection.breakdown(report))
    if (hardest := report.get("hardest")) and not (picture and hardest[0].get("fen")):
        yield "The hardest states", html_table(inspection.hardest(report))
    elif hardest and picture:
        about = "<p>The highest losses in the later half of the run, seen from the mover's side.</p>"
        figures = "".join(_figure(showing, picture) for showing in hardest)
        yield "The hardest positions", f'{about}<div class="boards">{figures}</div>'


def _points(evaluations: list[dict[str, Any]], part: str, measure: str) -> Points:
    """Untrained weights would flatten the rest of a curve, so step 0 is left out."""
    return [(at["step"], at[part][measure]) for at in evaluations if part in at and at["step"]]


def columns(*parts: str) -> str:
    return f'<div class="columns">{"".join(f"<div>{part}</div>" for part in parts)}</div>'


def html_table(table: Table, extras: tuple[str, ...] = ()) -> str:
    """`extras` is markup for one more cell in each of the first rows."""
    if not table.rows:
        return ""
    numeric = [any(isinstance(cell, int) for cell in column) for column in zip(*table.rows, strict=True)]

    def cells(tag: str, row: Any) -> str:
        styles = (' class="number"' if right else "" for right in numeric)
        return "".join(f"<{tag}{style}>{_cell(cell)}</{tag}>" for cell, style in zip(row, styles, strict=True))

    rows = [cells("td", row) + "".join(extras[index : index + 1]) for index, row in enumerate(table.rows)]
    header = [cells("th", table.header)] if table.header else []
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in header + rows) + "</table>"


def _cell(cell: Cell) -> str:
    return f"{cell:,}" if isinstance(cell, int) else escape(cell)


def _breakdown(table: Table) -> str:
    if len(table.rows) == 1:
        return html_table(table)
    counts = [(int(row[2]), int(row[3])) for row in table.rows[:-1]]
    most = max(1, *(exposures for _, exposures in counts))
    bars = tuple(
        f'<td class="bar"><i style="width:{unique / most:.2%}"></i>'
        f'<b style="width:{(shown - unique) / most:.2%}"></b></td>'
        for unique, shown in counts
    )
    return "<p>A bar is the unique states, and then their repeats in orange.</p>" + html_table(table, bars)


def _figure(showing: dict[str, Any], picture: Picture) -> str:
    svg, target = picture(showing["fen"], showing["target"])
    return (
        f"<figure>{svg}<figcaption><strong>{target}</strong>, loss {showing['loss']:.2f}<br>"
        f"{showing['kind']} state {showing['state']}, step {showing['step']}<br>"
        f"{escape(origin_text(showing))}</figcaption></figure>"
    )
