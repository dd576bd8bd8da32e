"""Takes a run's steps again, with or without some states, on all processes. A rerun carries on after a kill."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from torch import Tensor
from torch.distributed.tensor import DTensor

import cm6
from cm6 import job
from cm6.checks.circumstances import OF_A_FILE
from cm6.data.curriculum import entries_of
from cm6.errors import UserError
from cm6.reruns.folder import WorkFolder
from cm6.reruns.progress import Progress
from cm6.run.replay import Replay
from cm6.run.trainer import Trainer
from cm6.step.train_step import Outcome
from cm6.store.checkpoint import Checkpoint, ModelParts, read_checkpoint
from cm6.store.nested import leaves, quick_hash, with_leaves
from cm6.store.work_file import is_sound, read_work, write_work
from cm6.task import stored_state
from cm6.types import Array

Result = TypeVar("Result")

SAVE_SECONDS, _SAVE_SECONDS_A_GB = 20, 100  # between two saves of unfinished work


@dataclass(frozen=True)
class Rerun:
    start: int  # the step of the checkpoint that it starts from
    without: Array = field(default_factory=lambda: np.empty(0, np.int64))  # sorted ids
    from_step: int = 1  # from which those are withheld
    last: int | None = None  # by default, the step of the run's newest checkpoint

    @property
    def key(self) -> str:
        return quick_hash([self.start, self.without.tolist(), self.from_step, self.last])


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

    def __init__(self, again: Replay, end: Checkpoint, room: float = math.inf) -> None:
        """A rerun goes as far as `end`. It saves itself from time to time, if `room` has the bytes for that."""
        self._again, self._trainer, self._model = again, again.trainer, again.trainer.state.model
        self.files, self.last_step = WorkFiles(again.trainer), end["step"]
        kept = again.trainer.context.world.from_leader(again.folder.checkpoint_steps)
        self.checkpoints = [step for step in kept if step <= self.last_step]
        self._verified = {self.last_step: end["checksum"]}  # by step. Each checkpoint is hashed only once.
        self._size = size_of(self._changing())
        self.disk = 2 * self._size if 2 * self._size <= room else 0  # A new file is written beside the old.
        trainer, here = self._trainer, self._trainer.context.hardware.environment()
        self._norms = end["metrics"]["steps"]["gradient_norm"].tolist()
        self.was_exact = not (end["inexact"] or trainer.corrections(end["begun_by"]))
        self._is_at_home = here | {"cm6": ""} == end["environment"] | {"cm6": ""}
        code = {name: value for name, value in trainer.circumstances.items() if name.startswith(OF_A_FILE)}
        parts = [cm6.__version__, end["identity"], here, code, trainer.context.traits.answer]
        # Of all that a rerun depends on, and the same with the weights that it is compared with.
        self.key_of_any_step = trainer.context.world.from_leader(lambda: quick_hash(parts))
        self.key = quick_hash([self.key_of_any_step, end["checksum"]["model"]])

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

    def repeats_step_after(self, start: int) -> bool:
        """Does the run's step after that checkpoint give the same gradient again?"""
        self.restore(start)
        ((_, outcome),) = self._again.take(range(start + 1, start + 2))
        return bool(outcome.gradient_norm.item() == self._norms[start])

    def is_exact_from(self, start: int) -> bool:
        return self.was_exact and self._is_at_home and self.repeats_step_after(start)

    def without(self, ids: Array, from_step: int, is_exact: bool) -> tuple[Rerun, Rerun | None]:
        """The rerun without those states, and the one to compare it with, unless that is the run itself."""
        if is_exact:
            return Rerun(self.start_before(self._first_step_with(ids, from_step)), ids, from_step), None
        # Rounding alone makes a rerun drift from the run, so the baseline is one that starts where it does.
        return Rerun(start := self.start_before(from_step), ids, from_step), Rerun(start)

    def result(
        self,
        rerun: Rerun,
        asked: Any,
        score: Callable[[], Result],
        folder: WorkFolder,
        name: str,
        progress: Progress,
        doing: str,
    ) -> Result:
        """What `score` makes of the model after that rerun, of which `progress` has been told to expect the steps.

        It is kept among the answers to the question of that `name`, under the rerun and what is `asked` of it.
        """
        path, left = (
            folder.answers / f"{name}-{quick_hash([rerun.key, asked])[:16]}.safetensors",
            self.last_step - rerun.start,
        )
        if (known := self.files.read(path)) is not None:
            progress.skip(left)
            return known["result"]
        for number, (step, _) in enumerate(self.take(rerun, folder.unfinished(name) / "rerun.safetensors")):
            progress.skip(0 if number else step - 1 - rerun.start)
            progress.advance(doing)
        self.files.write(path, {"result": (result := score())})
        return result

    def _first_step_with(self, ids: Array, from_step: int) -> int:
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
        notes, last = {} if notes is None else notes, self.last_step if rerun.last is None else rerun.last
        done = self._resume(rerun, file, notes)
        for step, outcome in self.steps(range(done + 1, last + 1), rerun.without, rerun.from_step, before):
            yield step, outcome
            if self.disk and step < last and self.files.is_due(self._size):
                self.files.write(file, {"key": rerun.key, "step": step, "notes": notes} | self.present_state())
        self.files.remove(file)

    def steps(
        self,
        steps: range,
        without: Array,
        from_step: int = 1,
        before: Callable[[int], None] = lambda _: None,
        midway: Callable[[], None] = lambda: None,
    ) -> Iterator[tuple[int, Outcome]]:
        """Take these from the model's present state, with those states withheld too from that step on."""
        curriculum, since = self._trainer.context.curriculum, self._trainer.context.settings.without_from
        edges = sorted({steps.start, steps.stop, *(edge for edge in (from_step, since) if edge in steps)})
        for span in itertools.starmap(range, itertools.pairwise(edges if steps else ())):
            data = curriculum
            if len(without) and span.start >= from_step:
                own = without[:0] if curriculum.withheld is None or span.start < since else curriculum.withheld
                data = replace(curriculum, withheld=np.union1d(without, own), withheld_from=0)
            yield from self._again.take(span, data, before, midway)

    def present_state(self) -> dict[str, Any]:
        """For a work file. It lacks the weights that never change."""
        return {"parts": self._changing(), "random": self._model.lane_states.of_all_lanes(self._trainer.context.world)}

    def restore_state(self, saved: dict[str, Any]) -> None:
        """The model must have had a checkpoint of the run before."""
        whole = stored_state(self._model.task) | saved["parts"]["model"]
        self._model.restore(saved["parts"] | {"model": whole}, saved["random"])

    def _resume(self, rerun: Rerun, file: Path, notes: dict[str, Any]) -> int:
        """Return the last step that is done."""
        self.restore(rerun.start)
        if not (saved := self.files.read(file)) or saved["key"] != rerun.key:
            return rerun.start
        self.restore_state(saved)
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
