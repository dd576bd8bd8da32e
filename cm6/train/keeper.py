"""Keeps a run's durable record: checkpoints, status and results. Every process calls it; the leader's writes."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from cm6.config.settings import RunSettings
from cm6.data.gather import read_again
from cm6.data.withheld import ids_text
from cm6.errors import RunFailure
from cm6.files import atomic_write, sync, write_json
from cm6.store.checkpoint import (
    Checkpoint,
    Note,
    Proof,
    check_finite,
    note_of,
    read_checkpoint,
    write_apart,
    write_checkpoint,
    write_note,
)
from cm6.store.folder import RunFolder, State
from cm6.store.losses import files_of
from cm6.store.record import stored
from cm6.store.results import write_results
from cm6.store.resume import adopt
from cm6.train.observer import Observer
from cm6.train.start import Seam, Start, noted, step_ahead
from cm6.train.training import Training
from cm6.train.votes import Stop, best_step


class Keeper:
    def __init__(
        self,
        training: Training,
        folder: RunFolder,
        observer: Observer,
        start: Start,
        seam: Seam | None,
        settings: RunSettings,
        config: str,
    ) -> None:
        """`config` is the text of config.yaml."""
        self._training, self._folder, self._observer, self._lineage = training, folder, observer, start.lineage
        self._config = config
        self._trained = {name for name, weight in training.learner.task.named_parameters() if weight.requires_grad}
        self._saver = Saver(folder, settings, self._approve)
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
                file.write(self._config.encode())
        self._status("running", "training")
        self._observer.start(self._config)

    def save(self) -> None:
        self._observer.report()
        with self._observer.pace.timing("save"):
            self._begin_saving()
            self._status("running", "training")

    def check_saves(self) -> None:
        if seconds := self._saver.check():
            self._observer.chart({"speed/checkpoint_write_seconds": seconds})

    def stop(self, stop: Stop) -> None:
        """The checkpoint comes first. The results and the status follow from it, so a kill in between heals."""
        training, team = self._training, self._training.setup.team
        self._open()
        self._observer.report()
        if stop.ends_the_run:
            self._observer.after_last_step()
            self._begin_saving(stop.state)
        elif not self._seam:  # Otherwise this launch has taken no step, and its checkpoint is there.
            self._begin_saving()
        self._saver.wait()
        if stop.ends_the_run and team.leader:
            write_results(self._folder, read_checkpoint(self._folder.checkpoint(training.step)))
        self._status(stop.state, stop.reason)
        if team.leader:
            self._folder.stop_file.unlink(missing_ok=True)
            after = f"Results: {self._folder.results}" if stop.ends_the_run else "The same command carries on."
            self._observer.progress.say(f"Stopped at step {training.step:,} ({stop.state}): {stop.reason}. {after}")
        self._observer.tell()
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

    def _begin_saving(self, ended: State | None = None) -> None:
        self._saver.wait()  # so that there is one copy of the state at a time
        training, self._wants_note = self._training, True
        if checkpoint := training.checkpoint(ended):
            self._saver.save(checkpoint)
        elif training.setup.settings.shard:
            self._saver.send(training.step, training.learner.snapshot())

    def _approve(self, checkpoint: Checkpoint) -> None:
        setup, (since, before) = self._training.setup, self._approved
        step, fed = checkpoint["step"], Proof.of(checkpoint).content
        again = partial(read_again, setup.curriculum, setup.plan, before, since, step)
        # To fetch a dataset's items again would double its cost, and take the generators from under the step.
        setup.data.confirm(lambda: bool(setup.loader.datasets) or again() == fed, checkpoint["terminal"])
        check_finite(checkpoint, self._trained)
        self._approved = step, fed

    def _status(self, state: State, reason: str) -> None:
        training = self._training
        if training.setup.team.leader:
            unmeasured = training.proof.gaps_between_launches()
            self._folder.write_status(state, training.committed_step, training.ledger.cursor, reason, unmeasured)


class Saver:
    """Writes checkpoints in the background, and removes the ones no longer wanted.

    One write is under way at a time. Its failure surfaces at the next `check` or `wait`.
    """

    def __init__(self, folder: RunFolder, settings: RunSettings, approve: Callable[[Checkpoint], None]) -> None:
        """`approve` raises if a checkpoint must not be written. It too runs in the background."""
        self._folder, self._settings, self._approve = folder, settings, approve
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[float | None] | None = None

    def save(self, checkpoint: Checkpoint) -> None:
        self._writing = self._thread.submit(self._write, checkpoint)

    def send(self, step: int, shards: Checkpoint) -> None:
        """To the leader, which is saving."""
        self._writing = self._thread.submit(write_apart, self._folder.checkpoint(step), shards, leader=False)

    def note(self, step: int, note: Note) -> None:
        """It follows that step's checkpoint to the disk."""
        self._writing = self._thread.submit(self._write_note, step, note, self._writing)

    def _write_note(self, step: int, note: Note, before: Future[float | None] | None) -> float | None:
        seconds = before.result() if before else None
        write_note(self._folder.checkpoint(step), note, self._folder.guard)
        return seconds

    def check(self) -> float | None:
        """If a write has ended since the last call, the seconds that it took."""
        return self.wait() if self._writing and self._writing.done() else None

    def wait(self) -> float | None:
        writing, self._writing = self._writing, None
        return writing.result() if writing else None

    def close(self) -> None:
        """Let a write under way finish: even when the run has failed, what it is saving was sound."""
        self._thread.shutdown()

    def _write(self, checkpoint: Checkpoint) -> float:
        started, step = time.perf_counter(), checkpoint["step"]
        path = self._folder.checkpoint(step)

        def prepare(whole: Checkpoint) -> None:
            self._approve(whole)
            self._folder.guard()
            for record in files_of(self._folder, checkpoint["traits"]["weighted"]):
                sync(record)  # so that no checkpoint's cursor is ever ahead of them
            note_of(path).unlink(missing_ok=True)  # of an earlier attempt at this step

        try:
            write_checkpoint(path, checkpoint, self._folder.guard, prepare)
        except OSError as error:
            self._folder.guard()
            raise RunFailure(
                f"Can't write {path}: {error.strerror or error}. The earlier checkpoints are intact. "
                "Make room or mend the disk, then run the same command again."
            ) from error
        kept = self._folder.checkpoint_steps()
        best = best_step(checkpoint["metrics"]["validations"], kept) if self._settings.keep_best else None
        if best is not None:
            _link_best(self._folder, best)
        for old in set(unwanted_steps(kept, step, self._settings)) - {best}:
            self._folder.guard()
            note_of(self._folder.checkpoint(old)).unlink(missing_ok=True)
            self._folder.checkpoint(old).unlink(missing_ok=True)
        for tensors in path.parent.glob("step-*.safetensors"):
            if not any(path.parent.glob(f"{tensors.stem}.pt*")):
                tensors.unlink()
        return time.perf_counter() - started


def unwanted_steps(steps: list[int], newest: int, settings: RunSettings) -> list[int]:
    """All but the last `keep_last` up to `newest`, the milestones and step 0.

    >>> unwanted_steps([0, 10, 20, 30, 40, 50, 60], 60, RunSettings(keep_last=2, keep_every=30, keep_steps=(10,)))
    [20, 40]
    """
    older = [step for step in steps if step <= newest][: -settings.keep_last]
    return [step for step in older if step and not settings.is_milestone(step)]


def _link_best(folder: RunFolder, step: int) -> None:
    partial = folder.best.with_name(f".{folder.best.name}.partial")
    folder.guard()
    partial.unlink(missing_ok=True)
    partial.symlink_to(folder.checkpoint(step).relative_to(folder.path))
    partial.replace(folder.best)
