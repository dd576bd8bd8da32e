"""Keeps a run's durable record: checkpoints, status and results. Every process calls it; the leader's writes."""

from contextlib import suppress
from functools import partial

from cm6 import job
from cm6.config.loading import config_text
from cm6.config.settings import Config
from cm6.data.gather import read_again
from cm6.data.withheld import ids_text
from cm6.files import atomic_write, write_json
from cm6.run.checkpoint_writer import CheckpointWriter
from cm6.run.reporter import Reporter
from cm6.run.resume import StartingPoint
from cm6.run.resume_check import ResumeCheck, hashes_of_step, step_ahead
from cm6.run.stopping import Stop
from cm6.run.trainer import Trainer
from cm6.store.checkpoint import Checkpoint, check_finite, read_checkpoint
from cm6.store.checkpoint_folder import adopt
from cm6.store.folder import RunFolder, State
from cm6.store.lineage import stored
from cm6.store.proof import Note, Proof
from cm6.store.results import write_results


class Checkpointer:
    def __init__(
        self,
        trainer: Trainer,
        folder: RunFolder,
        reporter: Reporter,
        start: StartingPoint,
        resume_check: ResumeCheck | None,
        config: Config,
    ) -> None:
        self._trainer, self._folder, self._reporter, self._lineage = trainer, folder, reporter, start.lineage
        self._config = config_text(config)
        self._trained = {name for name, weight in trainer.task.named_parameters() if weight.requires_grad}
        self._writer = CheckpointWriter(folder, config, self._approve)
        self._approved = trainer.step, trainer.state.proof.content
        self._resume_check, self._is_open = resume_check, False
        self._named = (start.named, start.checkpoint) if start.named and start.checkpoint else None
        self._first_step = trainer.step
        self._wants_note = False  # for a checkpoint of the step before

    def start(self) -> None:
        """A run that has trained changes no file until its first step has passed the resume check."""
        if not self._trainer.step:
            self._open()
        if not self._resume_check:
            self.save()  # This fixes the deadline before step one.
            self._writer.wait()

    def after_step(self) -> None:
        trainer = self._trainer
        if resume_check := self._resume_check:
            resume_check.compare(trainer)
            self._resume_check = None
            self._open()
            self._status("running", "training")
        elif self._wants_note:
            with self._reporter.speedometer.timing("save"):
                self._keep_note(trainer.step - 1, hashes_of_step(trainer))

    def _open(self) -> None:
        if self._is_open:
            return
        trainer, context, folder, self._is_open = self._trainer, self._trainer.context, self._folder, True
        if context.world.leader:
            write_json(folder.identity, trainer.state.identity, folder.guard)  # first: it marks a run's folder
            if self._named:
                adopt(folder, *self._named)
                self._named = None
            if (withheld := context.curriculum.withheld) is not None:
                with atomic_write(folder.without, folder.guard) as file:
                    file.write(ids_text(withheld))
            if self._lineage:
                write_json(folder.lineage, stored(self._lineage, folder.path), folder.guard)
            with atomic_write(folder.config, folder.guard) as file:
                file.write(self._config.encode())
        self._status("running", "training")
        self._reporter.start(self._config)

    def save(self) -> None:
        self._reporter.report()
        with self._reporter.speedometer.timing("save"):
            self._begin_saving()
            self._status("running", "training")

    def check_saves(self) -> None:
        if seconds := self._writer.check():
            self._reporter.chart({"speed/checkpoint_write_seconds": seconds})

    def stop(self, stop: Stop) -> None:
        """The checkpoint comes first. The results and the status follow from it, so a kill in between heals."""
        trainer, world = self._trainer, self._trainer.context.world
        self._open()
        self._reporter.report()
        if stop.ends_the_run:
            self._reporter.after_last_step()
            self._begin_saving(stop.state)
        elif not self._resume_check:  # Otherwise this launch has taken no step, and its checkpoint is there.
            self._begin_saving()
        self._writer.wait()
        if stop.ends_the_run and world.leader:
            write_results(self._folder, read_checkpoint(self._folder.checkpoint(trainer.step)))
        self._status(stop.state, stop.reason)
        if world.leader:
            self._folder.stop_file.unlink(missing_ok=True)
            how = "" if stop.is_for_the_job else " Run the same command again to resume."
            after = f" Results: {self._folder.results}" if stop.ends_the_run else how
            self._reporter.progress.say(f"Stopped at step {trainer.step:,} ({stop.state}): {stop.reason}.{after}")
        self._reporter.tell()
        world.gather(None)  # No process reports success before the checkpoint is durable.
        if stop.is_for_the_job:
            job.give_sign("paused")
        if self._wants_note and not stop.ends_the_run:
            with suppress(Exception):  # The pause has succeeded. A resume will meet whatever is wrong with that step.
                self._keep_note(trainer.step, step_ahead(trainer))
                self._writer.wait()

    def _keep_note(self, step: int, note: Note) -> None:
        self._wants_note = False
        if self._trainer.context.world.leader:
            self._writer.note(step, note)

    def close(self) -> None:
        self._writer.close()

    def _begin_saving(self, ended: State | None = None) -> None:
        self._writer.wait()  # so that there is one copy of the state at a time
        trainer, self._wants_note = self._trainer, True
        if trainer.step > self._first_step:
            job.give_sign("saved")
        if checkpoint := trainer.checkpoint(ended):
            self._writer.save(checkpoint)
        elif trainer.context.settings.shard:
            self._writer.send(trainer.step, trainer.state.model.snapshot())

    def _approve(self, checkpoint: Checkpoint) -> None:
        context, (since, before) = self._trainer.context, self._approved
        step, fed = checkpoint["step"], Proof.of(checkpoint).content
        again = partial(read_again, context.curriculum, context.plan, before, since, step)
        # To fetch a dataset's items again would double its cost, and take the generators from under the step.
        context.data.confirm(lambda: bool(context.loader.datasets) or again() == fed, checkpoint["terminal"])
        check_finite(checkpoint, self._trained)
        self._approved = step, fed

    def _status(self, state: State, reason: str) -> None:
        trainer = self._trainer
        if trainer.context.world.leader:
            unmeasured = trainer.state.proof.gaps_between_launches()
            self._folder.write_status(state, trainer.state.step, trainer.state.ledger.cursor, reason, unmeasured)
