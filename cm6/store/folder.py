"""The run folder: where each file lies, who may write there, and status.json."""

import fcntl
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Literal

from cm6.config.loading import OWN_SCHEDULE
from cm6.errors import RunFailure, UserError
from cm6.files import NoLocks, lock, read_json, remove_partial_files, sync, write_json

RESULTS_FORMAT = "cm6-training-results-v1"
RECENT_STEPS = 100  # over which the results give the training loss and metrics
EXPORT_WEIGHTS, EXPORT_CONFIG = "model.safetensors", "config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
CONVERTED_RECORD = "cm6.json"  # in an export whose config.json is another library's

State = Literal["running", "paused", "finished", "deadline", "failed"]


@dataclass(frozen=True)
class _File:
    name: str

    def __get__(self, folder: "RunFolder", _: type) -> Path:
        return folder.path / self.name


@dataclass(frozen=True)
class RunFolder:
    path: Path
    _locks: list[os.stat_result] = field(default_factory=list, init=False, repr=False, compare=False)

    config = _File("config.yaml")
    status = _File("status.json")
    identity = _File("identity.json")
    lineage = _File("lineage.json")
    without = _File("without.txt")
    schedule = _File(OWN_SCHEDULE)
    best = _File("best.pt")
    losses = _File("exposure_losses.bin")
    weights = _File("exposure_weights.bin")
    resumed_from = _File("resumed_from.json")
    stop_file = _File("stop")
    tensorboard = _File("tensorboard")
    final_state = _File("final_state.npz")
    results = _File("training_results.json")

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:08d}.pt"

    def checkpoint_steps(self) -> list[int]:
        """The steps that have a checkpoint, oldest first."""
        names = (re.fullmatch(r"step-(\d{8,})\.pt", path.name) for path in self.path.glob("checkpoints/*.pt"))
        return sorted(int(name[1]) for name in names if name)

    def read_status(self) -> dict[str, Any]:
        if not self.status.is_file():
            raise UserError(f"{self.path} is not a run: it has no {self.status.name}. Check the path.")
        return read_json(self.status)

    def read_results(self) -> dict[str, Any]:
        results = read_json(self.results)
        if results.get("format") != RESULTS_FORMAT:
            raise UserError(f"{self.results}: format is not {RESULTS_FORMAT!r}. Move the file away.")
        return results

    def is_live(self) -> bool:
        """Is a launch on this machine, or on one that shares its locks, training here?"""
        with suppress(FileNotFoundError, NoLocks), (self.path / ".lock").open("rb") as file:
            return not lock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return False

    def write_status(
        self, state: State, step: int, cursor: int, reason: str, not_measured: Sequence[str] | None = None
    ) -> None:
        """`not_measured` stays what it was, unless it is given."""
        if not_measured is None:
            not_measured = _fields(self.status).get("not_measured", ())
        status = {"state": state, "step": step, "cursor": cursor, "reason": reason}
        write_json(self.status, status | ({"not_measured": not_measured} if not_measured else {}), self.guard)

    def write_failure(self, reason: str) -> None:
        """The step and the cursor stay those of the last status, which each save writes."""
        last = _fields(self.status)
        self.write_status("failed", last.get("step", 0), last.get("cursor", 0), reason)

    def is_run(self) -> bool:
        return {"curriculum", "model", "train"} <= set(_fields(self.identity))

    def require_own(self) -> None:
        """Refuse a folder that isn't a run's, if a run would change a file in it."""
        if self.is_run() or {"state", "step", "cursor", "reason"} <= set(_fields(self.status)):
            return
        records = self.config, self.status, self.identity, self.lineage, self.without, self.resumed_from, self.best
        results = self.losses, self.weights, self.final_state, self.results
        stop = [self.stop_file] if self.stop_file.exists() and self.stop_file.stat().st_size else []
        for path in (*records, *results, *stop, *self.tensorboard.glob("*"), *self.path.glob("checkpoints/step-*")):
            if os.path.lexists(path):
                raise UserError(
                    f"{self.path} is not a cm6 run folder, and the run would overwrite or change {path}. Move that "
                    "file, or choose another --run-dir."
                )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the folder's only writer."""
        checkpoints, new = self.checkpoint(0).parent, not self.path.exists()
        checkpoints.mkdir(parents=True, exist_ok=True)
        sync(self.path.parent)
        with (self.path / ".lock").open("ab") as file:
            # `is_live` holds the lock for an instant, which a second try outlasts.
            if not _try_lock(file, tries=5):
                raise UserError(
                    f"Another launch is training in {self.path}. Wait for it, pause it by creating "
                    f"{self.stop_file}, or choose another --run-dir."
                )
            self._locks.append(os.fstat(file.fileno()))
            self.guard()
            remove_partial_files(self.path)
            remove_partial_files(checkpoints)
            try:
                yield
            except UserError:
                self._leave_no_trace(new)
                raise

    def share_lock(self) -> None:
        """For the other ranks, once the leader has it. The leader's open file keeps its number from being reused."""
        with suppress(FileNotFoundError):  # This node may not see the folder at all.
            self._locks.append((self.path / ".lock").stat())

    def _leave_no_trace(self, new: bool) -> None:
        """Of a launch that was refused before the run began."""
        checkpoints = self.checkpoint(0).parent
        with suppress(OSError, RunFailure):
            self.guard()
            if {path.name for path in self.path.rglob("*")} == {".lock", checkpoints.name}:
                checkpoints.rmdir()
                (self.path / ".lock").unlink()
                if new:
                    self.path.rmdir()

    def guard(self) -> None:
        """Raise if this has locked the folder, and its path has since come to mean another. Call it to write."""
        with suppress(FileNotFoundError):
            if not self._locks or os.path.samestat(self._locks[-1], (self.path / ".lock").stat()):
                return
        raise RunFailure(
            f"{self.path} is no longer the folder that this launch locked: it was removed, moved or replaced. "
            "Nothing more is written there."
        )


def _fields(path: Path) -> dict[str, Any]:
    """None of a file that is missing, or that is no JSON object."""
    with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError, UserError):
        return read_json(path)
    return {}


def export_record(path: Path) -> dict[str, Any]:
    return read_json(path / (CONVERTED_RECORD if (path / CONVERTED_RECORD).exists() else EXPORT_CONFIG))


def home_of(path: Path) -> Path:
    """The run or the export that a file of weights lies in. A folder, or a file on its own, is its own home."""
    path = path.resolve()
    if path.name in (EXPORT_WEIGHTS, RunFolder(path).final_state.name, RunFolder(path).best.name):
        return path.parent
    return path.parents[1] if path.suffix == ".pt" and path.parent.name == "checkpoints" else path


def _try_lock(file: BinaryIO, tries: int) -> bool:
    for attempt in range(tries):
        time.sleep(0.05 * attempt)
        if lock(file):
            return True
    return False
