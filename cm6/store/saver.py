"""Writes checkpoints in the background and removes the ones no longer wanted."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from cm6.config.settings import RunSettings
from cm6.errors import RunFailure, explain
from cm6.files import sync
from cm6.store.best import best_step, link_best
from cm6.store.checkpoint import Checkpoint, write_checkpoint
from cm6.store.folder import RunFolder
from cm6.store.losses import files_of
from cm6.store.notes import Note, note_of, write_note


class Saver:
    """One write is under way at a time. Its failure surfaces at the next `check`, `wait` or `save`."""

    def __init__(self, folder: RunFolder, settings: RunSettings, approve: Callable[[Checkpoint], None]) -> None:
        """`approve` raises if a checkpoint must not be written. It too runs in the background."""
        self._folder, self._settings, self._approve = folder, settings, approve
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[float | None] | None = None

    def save(self, checkpoint: Checkpoint) -> None:
        self.wait()
        self._writing = self._thread.submit(self._write, checkpoint)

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
        self._approve(checkpoint)
        self._folder.guard()
        try:
            for record in files_of(self._folder, checkpoint["traits"]["weighted"]):
                sync(record)  # so that no checkpoint's cursor is ever ahead of them
            note_of(path).unlink(missing_ok=True)  # of an earlier attempt at this step
            write_checkpoint(path, checkpoint, self._folder.guard)
        except OSError as error:
            self._folder.guard()
            raise RunFailure(
                f"Can't write {path}: {explain(error)} The earlier checkpoints are intact. "
                "Make room or mend the disk, then run the same command again."
            ) from error
        kept = self._folder.checkpoint_steps()
        best = best_step(checkpoint["metrics"]["validations"], kept) if self._settings.keep_best else None
        if best is not None:
            link_best(self._folder, best)
        for old in set(unwanted_steps(kept, step, self._settings)) - {best}:
            self._folder.guard()
            note_of(self._folder.checkpoint(old)).unlink(missing_ok=True)
            self._folder.checkpoint(old).unlink(missing_ok=True)
        return time.perf_counter() - started


def unwanted_steps(steps: list[int], newest: int, settings: RunSettings) -> list[int]:
    """All but the last `keep_last` up to `newest`, the milestones and step 0.

    >>> unwanted_steps([0, 10, 20, 30, 40, 50, 60], 60, RunSettings(keep_last=2, keep_every=30, keep_steps=(10,)))
    [20, 40]
    """
    older = [step for step in steps if step <= newest][: -settings.keep_last]
    return [step for step in older if step and not settings.is_milestone(step)]
