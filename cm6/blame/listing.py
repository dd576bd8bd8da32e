"""`cm6 blame`: an answer as a report, as a table, and as a page that shows the samples."""

import sys
from collections.abc import Iterator
from html import escape
from pathlib import Path

import numpy as np

from cm6.blame.answer import Answer, Options, Question, answer
from cm6.blame.check import SIGNS, ends
from cm6.blame.rankings import csv_lines
from cm6.blame.showing import Shown, shown_rows, shown_tokens
from cm6.data.curriculum import Curriculum, entries_of
from cm6.errors import RunFailure, UserError
from cm6.model.trained import Trained
from cm6.report.page import Markup, Page, Part, heading, interval_plot
from cm6.report.showings import origin_text
from cm6.report.trace import past_notes
from cm6.run.context import RunContext
from cm6.tables import Table
from cm6.task import overrides
from cm6.types import Array, Report

Tokens = tuple[list[str], list[float | None]]

_LISTED, _MOST_STEPS, _WIDTH = 10, 6, 100  # states of a list, steps of one in a table, characters of its text
_NAMED_TOKENS, _MOST_SHOWN = 5, 200  # tokens of a state in a table, and states of a list on the page


def blame(
    trained: Trained,
    question: Question,
    from_step: int,
    check: int,
    disk: float,
    top: int | str | None,
    csv: bool,
    by_token: bool,
    html: Path | None,
) -> tuple[Report, Page | Iterator[str] | str]:
    if by_token and not trained.weights.rows.block_size:
        raise UserError("--by-token is for a run on text, as from `cm6 prepare text`, `chat` or `tokens`.")
    given = answer(trained, question, Options(from_step, check, top, disk))
    if rank := given.context.world.rank:
        return {"rank": rank}, ""
    if not csv:
        report = report_of(trained, given, by_token)
        return report, page_of(report, given, with_samples=bool(html))
    if given.status == "FAIL":
        raise RunFailure(given.verdict)
    later = f" Give `cm6 branch` --from-step {from_step} too." * (from_step > 1)
    print(f"cm6: {given.verdict}{later}", file=sys.stderr)
    values = given.forecasts[0]
    ids = (
        values.argsort(kind="stable")
        if given.top is None
        else _lists(given, given.top).get("harmful", np.empty(0, int))
    )
    if not len(ids):
        print("cm6: warning: the CSV lists no sample, since no harmful list has been confirmed.", file=sys.stderr)
    return {}, csv_lines(given.context.curriculum, values, ids)


def _lists(given: Answer, count: int) -> dict[str, Array]:
    """The first states of those that have passed, or of both without a check."""
    names = ("harmful", "helpful") if given.targets[0].is_validation else ("helpful", "harmful")
    if given.check is None:
        return {name: ends(given.forecasts.mean(0), count)[name] for name in names}
    return {name: np.array(given.check[name]["states"][:count]) for name in names if given.check[name]["passed"]}


def report_of(trained: Trained, given: Answer, by_token: bool = False) -> Report:
    """Of several targets, it is about their mean."""
    values, count, curriculum = given.forecasts.mean(0), given.top or _LISTED, given.context.curriculum
    about = given.targets[0].about if len(given.targets) == 1 else "the samples"
    report: Report = trained.about() | {
        "target": about,
        "loss": float(given.losses.mean()),
        "from_step": given.steps[0],
    }
    report |= {"check": given.check, "verdict": given.verdict, "holds_from_step": given.holds_from}
    report["status"] = given.status
    if given.status == "FAIL":
        return report
    for name, ids in _lists(given, count).items():
        states = _states(given, ids)
        report |= {name: states, f"{name}_sources": _sources(curriculum, values, name, count)}
        for state in states if by_token else []:
            if tokens := _tokens(given, state["state"]):
                state["token_texts"], state["token_forecasts"] = tokens
    names, cells = curriculum.divisions()[0]
    sums = dict(zip(names, np.bincount(cells, values).tolist(), strict=False)) if curriculum.manifest.parts else {}
    return report | {"parts": sums}


def _states(given: Answer, ids: Array) -> list[Report]:
    curriculum, plan, values = given.context.curriculum, given.context.plan, given.forecasts.mean(0)
    entries = np.concatenate(list(entries_of(curriculum, np.isin(np.arange(curriculum.states), ids))))
    entries = entries[(entries >= plan.cursor(given.steps[0] - 1)) & (entries < plan.cursor(given.steps[-1]))]
    shown, fed_at = curriculum.schedule["record"][entries], plan.locate(entries)[0]
    return [
        curriculum.describe(state, 0)
        | {"state": state, "forecast": values[state], "steps": fed_at[shown == state].tolist()}
        for state in ids.tolist()
    ]


def _sources(curriculum: Curriculum, values: Array, name: str, count: int) -> list[Report]:
    """The most helpful or harmful documents or games."""
    sources: list[Report] = []
    for first, leaf in curriculum.leaves():
        if found := leaf.sums_by_source(values[first : first + leaf.states]):
            for index in ends(found[0], count)[name].tolist():
                origin = {key: value for key, value in found[1](index).items() if key not in ("token", "ply")}
                sources.append({"origin": origin, "forecast": found[0][index]})
    return [sources[index] for index in ends(np.array([source["forecast"] for source in sources]), count)[name]]


def _tokens(given: Answer, state: int) -> Tokens | None:
    """The text of each of a state's tokens, and its forecast if it was trained on. None if those aren't known."""
    if any(state not in one.by_token for one in given.credits):
        return None
    curriculum, known = given.context.curriculum, [one.by_token[state] for one in given.credits]
    row = {name: array[0] for name, array in curriculum.rows(np.array([state]), np.zeros(1, np.uint16)).items()}
    x, y = row["x"].tolist(), row["y"].tolist()[: int(row["length"]) - 1 if "length" in row else None]
    tokens = [x[0], *(x[place + 1] if target < 0 else target for place, target in enumerate(y))]
    forecasts = (None if target < 0 else value for target, value in zip(y, np.mean(known, 0).tolist(), strict=False))
    return curriculum.leaves()[0][1].token_texts(tokens), [None, *forecasts]


def page_of(report: Report, given: Answer, with_samples: bool) -> Page:
    """Showing the samples takes time, and may run the task's code."""
    parts: list[Part] = [
        report["verdict"],
        f"The loss on {report['target']} is {report['loss']:.4f} after step {report['step']:,}. A sample's forecast "
        f"is how much that loss would rise if the sample had been excluded from step {report['from_step']:,} on.",
        *(_target_parts(given) if with_samples else ()),
    ]
    for name in (name for name in report if name in SIGNS):
        states, sources = report[name], [(_figure(one), origin_text(one)) for one in report[f"{name}_sources"]]
        parts.append(heading(f"The most {name} samples"))
        parts += [
            sample_figure(given.context, one, _figure(one), _tokens(given, one["state"]))
            for one in states[:_MOST_SHOWN]
            if with_samples
        ]
        text_header = "tokens" if states and "token_texts" in states[0] else ""
        parts.append(Table((f"Most {name}", "state", "steps", "origin", text_header), list(map(_cells, states))))
        if [figure for figure, _ in sources[: len(states)]] != list(map(_figure, states)):  # Else each is one state.
            parts.append(Table((f"Most {name}", "in sum"), sources))
    sums = [(_figure({"forecast": value}), name) for name, value in report.get("parts", {}).items()]
    parts += [Table(("In sum", "part"), sums), *_check_parts(given.check), *past_notes(report)]
    return Page(f"cm6 blame: {Path(report['path']).resolve().name}", parts)


def _target_parts(given: Answer) -> Iterator[Markup]:
    task, target = given.context.runner.task, given.targets[0]
    for title, samples in (("The target", target.samples), ("The control", target.control)):
        if samples:
            shown, count = samples.shown(task), sum(samples.sizes)
            yield heading(title, f"The first {len(shown)} of {count:,} samples." * (count > len(shown) > 1))
            yield from (_framed(one, "") for one in shown)


def _check_parts(check: Report | None) -> list[Markup]:
    if check is None:
        return []
    changes = [(f"most {name}", check[name]["real"]) for name in SIGNS if check[name]["states"]]
    changes += [(f"placebo {number}", real) for number, real in enumerate(check["real"], 1)]
    rows = [(name, change, None) for name, change in changes if change is not None]
    return [heading("The check"), interval_plot("The real change in the loss, in a rerun without", rows, len(SIGNS))]


def _figure(one: Report) -> str:
    return f"{one['forecast']:+.3g}"


def _cells(state: Report) -> tuple[str, ...]:
    steps = state["steps"]
    listed = ", ".join(map(str, steps[:_MOST_STEPS])) + f" ({len(steps):,} in all)" * (len(steps) > _MOST_STEPS)
    text = _named_tokens(state) if state.get("token_texts") else sample_text(state)
    return _figure(state), str(state["state"]), listed, origin_text(state), text


def sample_text(state: Report) -> str:
    """For a table, of one that the curriculum has described."""
    text = " ".join(filter(None, map(state.get, ("values", "target", "fen"))))
    return " ".join(text.split())[:_WIDTH]


def _named_tokens(state: Report) -> str:
    """Those that add most to the state's forecast."""
    values = np.array([one or 0 for one in state["token_forecasts"]])
    places = ends(values, _NAMED_TOKENS)["helpful" if state["forecast"] > 0 else "harmful"]
    return ", ".join(f"{state['token_texts'][place]!r} {values[place]:+.2g}" for place in places)


def sample_figure(context: RunContext, state: Report, label: str, tokens: Tokens | None = None) -> Markup:
    """Of one that the curriculum has described. Its caption begins with the label."""
    number = state["state"]
    caption = f"<strong>{escape(label)}</strong> sample {number}, {escape(origin_text(state))}"
    if not overrides(context.runner.task, "show"):
        if picture := context.curriculum.leaves()[0][1].picture(state):
            return _framed(Shown(picture[0]), f"{escape(picture[1])}: {caption}")
        if tokens:
            return _framed(shown_tokens(*tokens), caption)
        if context.curriculum.manifest.rows.block_size:
            return _framed(shown_tokens([state.get("text") or state["target"]], [0]), caption)
    rows = context.curriculum.rows(np.array([number]), np.zeros(1, np.uint16))
    return _framed(shown_rows(context.runner.task, context.loader, rows)[0], caption)


def _framed(shown: Shown, caption: str) -> Markup:
    """`caption` is HTML."""
    kind = "wide" if shown.is_wide else "sample"
    return Markup(f'<figure class="{kind}">{shown.html}<figcaption>{caption}</figcaption></figure>')
