"""Watches a run without changing it: reports, validations and probes. Every process calls it; the leader's writes."""

import math
import os
import sys
import time
from collections.abc import Mapping

import torch
from tqdm import tqdm

from cm6.config.settings import RunSettings, is_due
from cm6.data.curriculum import focus_windows
from cm6.data.gather import Chains
from cm6.errors import RunFailure, UserError
from cm6.store.dashboard import Dashboard, Scalars, layout, ledger_scalars, score_scalars, slice_scalars
from cm6.store.folder import RunFolder
from cm6.store.losses import fit_losses, mean_over_steps, write_losses
from cm6.tables import measure_text, rate_text
from cm6.task import overrides
from cm6.train.flags import shortened_fp32
from cm6.train.pace import Pace, peak_flops
from cm6.train.training import Training
from cm6.train.votes import local_time
from cm6.upgrades import why_inexact

_TYPES = {torch.float64: "fp64", torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}

_SECONDS_BETWEEN_LOG_LINES = 20


class Observer:
    def __init__(self, training: Training, folder: RunFolder, settings: RunSettings) -> None:
        self._training, self._folder, self._settings = training, folder, settings
        setup = training.setup
        self.pace = Pace(peak_flops(setup.hardware, setup.team), setup.row_flops)
        self.progress = Progress(training.step, training.ledger.cursor, setup.plan.steps)
        self._dashboard: Dashboard | None = None  # only the leader has one
        self._untold: Scalars = {}
        self._in_focus = setup.curriculum.in_focus()
        windows = focus_windows(setup.curriculum).items()
        self._windows = {showing: steps for showing, at in windows if (steps := setup.plan.steps_of(at))}
        self._probe_steps = {0, *(step for steps in self._windows.values() for step in (steps[0] - 1, steps[-1]))}

    def start(self, config: str) -> None:
        training, setup, step = self._training, self._training.setup, self._training.committed_step
        if setup.team.leader:
            if not fit_losses(self._folder, training.ledger.cursor, setup.traits.weighted):
                training.proof.losses = Chains.begun(step, 1)
            resumed = self._folder.checkpoint(step).exists()
            charts = layout(setup.curriculum, setup.traits.measures, mfu=bool(self.pace.peak_rows))
            texts = {"config": config}
            windows = (f"showing {n}: steps {steps[0]:,} to {steps[-1]:,}\n" for n, steps in self._windows.items())
            if focus := setup.curriculum.leaves()[0][1].focus:
                texts[f"{focus}_windows"] = "".join(windows) or f"no {focus}"
            self._dashboard = Dashboard(self._folder.tensorboard, step + 1 if resumed else 0, charts, texts)
            self.progress.say(_introduction(training, self._settings.validate_every or 0))
        if training.step == 0:
            self._probe()
            self.tell()

    def after_step(self) -> None:
        step, settings = self._training.step, self._settings
        if is_due(step, settings.log_every):
            self.report()
        if is_due(step, settings.validate_every):
            self._validate()
        if is_due(step, settings.probe_every) or step in self._probe_steps:
            self._probe()

    def after_last_step(self) -> None:
        self._probe()
        self._validate()

    def report(self) -> None:
        """Commit the steps since the last report, and write down what they showed."""
        training, setup = self._training, self._training.setup
        before = training.committed_step
        exposures = training.commit()
        try:
            training.admit_corrections()  # A parameter may be left unused only now.
        except UserError as error:
            raise RunFailure(f"The run can't go on: {error}.") from error
        if exposures is None or self._dashboard is None:
            return
        write_losses(self._folder, exposures)
        means = {name: mean_over_steps(row[before:]) for name, row in training.history.items()}
        means = {name: mean for name, mean in means.items() if not math.isnan(mean)}
        scalars = {f"train/{name}": mean for name, mean in means.items()}
        for name, rate in training.learner.update.rates.items():
            prefix = "" if name in ("adamw", "optimizer0") else f"{name}_"
            scalars[f"train/{prefix}learning_rate"] = float(rate)
        scalars |= ledger_scalars(training.ledger)
        scalars |= slice_scalars(exposures, setup.curriculum, self._in_focus)
        self.add(scalars | self.pace.scalars(len(exposures.ids)))
        del means["gradient_norm"]
        self.progress.show(training.step, training.ledger.cursor, means)

    def add(self, scalars: Scalars) -> None:
        self._untold |= scalars
        self.chart(scalars)

    def tell(self) -> None:
        """Give the task all that this step has added, in one call."""
        training, scalars, self._untold = self._training, self._untold, {}
        if scalars and self._dashboard and overrides(training.learner.task, "report"):
            self.progress.end_line()
            training.validator.tell(training.step, scalars)

    def chart(self, scalars: Scalars) -> None:
        if self._dashboard:
            self._folder.guard()
            self._dashboard.add(self._training.step, scalars)

    def close(self) -> None:
        self.progress.end_line()

    def _validate(self) -> None:
        training = self._training
        if training.step not in training.validations:
            self.report()
            scores = training.validate()
            self.add(score_scalars("validation", scores))
            if scores and self._dashboard:
                means = {name: mean for name, mean in scores["all"].items() if name != "states"}
                self.progress.say(f"step {training.step:,}  validation {means_text(means)}")

    def _probe(self) -> None:
        training = self._training
        if self._settings.probe_every and training.step not in training.probes:
            self.report()
            self.add(score_scalars("probe", training.probe()))


def _introduction(training: Training, validate_every: int) -> str:
    setup, plan = training.setup, training.setup.plan
    parameters = sum(weight.numel() for weight in training.learner.task.parameters())
    lines = [
        f"Training {training.identity['model']['kind']} with {parameters:,} parameters on {setup.hardware.name}, "
        f"{plan.settings.lanes} lanes of {plan.settings.micro_batch:,} rows on {setup.team.size} process(es), "
        f"{plan.steps:,} steps of {training.learner.update}, in {_precision(training)}."
    ]
    if left_out := plan.schedule_entries - plan.cursor(plan.steps):
        cause = "train.max_steps" if plan.steps == plan.settings.max_steps else "train.tail: drop"
        lines.append(f"The last {left_out:,} of {plan.schedule_entries:,} entries are left out ({cause}).")
    if (wanted := plan.settings.max_steps or 0) > plan.steps:
        passes = math.ceil((setup.curriculum.manifest.passes or 1) * wanted * plan.step_size / plan.schedule_entries)
        lines.append(
            f"WARNING: train.max_steps is {wanted:,}, but the schedule ends after step {plan.steps:,}. "
            f"That many steps take {passes:,} passes, as with passes={passes} or --passes {passes}."
        )
    if (patience := setup.settings.patience) and (patience + 1) * validate_every >= plan.steps:
        lines.append(
            f"WARNING: train.patience can't end this run early. Lower run.validate_every, now {validate_every:,}."
        )
    if training.committed_step:
        lines.append(f"Resuming after step {training.committed_step:,}, at cursor {training.ledger.cursor:,}.")
    if training.deadline is not None:
        lines.append(f"The deadline is {local_time(training.deadline)}.")
    if training.inexact:
        lines.append(f"WARNING: this run is not exact: {why_inexact(training.inexact)}.")
    return "\n".join(lines)


def _precision(training: Training) -> str:
    """Without autocast, the weights' own types decide."""
    if training.setup.hardware.bf16:
        return "bf16"
    types = dict.fromkeys(weight.dtype for weight in training.learner.update.parameters)
    shortened = shortened_fp32(training.learner.task, training.learner.device) if torch.float32 in types else {}
    names = " and ".join(_TYPES.get(dtype, str(dtype).removeprefix("torch.")) for dtype in types)
    return names + "".join(f", with {short} for {' and '.join(kinds)}" for short, kinds in shortened.items())


class Progress:
    """The progress line. In a terminal it rewrites itself, and in a log file it appears now and then."""

    def __init__(self, step: int, cursor: int, steps: int) -> None:
        self._steps = steps
        self._start, self._is_first = (time.monotonic(), step, cursor), True
        self._last_line = -float("inf")
        self._line_is_open = False

    def show(self, step: int, cursor: int, means: Mapping[str, float]) -> None:
        now = time.monotonic()
        started, first_step, first_cursor = self._start
        left = tqdm.format_interval((now - started) / (step - first_step) * (self._steps - step))
        line = (
            f"step {step:,}/{self._steps:,} ({step / self._steps:.0%})  {means_text(means)}  "
            f"{rate_text((cursor - first_cursor) / (now - started))} rows/s  ETA {left}"
        )
        if self._is_first:  # Its steps may have waited minutes for the compiler, so later lines leave them out.
            self._start, self._is_first = (now, step, cursor), False
        if sys.stdout.isatty():
            _write(f"\r{line}\x1b[K")
            self._line_is_open = True
        elif now - self._last_line >= _SECONDS_BETWEEN_LOG_LINES or step == self._steps:
            _write(line + "\n")
            self._last_line = now

    def say(self, message: str) -> None:
        self.end_line()
        _write(message + "\n")

    def end_line(self) -> None:
        if self._line_is_open:
            _write("\n")
            self._line_is_open = False


def means_text(means: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {measure_text(name, mean)}" for name, mean in means.items())


def _write(text: str) -> None:
    """A closed terminal or pipe must not cost the run its last save. Later output, and the final flush, go nowhere."""
    try:
        print(text, end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
