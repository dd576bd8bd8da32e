"""`cm6 diagnose`: a diagnosis as a report, with the branch that goes on."""

import math
import shlex
import tempfile
from pathlib import Path

import numpy as np

from cm6.branch.branching import branch
from cm6.data.items import Datasets
from cm6.data.withheld import ids_text
from cm6.diagnose.case import Case, Diagnosis
from cm6.diagnose.page import page_of
from cm6.diagnose.trials import Trials
from cm6.errors import UserError, whole
from cm6.model.trained import Trained
from cm6.report.page import Page
from cm6.reruns.opening import newest_of, open_run
from cm6.reruns.rerun import Reruns
from cm6.run.context import RunContext
from cm6.types import Report

_LAYERS = 8  # that are listed at most
_SAFELY_BEFORE = 50  # steps before a jump, from which a lower rate is advised
_KEPT_BYTES = 1e8  # of the results of earlier trials


def diagnose(
    trained: Trained, step: int | None, out: Path | None, html: Path | None, datasets: Datasets | None = None
) -> tuple[Report, Page | str]:
    """Under torchrun, the processes that call it share the work. Only the leader gets the page."""
    if out and out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists already. Name a new folder for the branch.")
    end = newest_of(trained, "diagnose", least_step=0)
    with open_run(trained, datasets, end["environment"]["device"], "diagnose") as opened:
        context, reruns = opened.again.trainer.context, Reruns(opened.again, end)
        reruns.restore(end["step"])
        case = Case(opened, reruns, end)
        del end  # Its tensors are as large as the model and its optimizer.
        near = None if step is None else whole("--step", step, case.last_step, least=1)
        with opened.folder.at_work(key := reruns.key_of_any_step[:16], opened.progress.say, _KEPT_BYTES):
            found = case.diagnosis(trials := Trials(opened, reruns, key), near)
            report = _report(trained.model, context, found, _layers(trials, found))
        if found.finding.cause == "none" and (loudest := case.loudest_step()):
            report["verdict"] += (
                f" But step {loudest[0]:,} had {loudest[1]:,.0f} times the usual gradient. `cm6 trace --step "
                f"{loudest[0]}` lists its samples with their losses, and `cm6 effect` measures what they did."
            )
        report["steps_taken"] = math.ceil(trials.cost)
        if out and found.finding.cause == "data":
            report["branch"] = context.world.from_leader(lambda: _branch(trained, context, report, out))
        if rank := context.world.rank:
            return report | {"rank": rank}, ""
        return report, page_of(report, context, with_figures=bool(html), wants_branch=bool(out))


def _layers(trials: Trials, found: Diagnosis) -> list[Report]:
    """Those whose gradient grew most in the step, beside the same step without the culprits, or an earlier one."""
    finding, course = found.finding, found.as_it_was
    if finding.cause not in ("data", "model") or not (course and finding.step):
        return []
    step = finding.step
    is_partly_calm = finding.states and set(trials.samples_of(step)) - set(finding.states)
    calm_step = step if is_partly_calm else min(course.norms)
    then, usual = trials.layer_norms(step, [], step - 1), trials.layer_norms(calm_step, finding.states, calm_step - 1)
    growth = {name: np.nan_to_num(norm / usual[name], nan=math.inf) for name, norm in then.items() if usual.get(name)}
    names = sorted(growth, key=lambda name: -growth[name])[:_LAYERS]
    return [
        {
            "layer": name or "(the task)",
            "gradient_norm": _finite(then[name]),
            "usual": _finite(usual[name]),
            "usual_step": calm_step,
        }
        for name in names
    ]


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _report(run: Path, context: RunContext, found: Diagnosis, layers: list[Report]) -> Report:
    finding, jump = found.finding, found.jump
    courses = {"with": found.as_it_was, "without": finding.calm}
    return {
        "path": str(run),
        "step": finding.step,
        "cause": finding.cause,
        "states": finding.states,
        "verdict": _verdict(run, found),
        "jump_step": jump.step if jump and finding.cause != "none" else None,
        "is_finite": not (found.as_it_was and math.inf in found.as_it_was.norms.values()),
        "checkpoint": found.checkpoint,
        "samples": [
            context.curriculum.describe(state, 0) | {"state": state, "step": step}
            for step, states in (finding.culprits or finding.triggers).items()
            for state in states
        ],
        "layers": layers,
        "curves": {
            name: [
                {"step": step, "loss": _finite(loss), "gradient_norm": _finite(course.norms[step])}
                for step, loss in course.means.items()
            ]
            for name, course in courses.items()
            if course
        },
    }


def _verdict(run: Path, found: Diagnosis) -> str:
    finding, jump = found.finding, found.jump
    if finding.cause == "none" or not jump:
        return f"NONE: there is no jump{f' at step {jump.step:,}' if jump else ''}: {finding.reason}."
    what = "is not finite" if math.isinf(jump.rise) else f"jumps by {jump.rise:.3g}"
    opening = f"{finding.cause.upper()}: the loss {what} at step {jump.step:,}"
    if finding.cause == "data":
        first, last = min(finding.culprits), max(finding.culprits)
        steps = f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"
        return f"{opening}, because of {len(finding.states):,} sample(s) in {steps}: {finding.reason}."
    if finding.cause == "hardware":
        return (
            f"{opening}, but {finding.reason}. Have that node checked, and go back with --resume "
            f"{run}/checkpoints/step-{found.checkpoint:08d}.pt."
        )
    at = max(1, jump.step - _SAFELY_BEFORE)
    return (
        f"{opening}, and the model's state is the cause: {finding.reason}. To go on with a lower rate, try: cm6 branch "
        f"{shlex.quote(str(run))} --at {at} --set train.lr=RATE --out NEW"
    )


def _branch(trained: Trained, context: RunContext, report: Report, out: Path) -> Report:
    """A run has one list of excluded samples, so if the parent has one, these join it from its own step."""
    from_step = report["step"] if context.curriculum.withheld is None else None
    with tempfile.TemporaryDirectory() as scratch:
        (listed := Path(scratch, "without.txt")).write_bytes(ids_text(np.array(report["states"])))
        return branch(trained.model, out, listed, data=trained.data, from_step=from_step)
