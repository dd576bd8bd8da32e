"""`cm6 blame`: from a question to its forecasts, and those for people."""

import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from html import escape
from pathlib import Path

import numpy as np
from torch import nn

from cm6.blame.forecasts import LEAST_LDS, LEAST_SLOPE, Forecasts, forecast
from cm6.blame.targets import Target
from cm6.data.curriculum import Curriculum, entries_of
from cm6.data.items import Datasets
from cm6.data.opening import curriculum_class
from cm6.data.withheld import meanings
from cm6.errors import RunFailure, UserError
from cm6.model.trained import Trained
from cm6.report.page import Markup, Page, Part, heading, scatter_plot
from cm6.report.showings import origin_text
from cm6.report.trace import past_notes
from cm6.run.context import RunContext
from cm6.run.replay import open_replay
from cm6.store.checkpoint_folder import newest_sound
from cm6.store.folder import RunFolder
from cm6.tables import Table
from cm6.types import Array, Report

_LISTED, _MOST_STEPS, _WIDTH = 10, 6, 100  # states at each end, steps of one in a table, characters of its text
_REDRAWN = (
    " In this task, excluding a sample changes the dropout of the other samples in its micro-batch, which no "
    "forecast can predict. Train without dropout, or with more and smaller micro-batches (train.lanes and "
    "train.micro_batch)."
)

Question = Callable[[RunContext], Target]


class Blame(dict[str, Array]):
    """The arrays `state` and `forecast`."""

    check: Report | None  # its `lds` and `slope`, and the `sets` with their `forecast` and `real` changes


@dataclass(frozen=True)
class Answer:
    found: Forecasts
    about: str
    context: RunContext
    redraws: bool  # Does withholding a row change the dropout of others?

    @property
    def verdict(self) -> str:
        found, check = self.found, self.found.check
        if check is None:
            return "NOT CHECKED: these forecasts may be noise."
        figures = f"the backward pass grew {found.growth:.1g}-fold, so the run is chaotic"
        if check["reruns"]:
            figures = (
                f"in {check['reruns']} reruns without {len(check['sets'][0]):,} sample(s) each, the real changes have "
                f"a rank correlation (LDS) of {check['lds']:.2f} with the forecasts, and a slope of "
                f"{check['slope']:.2g}"
            )
        if check["passed"]:
            return f"PASS: {figures}."
        needed = f", where {LEAST_LDS} and {LEAST_SLOPE} are needed" * bool(check["reruns"])
        later = f"They pass with --from-step {found.holds_from}." if found.holds_from else "No later step passes."
        dropout = _REDRAWN * self.redraws
        return f"FAIL: the forecasts from step {found.steps[0]:,} are noise: {figures}{needed}. {later}{dropout}"

    def arrays(self, each: bool = False) -> Blame:
        """A state that those steps didn't feed has 0."""
        values = np.zeros((len(self.found.values), self.context.curriculum.states))
        values[:, self.found.states] = self.found.values
        blame = Blame(state=np.arange(values.shape[1]), forecast=values if each else values[0])
        blame.check = self.found.check
        return blame


def answer(
    trained: Trained, question: Question, from_step: int, check: int, disk: float, datasets: Datasets | None = None
) -> Answer:
    folder = RunFolder(trained.model)
    if not folder.status.exists():
        raise UserError(
            f"{folder.path} is not a run folder. blame needs the run itself, not an export or a checkpoint."
        )
    if not (end := newest_sound(folder)) or not end["step"]:
        raise UserError(f"{folder.path} has no checkpoint of a step that it has trained.")
    if end["identity"]["train"].get("shard"):
        raise UserError(
            "blame needs several whole copies of the weights in one process, so it can't work on a sharded run "
            "(train.shard)."
        )
    device = end["environment"]["device"].partition(" ")[0]
    with open_replay(folder, datasets or trained.data, trained.task, trained.trust_code, device) as again:
        target, trainer = question(again.trainer.context), again.trainer
        found = forecast(again, end, target, from_step, check, disk)
        drops = any(isinstance(module, nn.Dropout) and module.p for module in trainer.task.modules())
        shares_lanes = trainer.state.rows_interact and trainer.context.settings.micro_batch > 1
        return Answer(found, target.about, trainer.context, drops and shares_lanes)


def blame(
    trained: Trained, question: Question, from_step: int, check: int, disk: float, top: int | None, csv: bool
) -> tuple[Report, Page | Iterator[str]]:
    given = answer(trained, question, from_step, check, disk)
    found, values, context = given.found, given.arrays()["forecast"], given.context
    report = trained.about() | {"target": given.about, "loss": float(found.losses[0]), "from_step": from_step}
    report |= {"check": found.check, "verdict": given.verdict, "holds_from_step": found.holds_from}
    report["status"] = "FAIL" if found.failed else "PASS" if found.check else "UNCHECKED"
    if csv:
        if found.failed:
            raise RunFailure(given.verdict)
        later = f" Give `cm6 branch` --from-step {from_step} too." * (from_step > 1)
        print(f"cm6: {given.verdict}{later}", file=sys.stderr)
        order = values.argsort(kind="stable") if top is None else _ends(values, top)["harmful"]
        pairs = zip(order.tolist(), meanings(context.curriculum, order), strict=True)
        lines = (f"{state},{values[state]},{meaning}\n" for state, meaning in pairs)
        return report, itertools.chain(["state,forecast,curriculum\n"], lines)
    if not found.failed:
        count = _LISTED if top is None else top
        report |= {name: _states(context, found.steps, values, ids) for name, ids in _ends(values, count).items()}
        report |= _sums(context.curriculum, values, count)
    return report, _page(report, curriculum_class(context.curriculum.manifest.rows.layout))


def _ends(values: Array, count: int) -> dict[str, Array]:
    """The indexes of the largest values above 0, and of the smallest below."""
    largest, smallest = ((sign * values).argsort(kind="stable")[:count] for sign in (-1, 1))
    return {"helpful": largest[values[largest] > 0], "harmful": smallest[values[smallest] < 0]}


def _states(context: RunContext, steps: range, values: Array, ids: Array) -> list[Report]:
    curriculum, plan = context.curriculum, context.plan
    entries = np.concatenate(list(entries_of(curriculum, np.isin(np.arange(curriculum.states), ids))))
    entries = entries[(entries >= plan.cursor(steps[0] - 1)) & (entries < plan.cursor(steps[-1]))]
    shown, fed_at = curriculum.schedule["record"][entries], plan.locate(entries)[0]
    return [
        curriculum.describe(state, 0)
        | {"state": state, "forecast": values[state], "steps": fed_at[shown == state].tolist()}
        for state in ids.tolist()
    ]


def _sums(curriculum: Curriculum, values: Array, count: int) -> Report:
    sources: list[Report] = []
    for first, leaf in curriculum.leaves():
        if found := leaf.sums_by_source(values[first : first + leaf.states]):
            for index in np.concatenate(list(_ends(found[0], count).values())).tolist():
                origin = {name: value for name, value in found[1](index).items() if name not in ("token", "ply")}
                sources.append({"origin": origin, "forecast": found[0][index]})
    ends = _ends(np.array([source["forecast"] for source in sources]), count)
    names, cells = curriculum.divisions()[0]
    parts = dict(zip(names, np.bincount(cells, values).tolist(), strict=False)) if curriculum.manifest.parts else {}
    return {f"{name}_sources": [sources[index] for index in order] for name, order in ends.items()} | {"parts": parts}


def _page(report: Report, kind: type[Curriculum]) -> Page:
    check = report["check"] or {}
    parts: list[Part] = [
        report["verdict"],
        f"The loss on {report['target']} is {report['loss']:.4f} after step {report['step']:,}. A sample's forecast "
        f"is how much that loss would rise if the sample had been excluded from step {report['from_step']:,} on.",
        scatter_plot("Reruns: the real change against the forecast", check.get("forecast", ()), check.get("real", ())),
    ]
    for name in ("helpful", "harmful") if "helpful" in report else ():
        rows = list(map(_cells, report[name]))
        parts += [heading(f"The most {name} samples"), Table((f"Most {name}", "state", "steps", "origin", ""), rows)]
        parts += [_in_full(one, kind) for one in report[name]]
        sources = [(_figure(one), origin_text(one)) for one in report[f"{name}_sources"]]
        if [figure for figure, _ in sources] != [row[0] for row in rows]:  # Else each source is one state.
            parts.append(Table((f"Most {name}", "in sum"), sources))
    sums = [(_figure({"forecast": value}), name) for name, value in report.get("parts", {}).items()]
    parts += [Table(("In sum", "part"), sums), *past_notes(report)]
    return Page(f"cm6 blame: {Path(report['path']).resolve().name}", parts)


def _figure(one: Report) -> str:
    return f"{one['forecast']:+.3g}"


def _cells(state: Report) -> tuple[str, ...]:
    steps, text = state["steps"], " ".join(filter(None, map(state.get, ("values", "target", "fen"))))
    listed = ", ".join(map(str, steps[:_MOST_STEPS])) + f" ({len(steps):,} in all)" * (len(steps) > _MOST_STEPS)
    return _figure(state), str(state["state"]), listed, origin_text(state), " ".join(text.split())[:_WIDTH]


def _in_full(state: Report, kind: type[Curriculum]) -> Markup:
    """Its position, or all of its text."""
    about = f"<strong>{_figure(state)}</strong> sample {state['state']}, {escape(origin_text(state))}"
    if picture := kind.picture(state):
        return Markup(f"<figure>{picture[0]}<figcaption>{escape(picture[1])}: {about}</figcaption></figure>")
    text = state.get("text", state.get("target"))
    return Markup(f"<details><summary>{about}</summary><pre>{escape(text)}</pre></details>" if text else "")
