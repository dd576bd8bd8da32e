"""Writes checkpoints in the background, and removes the ones that are no longer wanted."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from cm6.config.settings import Config, RunSettings
from cm6.errors import RunFailure
from cm6.files import sync
from cm6.run.stopping import best_step
from cm6.store.checkpoint import Checkpoint, ModelParts, write_apart, write_checkpoint
from cm6.store.folder import RunFolder
from cm6.store.losses import files_of
from cm6.store.proof import Note, note_of, write_note


class CheckpointWriter:
    """One write is under way at a time. Its failure surfaces at the next `check` or `wait`."""

    def __init__(self, folder: RunFolder, config: Config, approve: Callable[[Checkpoint], None]) -> None:
        """`approve` raises if a checkpoint must not be written. It too runs in the background."""
        self._folder, self._settings, self._train, self._approve = folder, config.run, config.train, approve
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[float | None] | None = None

    def save(self, checkpoint: Checkpoint) -> None:
        self._writing = self._thread.submit(self._write, checkpoint)

    def send(self, step: int, shards: ModelParts) -> None:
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
                f"Can't write {path}: {error.strerror or error}. The earlier checkpoints are intact. Make room or fix "
                "the disk, then run the same command again."
            ) from error
        kept = self._folder.checkpoint_steps()
        best = best_step(checkpoint["metrics"]["validations"], self._train, kept) if self._settings.keep_best else None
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
