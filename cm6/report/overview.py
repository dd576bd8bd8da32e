"""What `cm6 inspect` shows of one curriculum or run."""

from collections.abc import Iterator, Sequence
from html import escape

from cm6 import builtin
from cm6.data.curriculum import Curriculum
from cm6.data.mixed import CELL
from cm6.data.opening import curriculum_class
from cm6.report.page import Markup, Page, Part, Points, Span, heading, line_plot, timeline
from cm6.report.showings import origin_text, showings_table
from cm6.report.trace import earlier_text, pretrained_text
from cm6.store.folder import RECENT_STEPS
from cm6.store.ledger import Breakdown
from cm6.tables import Cell, Table, measure_text, not_measured_text
from cm6.types import Report
from cm6.upgrades import why_inexact

_COUNTS = ("unique_states", "decision_exposures", "prediction_targets")
_MOST_COLUMNS = 6


def render_overview(report: Report, name: str) -> Page:
    kind = curriculum_class((report.get("rows") or report["identity"]["curriculum"])["layout"])
    windows, curves = report.get(f"{kind.focus}_windows", []), report.get("curves", {})
    spans = {f"{kind.focus}, showing {at['showing']}": (at["first_entry"], at["last_entry"] + 1) for at in windows}
    cursor = report.get("exposures", {}).get("cursor")
    parts: list[Part] = [
        _facts(report),
        heading(
            "Schedule", "" if cursor is None else "The dark line below it is what the run's newest checkpoint holds."
        ),
        timeline(_schedule_entries(report), spans, cursor),
        stage_table(report.get("preparation", {})),
        _windows(kind.focus, windows, with_steps=bool(curves)),
        heading(
            "Breakdown", "Each bar shows the distinct samples, and then their repeats in orange." * bool(kind.cell_axes)
        ),
        *(_breakdown(report[key], kind) for key in ("breakdown", "breakdown_of_kind") if key in report),
    ]
    if curves:
        shaded = [(window["first_step"] - 1, window["last_step"]) for window in windows if "last_step" in window]
        losses = [("validation", _points(curves["validations"], "all", "loss")), ("training", training_curve(report))]
        parts += [heading("Learning"), line_plot("Loss", losses, report["steps"], shaded), _scores(report)]
        parts += [_showings(report), *_probes(report, kind.focus, windows, shaded), *_hardest(report, kind)]
    return Page(f"cm6 {report['type']}: {name}", parts)


def is_killed(run: Report) -> bool:
    return run["status"]["state"] == "running" and not run["live"]


def training_curve(run: Report) -> Points:
    return [(at["step"], at["loss"]) for at in run["curves"]["train"]]


def _points(evaluations: list[Report], part: str, measure: str) -> Points:
    """Untrained weights would flatten the rest of a curve, so step 0 is left out."""
    return [(at["step"], at[part][measure]) for at in evaluations if measure in at.get(part, ()) and at["step"]]


def _facts(report: Report) -> Table:
    if report["type"] == "curriculum":
        own = builtin.LAYOUTS[report["rows"]["layout"]].fields
        keys = "readiness", "seed", "shuffle", "passes", "schedule_entries", "schedule_sha256", "validation_states"
        arrays = report["rows"].get("arrays", {}).items()
        forms = [(f"array {name}", f"{form['dtype']} {tuple(form['shape'])}") for name, form in arrays]
        return Table((), [*((key, f"{report[key]}") for key in (*keys, *own) if key in report), *forms])
    status, exposures = report["status"], report["exposures"]
    rows = [
        (
            "state",
            "killed: run the same command again to resume"
            if is_killed(report)
            else f"{status['state']}: {status['reason']}",
        ),
        (
            "committed",
            (
                f"step {report['steps']:,}, at place {exposures['cursor']:,} of {_schedule_entries(report):,} in the "
                "schedule"
            ),
        ),
        *(
            [("excluded", f"{exposures['withheld_entries']:,} places in the schedule")]
            if "withheld_entries" in exposures
            else []
        ),
        ("order_hash", exposures["order_hash"]),
        ("exact", "yes" if report["exact"] else f"no: {why_inexact(report['inexact'])}"),
        *([("not measured", not_measured_text(report["not_measured"]))] if "not_measured" in report else []),
        *(
            ("earlier training", f"{earlier_text(one)}, which nothing below counts")
            for one in report["earlier_training"]
        ),
        *([("began from", pretrained_text(report["pretrained_sha256"]))] if report["pretrained_sha256"] else []),
    ]
    return Table((), [*rows, ("note", report["note"])] if "note" in report else rows)


def _schedule_entries(report: Report) -> int:
    return report.get("schedule_entries") or report["exposures"]["cursor"] + report["exposures"]["entries_not_trained"]


def stage_table(preparation: Report) -> Table:
    """Of a mix. Any other curriculum has none."""
    rows = [
        (number, name, part["entries"], f"{part['passes']:.3f}", f"{part['share']:.1%}")
        for number, stage in enumerate(preparation.get("stages", ()), 1)
        for name, part in stage.items()
        if part["entries"]
    ]
    return Table(("stage", "part", "entries", "passes", "share"), rows)


def _windows(focus: str, windows: list[Report], with_steps: bool) -> Table:
    keys = ["first_entry", "last_entry", *(["first_step", "last_step"] if with_steps else [])]
    rows = [(f"showing {at['showing']}", *(at.get(key, "never") for key in keys)) for at in windows]
    return Table((f"{focus.capitalize()} windows", *(key.replace("_", " ") for key in keys)), rows)


def _breakdown(cells: Breakdown, kind: type[Curriculum]) -> Table:
    """Rows without labels have only the last line."""
    by_part = next(iter(cells)).startswith(CELL)
    axes, meanings = ("by part", dict.fromkeys(cells, "")) if by_part else (kind.cell_axes, kind.cell_names)
    counts = {cell: [cells[cell][name] for name in _COUNTS] for cell in meanings if axes}
    total = [sum(cell[name] for cell in cells.values()) for name in _COUNTS]
    most = max([1, *(shown for _, shown, _ in counts.values())])
    bar = '<td class="bar"><i style="width:{:.2%}"></i><b style="width:{:.2%}"></b></td>'
    bars = [bar.format(unique / most, (shown - unique) / most) for unique, shown, _ in counts.values()]
    rows: list[Sequence[Cell]] = [(cell, meanings[cell], *own) for cell, own in counts.items()]
    return Table((axes, "", "different samples", "with repeats", "targets"), [*rows, ("all", "", *total)], bars)


def _showings(report: Report) -> Table:
    """Of many showings, a few that are evenly spread."""
    by_group = {group: losses for group, losses in report.get("loss_by_showing", {}).items() if any(losses)}
    count = max(map(len, by_group.values()), default=0)
    shown = sorted({round(index * (count - 1) / (_MOST_COLUMNS - 1)) for index in range(_MOST_COLUMNS)})
    rows = [
        (group, *("" if losses[showing] is None else f"{losses[showing]:.4f}" for showing in shown))
        for group, losses in by_group.items()
    ]
    unit = "pass" if report.get("hardest") and "pass" in report["hardest"][0] else "showing"
    return Table(("Loss when trained on", *(f"{unit} {showing}" for showing in shown)), rows)


def _probes(report: Report, focus: str, windows: list[Report], shaded: list[Span]) -> Iterator[Part]:
    """The table has those at the windows' edges and the last one, which show what was learned and then forgotten."""
    if not (taken := report["curves"]["probes"]):
        return
    groups = [group for group in taken[0] if group != "step"]
    measure = "accuracy" if "accuracy" in taken[0][groups[0]] else "loss"
    about = (
        "Measured on a fixed subset of its samples, where any of the tied targets counts as right. It is trained on "
        "in the shaded steps."
    )
    yield heading(f"Learning and forgetting {focus}", about)
    for one in dict.fromkeys((measure, "loss")):
        lines = [(group, _points(taken, group, one)) for group in groups]
        yield line_plot(one.capitalize(), lines, report["steps"], shaded)
    moments = {taken[-1]["step"]: "latest"}
    for window in windows:
        moments[window.get("first_step", 0) - 1] = f"before showing {window['showing']}"
        moments[window.get("last_step", -1)] = f"after showing {window['showing']}"
    shown = (at for at in taken if at["step"] in moments)
    rows = [(moments[at["step"]], at["step"], *(_measured(measure, at[group]) for group in groups)) for at in shown]
    yield Table((f"{focus.capitalize()} probe, {measure}", "step", *groups), rows)


def _hardest(report: Report, kind: type[Curriculum]) -> Iterator[Part]:
    if not (hardest := report.get("hardest")):
        return
    yield heading(
        "The hardest samples",
        "The samples with the highest loss the last time that they were trained on, in the later half of the run.",
    )
    listed = showings_table(hardest[:3], kind)
    yield Table(("Hardest, at step", *listed.header[1:]), listed.rows)
    for showing in hardest:
        if picture := kind.picture(showing):
            about = f"loss {showing['loss']:.2f}<br>sample {showing['state']}, step {showing['step']}"
            caption = f"<strong>{escape(picture[1])}</strong>, {about}<br>{escape(origin_text(showing))}"
            yield Markup(f"<figure>{picture[0]}<figcaption>{caption}</figcaption></figure>")


def _scores(report: Report) -> Table:
    """A curriculum's baselines are accuracies. They may know more than the model is told, such as the legal moves."""
    latest = (report["curves"]["validations"] or [{}])[-1]
    step, validation = report["steps"], report["metrics"]["validation"]
    if not validation:
        step, validation = latest.get("step"), {part: score for part, score in latest.items() if part != "step"}
    recent = f"{max(1, report['steps'] - RECENT_STEPS + 1):,} to {report['steps']:,}"
    lines = {f"training, mean of steps {recent}": report["metrics"]["train"]}
    for part, score in sorted(validation.items()):
        lines[f"validation at step {step:,}" if part == "all" else f"  {part.replace('_', ' ')}"] = score
    baselines = report.get("baselines", {}) if validation else {}
    for name, accuracy in baselines.items():
        lines[name.replace("_", " ")] = {"states": validation["all"]["states"], "accuracy": accuracy}
    measures = ["loss", *sorted({name for score in lines.values() for name in score} - {"loss", "states"})]
    scored = {name: score for name, score in lines.items() if score}
    rows = [(name, one.get("states", ""), *(_measured(key, one) for key in measures)) for name, one in scored.items()]
    return Table(("Scores, unmasked" if baselines else "Scores", "states", *measures), rows)


def _measured(measure: str, score: dict[str, float]) -> str:
    return f"{measure_text(measure, score[measure]):>6}" if measure in score else ""
