"""What a launch prints: its first lines, and the progress line."""

import os
import sys
import time
from collections.abc import Mapping

import torch
from tqdm import tqdm

from cm6.hardware.flags import shortened_fp32
from cm6.run.stopping import local_time
from cm6.run.trainer import Trainer
from cm6.tables import measure_text, rate_text
from cm6.task import overrides
from cm6.upgrades import why_inexact

_TYPES = {torch.float64: "fp64", torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
_SECONDS_BETWEEN_LOG_LINES = 20


def introduction(trainer: Trainer, validate_every: int) -> str:
    context, plan = trainer.context, trainer.context.plan
    parameters = sum(weight.numel() for weight in trainer.task.parameters())
    kind = trainer.state.identity["model"]["kind"]
    lines = [
        f"Training {kind} with {parameters:,} parameters on {context.hardware.name}, {plan.settings.lanes} lanes "
        f"(micro-batches) of {plan.settings.micro_batch:,} samples on {context.world.size} process(es), "
        f"{plan.steps:,} steps of {trainer.optimizers}, in {_precision(trainer)}."
    ]
    for change in plan.settings.changes:
        values = ", ".join(f"train.{name} is {value}" for name, value in change.items() if name != "step")
        lines.append(f"From step {change['step']:,}, {values}.")
    if plan.listed is not None:
        allowed = [str(count) for count in range(1, plan.settings.lanes + 1) if plan.settings.lanes % count == 0]
        listed = " or ".join(filter(None, (", ".join(allowed[:-1]), allowed[-1])))
        lines.append(
            f"An epoch has {plan.steps_per_pass:,} steps. With train.lanes={plan.settings.lanes}, the run can resume "
            f"on {listed} process(es)."
        )
    if left_out := plan.schedule_entries - plan.cursor(plan.steps):
        cause = "train.max_steps" if plan.steps == plan.settings.max_steps else "train.tail: drop"
        lines.append(
            f"The last {left_out:,} of {plan.schedule_entries:,} samples in the schedule are left out ({cause})."
        )
    if (wanted := plan.settings.max_steps or 0) > plan.steps:
        passes = plan.epochs_for(wanted, context.curriculum.manifest.passes)
        lines.append(
            f"WARNING: train.max_steps is {wanted:,}, but the schedule ends after step {plan.steps:,}. That many "
            f"steps take {passes:,} epochs, as with passes={passes} or --passes {passes}."
        )
    if (patience := context.settings.patience) and (patience + 1) * validate_every >= plan.steps:
        lines.append(
            f"WARNING: train.patience can't end this run early. Lower run.validate_every, now {validate_every:,}."
        )
    if overrides(trainer.task, "after_validation") and validate_every >= plan.steps:
        lines.append(
            f"WARNING: after_validation can't act on this run. Lower run.validate_every, now {validate_every:,}."
        )
    if not trainer.state.knows_rows:
        cause = "gives one loss for a batch" if context.traits.gives_a_mean else "has its samples reordered"
        lines.append(f"The task {cause}, so each sample's own loss is recorded as unknown.")
    if trainer.state.step:
        lines.append(
            f"Resuming after step {trainer.state.step:,}, with {trainer.state.ledger.cursor:,} samples trained so far."
        )
    if trainer.state.deadline is not None:
        lines.append(f"The deadline is {local_time(trainer.state.deadline)}.")
    if trainer.state.inexact:
        lines.append(f"WARNING: this run is not exact: {why_inexact(trainer.state.inexact)}.")
    return "\n".join(lines)


def _precision(trainer: Trainer) -> str:
    """Without autocast, the weights' own types decide."""
    if trainer.context.hardware.bf16:
        return "bf16"
    types = dict.fromkeys(weight.dtype for weight in trainer.optimizers.parameters)
    shortened = shortened_fp32(trainer.task, trainer.context.hardware.device) if torch.float32 in types else {}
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
            f"{rate_text((cursor - first_cursor) / (now - started))} samples/s  ETA {left}"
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
