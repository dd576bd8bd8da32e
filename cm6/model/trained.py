"""A trained model, for the commands that score, play, sample and export."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch

from cm6.config.loading import load_config
from cm6.data.curriculum import Curriculum
from cm6.errors import UserError, whole
from cm6.hardware.flags import WITHOUT_A_COMPILER, set_flags
from cm6.hardware.gpus import choose_device
from cm6.model.building import build_task, load_tensors, reloaded_sha256
from cm6.model.importing import permitted_task
from cm6.model.objects import load_objects, move_objects, objects_of
from cm6.model.references import move_task
from cm6.store.folder import RunFolder, home_of
from cm6.store.lineage import past_of
from cm6.store.record import find_curriculum
from cm6.store.weights import Weights, load_weights
from cm6.task import Task


@dataclass(frozen=True)
class Trained:
    """A model put to use, by the commands that score, play, sample and export."""

    model: Path  # a run, a checkpoint or an export
    task: type[Task] | str | None = None
    trust_code: bool = False
    device: str = "cpu"
    loops: int | None = None  # a smaller budget for a looped model
    data: Path | None = None  # its curriculum, if that has moved
    given: Weights | None = None  # in place of those that `model` holds

    @cached_property
    def weights(self) -> Weights:
        return self.given or load_weights(self.model)

    @cached_property
    def curriculum(self) -> Curriculum:
        return find_curriculum(self.model, self.weights.identity, self.data)

    @cached_property
    def place(self) -> torch.device:
        return choose_device(self.device)

    def built(self) -> Task:
        """In eval mode and for fp32, on the device."""
        model, config = self.weights.config.model, RunFolder(home_of(self.model)).config
        kind = load_config(config).model.kind if config.is_file() and not model.built_in else model.kind
        chosen = permitted_task(kind, self.task, self.trust_code)
        if base_sha256 := self.weights.identity.get("loaded", {}).get("reloaded_sha256"):
            model = model.model_copy(update={"options": model.options | self.weights.base})
        task = build_task(model, self.weights.rows, self.weights.config.train.seed, chosen)
        if reloaded_sha256(task) != base_sha256:
            found = self.weights.base.get("name", "a model whose name only its run records")
            raise UserError(f"{self.model} lacks the frozen weights that it was trained on, and {found} has others.")
        load_tensors(task, self.weights.tensors)
        task.set_precision(bf16=False)
        if self.loops is not None:
            if not (most := getattr(model, "loops", None)):
                raise UserError("--loops is for a model that was trained with model.loops, and this one was not.")
            task.get_submodule("trunk").budget = whole("--loops", self.loops, most, least=1)  # type: ignore[assignment]
        if self.place.type == "cuda":
            set_flags(WITHOUT_A_COMPILER)
        move_task(task.eval(), self.place)
        self._load_objects(task)
        return task

    def _load_objects(self, task: Task) -> None:
        """Not those that `Task.optimizers` makes, since that isn't called here."""
        if not (objects := objects_of(task)):
            return
        if (saved := self.weights.objects) is None:
            raise UserError(
                f"The task's {min(objects)} was saved in the checkpoint of step {self.weights.step:,}, which "
                f"{self.model} no longer has. Restore it from a copy."
            )
        move_objects(objects, self.place)
        load_objects(objects, {name: state for name, state in saved.items() if name in objects}, self.place)

    def at_each_checkpoint(self) -> Iterator[Self]:
        if not (run := RunFolder(self.model)).status.exists():
            raise UserError(f"--every-checkpoint needs a run's folder, and {self.model} is not one.")
        earlier = (step for step in run.checkpoint_steps() if step < self.weights.step)
        yield from (replace(self, model=run.checkpoint(step)) for step in earlier)
        yield self

    def about(self) -> dict[str, Any]:
        """What a report of its scores begins with."""
        weights = self.weights
        which = {"path": str(self.model), "step": weights.step, "final_state_sha256": weights.sha256}
        return which | past_of(self.model, weights.identity)
