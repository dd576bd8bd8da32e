"""Keeps a run's durable record: checkpoints, status and results. Every process calls it; the leader's writes."""

from collections.abc import Sequence

from cm6.config.loading import config_text
from cm6.data.content import read_again
from cm6.data.withheld import ids_text
from cm6.files import atomic_write, write_json
from cm6.store.checkpoint import Checkpoint, check_finite
from cm6.store.folder import RunFolder, State
from cm6.store.lineage import Ancestor, stored
from cm6.store.proof import Proof
from cm6.store.results import write_results
from cm6.store.saver import Saver
from cm6.train.observer import Observer
from cm6.train.training import Training
from cm6.train.votes import Stop


class Recorder:
    def __init__(
        self, training: Training, folder: RunFolder, observer: Observer, lineage: Sequence[Ancestor] = ()
    ) -> None:
        self._training, self._folder, self._observer, self._lineage = training, folder, observer, lineage
        self._trained = {name for name, weight in training.learner.task.named_parameters() if weight.requires_grad}
        self._saver = Saver(folder, training.setup.config.run, self._approve)
        self._approved = training.step, training.proof.content

    def start(self) -> None:
        training, setup = self._training, self._training.setup
        if setup.team.leader:
            write_json(self._folder.identity, training.identity, self._folder.guard)  # first: it marks a run's folder
            if (withheld := setup.curriculum.withheld) is not None:
                with atomic_write(self._folder.without, self._folder.guard) as file:
                    file.write(ids_text(withheld))
            if self._lineage:
                write_json(self._folder.lineage, stored(self._lineage, self._folder.path), self._folder.guard)
            with atomic_write(self._folder.config, self._folder.guard) as file:
                file.write(config_text(setup.config).encode())
            self._status("running", "training")
        self._observer.start()
        if not setup.team.from_leader(self._folder.checkpoint_steps):
            # This fixes the deadline before step one.
            self.save()
            self._saver.wait()

    def save(self) -> None:
        self._observer.report()
        with self._observer.pace.timing("save"):
            if self._begin_saving():
                self._status("running", "training")

    def check_saves(self) -> None:
        if seconds := self._saver.check():
            self._observer.add({"speed/checkpoint_write_seconds": seconds})

    def stop(self, stop: Stop) -> None:
        """The checkpoint comes first. The results and the status follow from it, so a kill in between heals."""
        training = self._training
        self._observer.report()
        if stop.ends_the_run:
            self._observer.after_last_step()
        if checkpoint := self._begin_saving(stop.state if stop.ends_the_run else None):
            self._saver.wait()
            if stop.ends_the_run:
                write_results(self._folder, checkpoint)
            self._status(stop.state, stop.reason)
            self._folder.stop_file.unlink(missing_ok=True)
            after = f"Results: {self._folder.results}" if stop.ends_the_run else "The same command carries on."
            self._observer.progress.say(f"Stopped at step {training.step:,} ({stop.state}): {stop.reason}. {after}")
        training.setup.team.gather(None)  # No process reports success before the checkpoint is durable.

    def close(self) -> None:
        self._saver.close()

    def _begin_saving(self, ended: State | None = None) -> Checkpoint | None:
        checkpoint = self._training.checkpoint(ended)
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
        self._folder.write_status(state, self._training.committed_step, self._training.ledger.cursor, reason)
