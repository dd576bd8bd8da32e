"""The tables of `cm6 inspect`, which the terminal and the HTML page share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cm6.data.folder import curriculum_class
from cm6.data.mixed import CELL
from cm6.report.curricula import STAGE_HEADER, stage_rows
from cm6.report.earlier import earlier_text, pretrained_text
from cm6.report.showings import showing_cells
from cm6.tables import Cell, measure_text, table
from cm6.upgrades import why_inexact

_COUNTS = ("unique_states", "decision_exposures", "prediction_targets")
_MOST_COLUMNS = 6

Report = dict[str, Any]


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]


def render_inspection(report: Report) -> str:
    parts = facts, stages, windows, breakdown, showings, probes, hardest, scores
    return "\n\n".join(table(part.rows, part.header) for part in (make(report) for make in parts) if part.rows)


def facts(report: Report) -> Table:
    if report["type"] == "curriculum":
        keys = (
            "readiness",
            "seed",
            "theory_layout",
            "shuffle",
            "passes",
            "schedule_entries",
            "schedule_sha256",
            "validation_states",
        )
        arrays = report["rows"].get("arrays", {}).items()
        forms = [(f"array {name}", f"{form['dtype']} {tuple(form['shape'])}") for name, form in arrays]
        return Table((), [*((key, f"{report[key]}") for key in keys if report.get(key, "none") != "none"), *forms])
    status, exposures = report["status"], report["exposures"]
    killed = status["state"] == "running" and not report["live"]
    rows = [
        ("state", "killed: the same command carries on" if killed else f"{status['state']}: {status['reason']}"),
        ("committed", f"step {report['steps']:,}, cursor {exposures['cursor']:,} of {schedule_entries(report):,}"),
        *([("withheld", f"{exposures['withheld_entries']:,} entries")] if "withheld_entries" in exposures else []),
        ("order_hash", exposures["order_hash"]),
        ("exact", "yes" if report["exact"] else f"no: {why_inexact(report['inexact'])}"),
        *([("not measured", " and ".join(report["not_measured"]))] if "not_measured" in report else []),
        *(
            ("earlier training", f"{earlier_text(one)}, which nothing below counts")
            for one in report["earlier_training"]
        ),
        *([("began from", pretrained_text(report["pretrained_sha256"]))] if report["pretrained_sha256"] else []),
    ]
    return Table((), [*rows, ("note", report["note"])] if "note" in report else rows)


def schedule_entries(report: Report) -> int:
    return report.get("schedule_entries") or report["exposures"]["cursor"] + report["exposures"]["entries_not_trained"]


def stages(report: Report) -> Table:
    return Table(STAGE_HEADER, stage_rows(report.get("preparation", {})))


def windows(report: Report) -> Table:
    keys = ["first_entry", "last_entry", *(["first_step", "last_step"] if report["type"] == "run" else [])]
    rows = [
        (f"showing {at['showing']}", *(at.get(key, "never") for key in keys)) for at in report.get("theory_windows", ())
    ]
    return Table(("Theory windows", *(key.replace("_", " ") for key in keys)), rows)


def breakdown(report: Report) -> Table:
    """Rows without labels have only the last line."""
    kind = curriculum_class((report.get("rows") or report["identity"]["curriculum"])["layout"])
    cells, rows = report["breakdown"], list[tuple[Cell, ...]]()
    axes, meanings = kind.cell_axes, kind.cell_names
    if next(iter(cells)).startswith(CELL):
        axes, meanings = "by part", dict.fromkeys(cells, "")
    for cell, meaning in meanings.items() if axes else ():
        rows.append((cell, meaning, *(cells[cell][name] for name in _COUNTS)))
    rows.append(("all", "", *(sum(counts[name] for counts in cells.values()) for name in _COUNTS)))
    return Table((axes, "", *(name.replace("_", " ") for name in _COUNTS)), rows)


def showings(report: Report) -> Table:
    """Of many showings, a few that are evenly spread."""
    by_group = {group: losses for group, losses in report.get("loss_by_showing", {}).items() if any(losses)}
    count = max(map(len, by_group.values()), default=0)
    shown = sorted({round(index * (count - 1) / (_MOST_COLUMNS - 1)) for index in range(_MOST_COLUMNS)})
    rows = [
        (group, *("" if losses[showing] is None else f"{losses[showing]:.4f}" for showing in shown))
        for group, losses in by_group.items()
    ]
    unit = "pass" if stages(report).rows else "showing"
    return Table(("Loss when shown", *(f"{unit} {showing}" for showing in shown)), rows)


def probed(report: Report) -> list[str]:
    """The groups that the probes score."""
    return [group for probe in report.get("curves", {}).get("probes", [])[:1] for group in probe if group != "step"]


def probe_measure(report: Report) -> str:
    first = report["curves"]["probes"][0]
    return "accuracy" if "accuracy" in first[probed(report)[0]] else "loss"


def probes(report: Report) -> Table:
    """Only the probes at the windows' edges and the last one, which show what was learned and then forgotten."""
    taken = report.get("curves", {}).get("probes", [])
    moments = {probe["step"]: "latest" for probe in taken[-1:]}
    for window in report.get("theory_windows", ()) if taken else ():
        moments[window.get("first_step", 0) - 1] = f"before showing {window['showing']}"
        moments[window.get("last_step", -1)] = f"after showing {window['showing']}"
    if not taken:
        return Table((), [])
    groups, measure = probed(report), probe_measure(report)
    rows = [
        (moments[at["step"]], at["step"], *(_measured(measure, at[group]) for group in groups))
        for at in taken
        if at["step"] in moments
    ]
    return Table((f"Theory probe, {measure}", "step", *groups), rows)


def hardest(report: Report) -> Table:
    header, rows = showing_cells(report.get("hardest", [])[:3], ("state", "loss", "target", "values", "FEN", "origin"))
    return Table(("Hardest states", *header[1:]), rows)


def scores(report: Report) -> Table:
    """A curriculum's baselines are accuracies. They may know more than the model is told, such as the legal moves."""
    if "metrics" not in report:
        return Table((), [])
    latest = (report["curves"]["validations"] or [{}])[-1]
    step, validation = report["steps"], report["metrics"]["validation"]
    if not validation:
        step, validation = latest.get("step"), {part: score for part, score in latest.items() if part != "step"}
    lines = {"training, last steps": report["metrics"]["train"]}
    for part, score in sorted(validation.items()):
        lines[f"validation at step {step:,}" if part == "all" else f"  {part.replace('_', ' ')}"] = score
    baselines = report.get("baselines", {}) if validation else {}
    for name, accuracy in baselines.items():
        lines[name.replace("_", " ")] = {"states": validation["all"]["states"], "accuracy": accuracy}
    measures = ["loss", *sorted({name for score in lines.values() for name in score} - {"loss", "states"})]
    rows = [
        (name, score.get("states", ""), *(_measured(measure, score) for measure in measures))
        for name, score in lines.items()
        if score
    ]
    return Table(("Scores, unmasked" if baselines else "Scores", "states", *measures), rows)


def _measured(measure: str, score: dict[str, float]) -> str:
    return f"{measure_text(measure, score[measure]):>6}" if measure in score else ""
