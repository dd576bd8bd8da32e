"""Keeps a run's durable record: checkpoints, status and results. Every process calls it; the leader's writes."""

from contextlib import suppress

from cm6.config.loading import config_text
from cm6.data.content import read_again
from cm6.data.withheld import ids_text
from cm6.files import atomic_write, write_json
from cm6.store.checkpoint import Checkpoint, check_finite
from cm6.store.folder import RunFolder, State
from cm6.store.lineage import stored
from cm6.store.notes import Note
from cm6.store.proof import Proof
from cm6.store.results import write_results
from cm6.store.resume import adopt
from cm6.store.saver import Saver
from cm6.train.observer import Observer
from cm6.train.seams import Seam, noted, step_ahead
from cm6.train.start import Start
from cm6.train.training import Training
from cm6.train.votes import Stop


class Recorder:
    def __init__(self, training: Training, folder: RunFolder, observer: Observer, start: Start, seam: Seam | None):
        self._training, self._folder, self._observer, self._lineage = training, folder, observer, start.lineage
        self._trained = {name for name, weight in training.learner.task.named_parameters() if weight.requires_grad}
        self._saver = Saver(folder, training.setup.config.run, self._approve)
        self._approved = training.step, training.proof.content
        self._seam, self._is_open = seam, False
        self._named = (start.named, start.checkpoint) if start.named and start.checkpoint else None
        self._wants_note = False  # for a checkpoint of the step before

    def start(self) -> None:
        """A run that has trained changes no file until its seam is crossed."""
        if not self._training.step:
            self._open()
        if not self._seam:
            self.save()  # This fixes the deadline before step one.
            self._saver.wait()

    def after_step(self) -> None:
        training = self._training
        if seam := self._seam:
            seam.cross(training)
            self._seam = None
            self._open()
            self._status("running", "training")
        elif self._wants_note:
            with self._observer.pace.timing("save"):
                self._keep_note(training.step - 1, noted(training))

    def _open(self) -> None:
        if self._is_open:
            return
        training, setup, folder, self._is_open = self._training, self._training.setup, self._folder, True
        if setup.team.leader:
            write_json(folder.identity, training.identity, folder.guard)  # first: it marks a run's folder
            if self._named:
                adopt(folder, *self._named)
                self._named = None
            if (withheld := setup.curriculum.withheld) is not None:
                with atomic_write(folder.without, folder.guard) as file:
                    file.write(ids_text(withheld))
            if self._lineage:
                write_json(folder.lineage, stored(self._lineage, folder.path), folder.guard)
            with atomic_write(folder.config, folder.guard) as file:
                file.write(config_text(setup.config).encode())
        self._status("running", "training")
        self._observer.start()

    def save(self) -> None:
        self._observer.report()
        with self._observer.pace.timing("save"):
            self._begin_saving()
            self._status("running", "training")

    def check_saves(self) -> None:
        if seconds := self._saver.check():
            self._observer.add({"speed/checkpoint_write_seconds": seconds})

    def stop(self, stop: Stop) -> None:
        """The checkpoint comes first. The results and the status follow from it, so a kill in between heals."""
        training, team = self._training, self._training.setup.team
        self._open()
        self._observer.report()
        terminal = None
        if stop.ends_the_run:
            self._observer.after_last_step()
            terminal = self._begin_saving(stop.state)
        elif not self._seam:  # Otherwise this launch has taken no step, and its checkpoint is there.
            self._begin_saving()
        self._saver.wait()
        if terminal:
            write_results(self._folder, terminal)
        self._status(stop.state, stop.reason)
        if team.leader:
            self._folder.stop_file.unlink(missing_ok=True)
            after = f"Results: {self._folder.results}" if stop.ends_the_run else "The same command carries on."
            self._observer.progress.say(f"Stopped at step {training.step:,} ({stop.state}): {stop.reason}. {after}")
        team.gather(None)  # No process reports success before the checkpoint is durable.
        if self._wants_note and not stop.ends_the_run:
            with suppress(Exception):  # The pause has succeeded. A resume will meet whatever is wrong with that step.
                self._keep_note(training.step, step_ahead(training))
                self._saver.wait()

    def _keep_note(self, step: int, note: Note) -> None:
        self._wants_note = False
        if self._training.setup.team.leader:
            self._saver.note(step, note)

    def close(self) -> None:
        self._saver.close()

    def _begin_saving(self, ended: State | None = None) -> Checkpoint | None:
        checkpoint, self._wants_note = self._training.checkpoint(ended), True
        if checkpoint:
            self._saver.save(checkpoint)
        return checkpoint

    def _approve(self, checkpoint: Checkpoint) -> None:
        setup, (since, before) = self._training.setup, self._approved
        step, fed = checkpoint["step"], Proof.of(checkpoint).content
        setup.data.confirm(
            lambda: read_again(setup.curriculum, setup.plan, before, since, step) == fed, checkpoint["terminal"]
        )
        check_finite(checkpoint, self._trained)
        self._approved = step, fed

    def _status(self, state: State, reason: str) -> None:
        training = self._training
        if training.setup.team.leader:
            unmeasured = training.proof.unmeasured_seams()
            self._folder.write_status(state, training.committed_step, training.ledger.cursor, reason, unmeasured)
