"""Watches a run: reports, validations and probes. Every process calls it; the leader's writes."""

import math
import sys
from collections.abc import Mapping

from cm6.checks.flops import peak_flops
from cm6.config.settings import RunSettings, is_due
from cm6.dashboard.tags import ledger_scalars, score_scalars, slice_scalars
from cm6.data.curriculum import Grouping, focus_windows
from cm6.data.gather import Chains
from cm6.errors import RunFailure, UserError
from cm6.run.progress import Progress, introduction, means_text
from cm6.run.speed import Speedometer
from cm6.run.stopping import MEDDLING
from cm6.run.trainer import Trainer
from cm6.run.watching import Watcher
from cm6.store.folder import RunFolder
from cm6.store.losses import fit_losses, mean_over_steps, write_losses
from cm6.task import overrides
from cm6.types import Scalars, Scores


class Reporter:
    def __init__(
        self, trainer: Trainer, folder: RunFolder, settings: RunSettings, groupings: Mapping[str, Grouping] = {}
    ) -> None:
        """`groupings` are the user's, beside the data's own."""
        self._trainer, self._folder, self._settings, self._groupings = trainer, folder, settings, groupings
        context = trainer.context
        self.speedometer = Speedometer(peak_flops(context.hardware, context.world), context.row_flops)
        self.progress = Progress(trainer.step, trainer.state.ledger.cursor, context.plan.steps)
        self._dashboard: Watcher | None = None  # only the leader has one
        self._untold: Scalars = {}
        self._in_focus = context.curriculum.in_focus()
        windows = focus_windows(context.curriculum).items()
        self._windows = {showing: steps for showing, at in windows if (steps := context.plan.steps_of(at))}
        self._probe_steps = {0, *(step for steps in self._windows.values() for step in (steps[0] - 1, steps[-1]))}

    def start(self, config: str) -> None:
        trainer, context, step = self._trainer, self._trainer.context, self._trainer.state.step
        if context.world.leader:
            if not fit_losses(self._folder, trainer.state.ledger.cursor, context.traits.weighted):
                trainer.state.proof.losses = Chains.begun(step, 1)
            texts = {"config": (config, "The settings of this launch.")}
            windows = (f"showing {n}: steps {steps[0]:,} to {steps[-1]:,}\n" for n, steps in self._windows.items())
            if focus := context.curriculum.leaves()[0][1].focus:
                texts[f"{focus}_windows"] = "".join(windows) or f"no {focus}", f"The steps that train on {focus}."
            groupings, has_probes = context.curriculum.groupings | dict(self._groupings), self._settings.probe_every
            self._dashboard = Watcher(trainer, self._folder, groupings, texts, bool(has_probes and self._windows))
            self.progress.say(introduction(trainer, self._settings.validate_every or 0))
        if trainer.step == 0:
            self._probe()
            self.tell()

    def after_step(self) -> None:
        step, settings = self._trainer.step, self._settings
        if is_due(step, settings.log_every):
            self.report()
            self._draw(is_last=False)
        if self._trainer.context.plan.is_due(step, settings.validate_every):
            self._validate()
        if self._trainer.reacts_at(step):
            self._trainer.react(step, self._trainer.state.validations[step])
        if is_due(step, settings.probe_every) or step in self._probe_steps:
            self._probe()

    def after_last_step(self) -> None:
        self._probe()
        self._validate()
        self._draw(is_last=True)

    def report(self) -> None:
        """Record the steps since the last report, and write down what they showed."""
        trainer, context = self._trainer, self._trainer.context
        before = trainer.state.step
        exposures = trainer.record()
        try:
            trainer.admit_corrections()  # A parameter may be left unused only now.
        except UserError as error:
            raise RunFailure(f"The run can't go on: {error}.") from error
        if exposures is None or self._dashboard is None:
            return
        write_losses(self._folder, exposures)
        means = {name: mean_over_steps(row[before:]) for name, row in trainer.state.history.items()}
        means = {name: mean for name, mean in means.items() if not math.isnan(mean)}
        scalars = {f"train/{name}": mean for name, mean in means.items()}
        for name, rate in trainer.optimizers.rates.items():
            prefix = "" if name in ("adamw", "optimizer0") else f"{name}_"
            scalars[f"train/{prefix}learning_rate"] = float(rate)
        del means["gradient_norm"]
        slices = slice_scalars(exposures, context.curriculum, self._in_focus, self._groupings)
        scalars |= ledger_scalars(trainer.state.ledger) | slices
        scalars |= self._dashboard.plot_training(exposures, means, slices)
        self.add(scalars | self.speedometer.scalars(len(exposures.ids)))
        self.progress.show(trainer.step, trainer.state.ledger.cursor, means)

    def add(self, scalars: Scalars) -> None:
        self._untold |= scalars
        self.chart(scalars)

    def tell(self) -> None:
        """Give the task all that this step has added, in one call."""
        trainer, scalars, self._untold = self._trainer, self._untold, {}
        if scalars and self._dashboard and overrides(trainer.task, "report"):
            self.progress.end_line()
            if isinstance(shown := trainer.tell(scalars), Mapping):
                self._dashboard.show(shown)
            if trainer.report_has_meddled:
                print(f"cm6: WARNING: {MEDDLING}", file=sys.stderr)

    def chart(self, scalars: Scalars) -> None:
        if self._dashboard:
            self._dashboard.add(scalars)

    def _add_scores(self, group: str, scores: Scores) -> None:
        self.add(score_scalars(group, scores))
        if self._dashboard:
            self._dashboard.plot_scores(group, scores)

    def _draw(self, is_last: bool) -> None:
        if self._dashboard and self._settings.pictures:
            self._dashboard.draw(is_last)

    def close(self) -> None:
        self.progress.end_line()

    def _validate(self) -> None:
        trainer = self._trainer
        if trainer.step not in trainer.state.validations:
            self.report()
            scores = trainer.validate()
            self._add_scores("validation", scores)
            if scores and self._dashboard:
                line = f"step {trainer.step:,}  validation {_scores_text(scores['all'])}"
                if "unseen" in scores and trainer.context.curriculum.manifest.validation_in_training:
                    line += f"  (without the samples that training has: {_scores_text(scores['unseen'])})"
                self.progress.say(line)

    def _probe(self) -> None:
        trainer = self._trainer
        if self._settings.probe_every and trainer.state.knows_rows and trainer.step not in trainer.state.probes:
            self.report()
            self._add_scores("probe", trainer.probe())


def _scores_text(scores: Mapping[str, float]) -> str:
    return means_text({name: mean for name, mean in scores.items() if name != "states"})
