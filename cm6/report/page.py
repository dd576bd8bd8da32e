"""`cm6 inspect --html`: the report as one page that needs no other file and runs no script."""

from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

import chess
import chess.pgn
import chess.svg

from cm6.chess.rows import KINDS
from cm6.report import inspection
from cm6.report.inspection import Report, Table
from cm6.report.plots import Points, line_plot, timeline
from cm6.report.showings import origin_text
from cm6.tables import Cell

_STYLE = Path(__file__).with_name("page.css")


def render_page(report: Report, name: str) -> str:
    title = escape(f"cm6 {report['type']}: {name}")
    sections = "\n".join(f"<section><h2>{heading}</h2>{body}</section>" for heading, body in _sections(report))
    return (
        f'<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8"><title>{title}</title>\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">\n'
        f"<style>{_STYLE.read_text()}</style></head>\n"
        f"<body><h1>{title}</h1>{_table(inspection.facts(report))}\n{sections}</body></html>\n"
    )


def _sections(report: Report) -> Iterator[tuple[str, str]]:
    windows, cursor = report.get("theory_windows", []), report.get("exposures", {}).get("cursor")
    spans = [(window["first_entry"], window["last_entry"] + 1) for window in windows]
    about = "" if cursor is None else "<p>The dark line below the schedule is what the run has committed.</p>"
    yield "Timeline", about + timeline(inspection.schedule_entries(report), spans, cursor)

    def plot(title: str, lines: dict[str, Points]) -> str:
        shaded = [(window["first_step"] - 1, window["last_step"]) for window in windows if "last_step" in window]
        lines = {name: points for name, points in lines.items() if points}
        return line_plot(title, lines, report["steps"], shaded, percent=title == "Accuracy") if lines else ""

    curves = report.get("curves", {})
    if curves:
        train = [(at["step"], at["loss"]) for at in curves["train"]]
        losses = {"validation": _points(curves["validations"], "all", "loss"), "training": train}
        yield "Learning", _columns(plot("Loss", losses), _table(inspection.scores(report)))
    if probes := curves.get("probes"):
        plots = (
            plot(measure.capitalize(), {kind: _points(probes, kind, measure) for kind in KINDS[1:]})
            for measure in ("accuracy", "loss")
        )
        about = "<p>A fixed sample of theory states, with any tie right. It is taught in the shaded steps.</p>"
        tables = _table(inspection.probes(report)), _table(inspection.showings(report))
        yield "Learning and forgetting theory", about + _columns(*plots, *tables)
    yield "Breakdown", _breakdown(inspection.breakdown(report))
    if (hardest := report.get("hardest")) and not hardest[0]["fen"]:
        yield "The hardest states", _table(inspection.hardest(report))
    elif hardest:
        about = "<p>The highest losses in the later half of the run, seen from the mover's side.</p>"
        yield "The hardest positions", f'{about}<div class="boards">{"".join(map(_board, hardest))}</div>'


def _points(evaluations: list[dict[str, Any]], part: str, measure: str) -> Points:
    """Untrained weights would flatten the rest of a curve, so step 0 is left out."""
    return [(at["step"], at[part][measure]) for at in evaluations if part in at and at["step"]]


def _columns(*parts: str) -> str:
    return f'<div class="columns">{"".join(f"<div>{part}</div>" for part in parts)}</div>'


def _table(table: Table, extras: tuple[str, ...] = ()) -> str:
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
    counts = [(int(row[2]), int(row[3])) for row in table.rows[:-1]]
    most = max(1, *(exposures for _, exposures in counts))
    bars = tuple(
        f'<td class="bar"><i style="width:{unique / most:.2%}"></i>'
        f'<b style="width:{(shown - unique) / most:.2%}"></b></td>'
        for unique, shown in counts
    )
    return "<p>A bar is the unique states, and then their repeats in orange.</p>" + _table(table, bars)


def _board(showing: dict[str, Any]) -> str:
    board, move = chess.Board(showing["fen"]), chess.Move.from_uci(showing["target"])
    arrow = chess.pgn.Arrow(move.from_square, move.to_square, color="#1f5fa8cc")
    return (
        f"<figure>{chess.svg.board(board, orientation=board.turn, arrows=[arrow])}<figcaption>"
        f"<strong>{board.san(move)}</strong>, loss {showing['loss']:.2f}<br>"
        f"{showing['kind']} state {showing['state']}, step {showing['step']}<br>"
        f"{escape(origin_text(showing))}</figcaption></figure>"
    )
