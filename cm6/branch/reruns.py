"""Takes a run's steps again, with or without some states, on all processes. A rerun carries on after a kill."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.distributed.tensor import DTensor

from cm6 import job
from cm6.data.curriculum import entries_of
from cm6.errors import UserError
from cm6.run.replay import Replay
from cm6.run.trainer import Trainer
from cm6.step.train_step import Outcome
from cm6.store.checkpoint import Checkpoint, ModelParts, read_checkpoint
from cm6.store.nested import leaves, quick_hash, with_leaves
from cm6.store.work_file import is_sound, read_work, write_work
from cm6.task import stored_state
from cm6.types import Array

SAVE_SECONDS, _SAVE_SECONDS_A_GB = 20, 100  # between two saves of unfinished work


@dataclass(frozen=True)
class Rerun:
    start: int  # the step of the checkpoint that it starts from
    without: Array = field(default_factory=lambda: np.empty(0, np.int64))  # sorted ids
    from_step: int = 1  # from which those are withheld

    @property
    def key(self) -> str:
        return quick_hash([self.start, self.without.tolist(), self.from_step])


@dataclass
class WorkFiles:
    """Reads and writes work files for all processes together. A file is the same whatever their number."""

    trainer: Trainer
    _saved_at: float = field(default_factory=time.monotonic)
    _job_ends: bool = False

    def write(self, path: Path, value: Any) -> None:
        world, sharding = self.trainer.context.world, self.trainer.context.runner.sharding
        if sharding:
            value = with_leaves(value, lambda _, leaf: sharding.snapshot(leaf) if isinstance(leaf, DTensor) else leaf)
        world.together(lambda: write_work(path, value, world.leader) if world.leader or sharding else None)
        self._saved_at = time.monotonic()
        job.give_sign("saved")
        if self._job_ends:
            job.give_sign("paused")
            raise SystemExit(0)

    def read(self, path: Path) -> Any:
        """None if the file is missing or damaged."""
        return read_work(path) if self.are_sound([path]) else None

    def are_sound(self, paths: list[Path]) -> bool:
        return self.trainer.context.world.from_leader(lambda: all(map(is_sound, paths)))

    def remove(self, path: Path) -> None:
        self.trainer.context.world.from_leader(lambda: path.unlink(missing_ok=True))

    def is_due(self, size: int) -> bool:
        """Is it time to save so many bytes of unfinished work? If the batch job ends, that save ends the script."""
        due = time.monotonic() > self._saved_at + SAVE_SECONDS + _SAVE_SECONDS_A_GB * size / 1e9
        is_due, self._job_ends = map(bool, self.trainer.context.world.begin_maximum([due, job.has_sign("pause")])())
        return is_due or self._job_ends


class Reruns:
    """Every process calls its methods. A rerun leaves the model as its last step has made it."""

    def __init__(self, again: Replay, end: Checkpoint, room: float) -> None:
        """A rerun goes as far as `end`. It saves itself from time to time, if `room` has the bytes for that."""
        self._again, self._trainer, self._model = again, again.trainer, again.trainer.state.model
        self.files, self.last_step = WorkFiles(again.trainer), end["step"]
        kept = again.trainer.context.world.from_leader(again.folder.checkpoint_steps)
        self.checkpoints = [step for step in kept if step <= self.last_step]
        self._verified = {self.last_step: end["checksum"]}  # by step. Each checkpoint is hashed only once.
        self._size = size_of(self._changing())
        self.disk = 2 * self._size if 2 * self._size <= room else 0  # A new file is written beside the old.

    def start_before(self, step: int) -> int:
        """The step of the last checkpoint before that one."""
        if not (kept := [one for one in self.checkpoints if one < step]):
            raise UserError(f"{self._again.folder.path} keeps no checkpoint before step {step:,}. Raise --from-step.")
        return kept[-1]

    def restore(self, step: int) -> None:
        """Give the model the state of that checkpoint."""
        checkpoint, state = self.read(step), self._trainer.state
        state.model.restore(checkpoint, checkpoint["rank_rng"])
        state.take_traits(checkpoint["traits"])

    def read(self, step: int) -> Checkpoint:
        path = self._again.folder.checkpoint(step)
        checkpoint = self._trainer.context.world.together(lambda: read_checkpoint(path, self._verified.get(step)))
        self._verified[step] = checkpoint["checksum"]
        return checkpoint

    def gradient_norm_after(self, start: int) -> float:
        """Of the run's step after that checkpoint, when it is taken again."""
        self.restore(start)
        ((_, outcome),) = self._again.take(range(start + 1, start + 2))
        return outcome.gradient_norm.item()

    def first_step_with(self, ids: Array, from_step: int) -> int:
        """The first that withholding these states from that step on would change."""
        curriculum, plan = self._trainer.context.curriculum, self._trainer.context.plan
        for entries in entries_of(curriculum, np.isin(np.arange(curriculum.states), ids)):
            if len(later := entries[entries >= plan.cursor(from_step - 1)]):
                return min(int(plan.step_of(later[0])), self.last_step)
        return self.last_step

    def take(
        self,
        rerun: Rerun,
        file: Path,
        notes: dict[str, Any] | None = None,
        before: Callable[[int], None] = lambda _: None,
    ) -> Iterator[tuple[int, Outcome]]:
        """Its steps, or those that a killed process has left. It saves itself in `file`, with the caller's `notes`."""
        notes, curriculum = {} if notes is None else notes, self._trainer.context.curriculum
        done, ids = self._resume(rerun, file, notes), rerun.without
        if curriculum.withheld is not None:
            ids = np.union1d(ids, curriculum.withheld)
        without = replace(curriculum, withheld=ids, withheld_from=0) if len(rerun.without) else curriculum
        earlier = range(done + 1, rerun.from_step)
        later = range(max(done + 1, rerun.from_step), self.last_step + 1)
        for steps, data in ((earlier, curriculum), (later, without)):
            for step, outcome in self._again.take(steps, data, before) if steps else ():
                yield step, outcome
                if self.disk and step < self.last_step and self.files.is_due(self._size):
                    random_states = self._model.lane_states.of_all_lanes(self._trainer.context.world)
                    state = {"parts": self._changing(), "random": random_states, "notes": notes}
                    self.files.write(file, {"key": rerun.key, "step": step} | state)
        self.files.remove(file)

    def _resume(self, rerun: Rerun, file: Path, notes: dict[str, Any]) -> int:
        """Return the last step that is done."""
        self.restore(rerun.start)
        if not (saved := self.files.read(file)) or saved["key"] != rerun.key:
            return rerun.start
        frozen = self.read(rerun.start)["model"]
        self._model.restore(saved["parts"] | {"model": frozen | saved["parts"]["model"]}, saved["random"])
        notes.update(saved["notes"])
        return saved["step"]

    def _changing(self) -> ModelParts:
        model, task = self._model, self._model.task
        named = task.named_parameters(remove_duplicate=False)
        constant = {name for name, weight in named if not (weight.requires_grad or model.runs_tasks_code)}
        return model.live() | {"model": {name: one for name, one in stored_state(task).items() if name not in constant}}


def size_of(value: Any) -> int:
    """The bytes of its tensors, whole."""
    return sum(leaf.numel() * leaf.element_size() for _, leaf in leaves(value) if isinstance(leaf, Tensor))
