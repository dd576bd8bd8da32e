"""The tables of `cm6 inspect`, which the terminal and the HTML page share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cm6.chess.rows import KINDS, PHASES, SHOWINGS
from cm6.report.showings import origin_text, short_target
from cm6.tables import Cell, table

_COUNTS = ("unique_states", "decision_exposures", "prediction_targets")

Report = dict[str, Any]


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]


def render_inspection(report: Report) -> str:
    parts = facts, windows, breakdown, showings, probes, hardest, scores
    return "\n\n".join(table(part.rows, part.header) for part in (make(report) for make in parts) if part.rows)


def facts(report: Report) -> Table:
    if report["type"] == "curriculum":
        keys = (
            "readiness",
            "seed",
            "theory_layout",
            "shuffle",
            "schedule_entries",
            "schedule_sha256",
            "validation_states",
        )
        return Table((), [(key, f"{report[key]}") for key in keys])
    status, exposures = report["status"], report["exposures"]
    killed = status["state"] == "running" and not report["live"]
    rows = [
        ("state", "killed: the same command carries on" if killed else f"{status['state']}: {status['reason']}"),
        ("committed", f"step {report['steps']:,}, cursor {exposures['cursor']:,} of {schedule_entries(report):,}"),
        ("order_hash", exposures["order_hash"]),
        ("exact", "yes" if report["exact"] else f"no: it had more than one {' and '.join(report['inexact'])}"),
    ]
    return Table((), [*rows, ("note", report["note"])] if "note" in report else rows)


def schedule_entries(report: Report) -> int:
    return report.get("schedule_entries") or report["exposures"]["cursor"] + report["exposures"]["entries_not_trained"]


def windows(report: Report) -> Table:
    keys = ["first_entry", "last_entry", *(["first_step", "last_step"] if report["type"] == "run" else [])]
    rows = [
        (f"showing {at['showing']}", *(at.get(key, "never") for key in keys)) for at in report.get("theory_windows", ())
    ]
    return Table(("Theory windows", *(key.replace("_", " ") for key in keys)), rows)


def breakdown(report: Report) -> Table:
    rows: list[tuple[Cell, ...]] = []
    for cell, counts in sorted(report["breakdown"].items()):
        _, phase, kind = map(int, cell.split("/"))
        rows.append((cell, f"{PHASES[phase]}, {KINDS[kind]}", *(counts[name] for name in _COUNTS)))
    rows.append(("all", "", *(sum(counts[name] for counts in report["breakdown"].values()) for name in _COUNTS)))
    return Table(("source/phase/kind", "", *(name.replace("_", " ") for name in _COUNTS)), rows)


def showings(report: Report) -> Table:
    rows = [
        (kind, *("" if loss is None else f"{loss:.4f}" for loss in losses))
        for kind, losses in report.get("loss_by_showing", {}).items()
        if any(losses)
    ]
    return Table(("Loss when shown", *(f"showing {showing}" for showing in range(SHOWINGS))), rows)


def probes(report: Report) -> Table:
    """Only the probes at the windows' edges and the last one, which show what was learned and then forgotten."""
    taken = report.get("curves", {}).get("probes", [])
    moments = {probe["step"]: "latest" for probe in taken[-1:]}
    for window in report.get("theory_windows", ()) if taken else ():
        moments[window.get("first_step", 0) - 1] = f"before showing {window['showing']}"
        moments[window.get("last_step", -1)] = f"after showing {window['showing']}"
    rows = [
        (moments[at["step"]], at["step"], *(f"{at[kind]['accuracy']:6.1%}" if kind in at else "" for kind in KINDS[1:]))
        for at in taken
        if at["step"] in moments
    ]
    return Table(("Theory probe, accuracy", "step", *KINDS[1:]), rows)


def hardest(report: Report) -> Table:
    rows = [
        (str(at["state"]), f"{at['loss']:.2f}", short_target(at), at["fen"] or "", origin_text(at))
        for at in report.get("hardest", [])[:3]
    ]
    return Table(("Hardest states", "loss", "target", "FEN", "origin"), rows)


def scores(report: Report) -> Table:
    """The baselines know the legal moves, and the model's accuracy here does not."""
    if "metrics" not in report:
        return Table((), [])
    rows: list[tuple[Cell, ...]] = []
    if recent := report["metrics"]["train"]:
        rows.append(("training, last steps", "", f"{recent['loss']:.4f}", f"{recent['accuracy']:6.1%}"))
    latest = (report["curves"]["validations"] or [{}])[-1]
    step, validation = report["steps"], report["metrics"]["validation"]
    if not validation:
        step, validation = latest.get("step"), {part: score for part, score in latest.items() if part != "step"}
    for part, score in sorted(validation.items()):
        name = f"validation at step {step:,}" if part == "all" else f"  {part.replace('_', ' ')}"
        rows.append((name, score["states"], f"{score['loss']:.4f}", f"{score['accuracy']:6.1%}"))
    for name, accuracy in report.get("baselines", {}).items() if validation else ():
        rows.append((name.replace("_", " "), validation["all"]["states"], "", f"{accuracy:6.1%}"))
    return Table(("Scores, unmasked", "states", "loss", "accuracy"), rows)
