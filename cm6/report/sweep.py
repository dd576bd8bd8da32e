"""`cm6 inspect RUN...`: several runs side by side, with only the settings that differ."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cm6.config.settings import flattened
from cm6.data.passes import content_of
from cm6.report.inspect import run_summary
from cm6.report.inspection import Report, Table
from cm6.report.page import columns, html_table, whole_page
from cm6.report.plots import distinct_colours, line_plot, plot_key
from cm6.store.identity import with_defaults
from cm6.tables import table


def inspect_runs(paths: Sequence[Path]) -> Report:
    runs: list[Report] = [{"run": str(path)} | run_summary(path) for path in paths]
    settings = [_settings(run["identity"]) for run in runs]
    keys = dict.fromkeys(key for one in settings for key in one)
    differing = [key for key in keys if any(one.get(key) != settings[0].get(key) for one in settings)]
    for run, own in zip(runs, settings, strict=True):
        run["settings"] = {key: own.get(key) for key in differing}
    return {"type": "runs", "differing": differing, "runs": runs}


def _settings(identity: dict[str, Any]) -> dict[str, Any]:
    full = with_defaults(identity)
    hashes = {f"train.{name}": sha256[:8] for name in ("init_from", "without") if (sha256 := full["train"][name])}
    hashes |= {"pretrained": sha256[:8]} if (sha256 := identity.get("loaded", {}).get("weights_sha256")) else {}
    data = content_of({f"file {name}": sha256 for name, sha256 in identity["curriculum"]["sha256"].items()})[:8]
    return {"curriculum": data} | flattened({name: full[name] for name in ("model", "train")}) | hashes


def _validations(run: Report) -> list[tuple[float, float]]:
    last = run["metrics"]["validation"]
    points = [(at["step"], at["all"]["loss"]) for at in run["curves"]["validations"]]
    return points or ([(run["steps"], last["all"]["loss"])] if last else [])


def _overview(report: Report) -> Table:
    rows = []
    for run in report["runs"]:
        losses = [loss for _, loss in _validations(run)]
        killed = run["status"]["state"] == "running" and not run["live"]
        state = ("killed" if killed else run["status"]["state"]) + ("" if run["exact"] else ", not exact")
        figures = run["metrics"]["train"].get("loss"), losses[-1] if losses else None, min(losses, default=None)
        settings = ("none" if value is None else str(value) for value in run["settings"].values())
        rows.append((run["run"], *settings, state, run["steps"], *("" if f is None else f"{f:.4f}" for f in figures)))
    return Table(("run", *report["differing"], "state", "steps", "training loss", "validation", "its best"), rows)


def render_runs(report: Report) -> str:
    overview = _overview(report)
    return table(overview.rows, overview.header)


def render_runs_page(report: Report) -> str:
    runs = report["runs"]
    curves = {
        "Training loss": [[(at["step"], at["loss"]) for at in run["curves"]["train"]] for run in runs],
        "Validation loss": [_validations(run) for run in runs],
    }
    steps, colours = max(run["steps"] for run in runs), distinct_colours(len(runs))
    plots = (
        line_plot(title, {str(n): points for n, points in enumerate(lines)}, steps, (), False, colours)
        for title, lines in curves.items()
        if any(lines)
    )
    key = plot_key([run["run"] for run in runs], colours)
    body = f"<section>{html_table(_overview(report))}</section><h2>Learning</h2>{key}{columns(*plots)}"
    return whole_page(f"cm6: {len(runs)} runs", body)
