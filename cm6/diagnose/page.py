"""The report of `cm6 diagnose`, for people."""

from pathlib import Path

import numpy as np

from cm6.blame.listing import sample_figure, sample_text
from cm6.branch.branching import render_branch
from cm6.report.page import Page, Part, heading, line_plot
from cm6.report.showings import origin_text
from cm6.run.context import RunContext
from cm6.tables import Table
from cm6.types import Report

_MOST_SAMPLES = 20  # that are listed
_CURVES = {"with": "the run", "without": "without those samples"}


def page_of(report: Report, context: RunContext, with_figures: bool, wants_branch: bool) -> Page:
    parts: list[Part] = [report["verdict"]]
    if report["curves"]:
        parts += [_plot("Loss", "loss", report["curves"]), _plot("Gradient norm", "gradient_norm", report["curves"])]
    if report["samples"]:
        parts += _samples(report["samples"], context, with_figures)
    if report["layers"]:
        parts += _layers(report)
    if "branch" in report:
        parts.append(render_branch(report["branch"]))
    elif wants_branch:
        parts.append("No branch was made, since no samples are to blame.")
    elif report["states"]:
        parts.append("To go on without them, run this command again with --out NEW. It won't repeat the work.")
    return Page(f"cm6 diagnose: {Path(report['path']).resolve().name}", parts)


def _plot(title: str, measure: str, curves: dict[str, list[Report]]) -> Part:
    lines = [
        (_CURVES[name], [(at["step"], at[measure]) for at in curve if at[measure] is not None])
        for name, curve in curves.items()
    ]
    steps = [at["step"] for curve in curves.values() for at in curve]
    return line_plot(title, lines, max(steps), first=min(steps))


def _samples(samples: list[Report], context: RunContext, with_figures: bool) -> list[Part]:
    shown = [samples[at] for at in np.linspace(0, len(samples) - 1, min(len(samples), _MOST_SAMPLES), dtype=int)]
    title = "The samples" if shown == samples else f"{len(shown)} of the samples (--json lists all)"
    figures = [sample_figure(context, one, f"step {one['step']:,}") for one in shown if with_figures]
    rows = [(str(one["step"]), str(one["state"]), origin_text(one), sample_text(one)) for one in shown]
    return [heading(title), *figures, Table(("step", "state", "origin", ""), rows)]


def _layers(report: Report) -> list[Part]:
    def text(norm: float | None) -> str:
        return "not finite" if norm is None else f"{norm:.3g}"

    calm_step = report["layers"][0]["usual_step"]
    beside = "without those samples" if calm_step == report["step"] else f"in step {calm_step:,}"
    rows = [(one["layer"], text(one["gradient_norm"]), text(one["usual"])) for one in report["layers"]]
    header = "layer", f"gradient norm in step {report['step']:,}", beside
    return [heading("The gradients that grew most"), Table(header, rows)]
