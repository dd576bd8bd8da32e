"""Writes a run's progress to its folder. Every process calls it, and the leader's does the writing."""

from contextlib import suppress
from statistics import fmean

from cm6.config.loading import config_text
from cm6.files import atomic_write
from cm6.run.folder import RunFolder, State
from cm6.run.monitor import Monitor
from cm6.run.results import write_results
from cm6.run.saver import Saver
from cm6.step.validation import Scores
from cm6.train.training import Training
from cm6.train.votes import Stop, local_time


class Recorder:
    def __init__(self, training: Training, folder: RunFolder) -> None:
        self._training, self._folder = training, folder
        self._saver = Saver(folder, training.setup.config.run)
        self._monitor: Monitor | None = None  # only the leader has one
        self._reported = training.step

    def start(self) -> None:
        training, setup = self._training, self._training.setup
        if setup.team.leader:
            with atomic_write(self._folder.config) as file:
                file.write(config_text(setup.config).encode())
            self._status("running", "training")
            self._monitor = Monitor(self._folder.tensorboard, training.step, training.ledger.cursor, setup.plan.steps)
            self._monitor.say(_introduction(training))
        if not self._folder_has_this_step():
            # For a new run, this fixes the deadline before step one.
            self.save()
            self._saver.wait()

    def report(self) -> None:
        training = self._training
        training.commit()
        if self._monitor and training.step > self._reported:
            metrics = {name: fmean(row[self._reported :]) for name, row in training.history.items()}
            metrics["learning_rate"] = training.setup.config.train.lr * training.lr_scale(training.step)
            self._monitor.report(training.step, metrics, training.ledger.totals())
        self._reported = training.step

    def validate(self) -> Scores:
        scores = self._training.validate()
        if self._monitor:
            self._monitor.report_validation(self._training.step, scores)
        return scores

    def save(self) -> None:
        self.report()
        checkpoint = self._training.checkpoint()
        if self._monitor and checkpoint:
            self._monitor.flush()
            self._saver.save(checkpoint)
            self._status("running", "training")

    def check_saves(self) -> None:
        self._saver.check()

    def stop(self, stop: Stop) -> None:
        """The checkpoint comes first. The results and the status follow from it, so a kill in between heals."""
        self.report()
        training = self._training
        checkpoint = training.checkpoint(stop.state, self.validate()) if stop.ends_the_run else training.checkpoint()
        if self._monitor and checkpoint:
            self._monitor.flush()
            self._saver.save(checkpoint)
            self._saver.wait()
            if stop.ends_the_run:
                write_results(self._folder, checkpoint)
            self._status(stop.state, stop.reason)
            self._folder.stop_file.unlink(missing_ok=True)
            after = f"Results: {self._folder.results}" if stop.ends_the_run else "The same command carries on."
            self._monitor.say(f"Stopped at step {training.step:,} ({stop.state}): {stop.reason}. {after}")
        training.setup.team.gather(None)  # No process reports success before the checkpoint is durable.

    def fail(self, reason: str) -> None:
        with suppress(OSError):  # On a full disk the message on standard error is all that is left.
            self._status("failed", reason)

    def close(self) -> None:
        self._saver.close()
        if self._monitor:
            with suppress(OSError):  # `stop` has flushed already, so this can only repeat a reported failure.
                self._monitor.close()

    def _folder_has_this_step(self) -> bool:
        return self._training.setup.team.from_leader(self._folder.checkpoint(self._training.step).exists)

    def _status(self, state: State, reason: str) -> None:
        self._folder.write_status(state, self._training.committed_step, self._training.ledger.cursor, reason)


def _introduction(training: Training) -> str:
    setup, plan = training.setup, training.setup.plan
    parameters = sum(weight.numel() for weight in training.learner.model.parameters())
    lines = [
        f"Training a {setup.config.model.kind} model of {parameters:,} parameters on {setup.hardware.name}, "
        f"{plan.settings.lanes} lanes of {plan.settings.micro_batch:,} rows on {setup.team.size} process(es), "
        f"{plan.steps:,} steps."
    ]
    if left_out := plan.schedule_entries - plan.cursor(plan.steps):
        cause = "train.max_steps" if plan.steps == plan.settings.max_steps else "train.tail: drop"
        lines.append(f"The last {left_out:,} of {plan.schedule_entries:,} entries are left out ({cause}).")
    if training.step:
        lines.append(f"Resuming after step {training.step:,}, at cursor {training.ledger.cursor:,}.")
    if training.deadline is not None:
        lines.append(f"The deadline is {local_time(training.deadline)}.")
    if training.inexact:
        lines.append(f"WARNING: this run is not exact, because its {' and '.join(training.inexact)} changed.")
    return "\n".join(lines)
