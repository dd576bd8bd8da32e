"""The second operation of a step: clip the gradient, step the optimizers, and call the task's `after_step`."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from cm6.config.settings import PlannedSettings
from cm6.distributed.guard import refusing_collectives
from cm6.hardware.randomness import Purpose, drawing_from, seeded_state
from cm6.step.clipping import clip_gradients
from cm6.step.forward import TaskRunner
from cm6.step.lr_schedule import lr_scale
from cm6.step.muon import BatchedMuon, Compiler
from cm6.step.optimizers import OptimizerSet
from cm6.task import overrides
from cm6.users_code import in_users_code


class Update:
    def __init__(
        self, runner: TaskRunner, settings: PlannedSettings, bf16: bool, compiler: Compiler | None = None
    ) -> None:
        self._runner, self._settings = runner, settings
        self._shards_in = runner.shards_in
        self.optimizers = OptimizerSet(runner.task, settings, bf16, compiler)
        self.runs_tasks_code = self.optimizers.own or overrides(runner.task, "after_step")
        muon = self.optimizers.by_name.get("muon")
        self._batched_muon = muon if isinstance(muon, BatchedMuon) else None
        groups = self._batched_muon.param_groups if self._batched_muon else ()
        in_batched_muon = {weight for group in groups for weight in group["params"]}
        self._other_weights = [weight for weight in self.optimizers.parameters if weight not in in_batched_muon]

    def __call__(self, step: int, unused: Sequence[nn.Parameter] = ()) -> Tensor:
        """Return the gradient's norm before clipping. The `unused` come with a gradient of zeros, and don't move."""
        self.set_rates(step)
        gradients = [weight.grad for weight in self._other_weights if weight.grad is not None]
        if self._batched_muon:  # It clips as a part of its own step, which is one compiled function.
            norm = self._batched_muon.step(gradients, unused)
        else:
            norm = clip_gradients(gradients, self._settings.clip_norm, self._shards_in)
        for weight in unused:
            weight.grad = None
        if self.runs_tasks_code:
            self._step_with_tasks_code(step)
        else:
            self.optimizers.step(but=self._batched_muon)
        if self._shards_in:
            self._runner.zero_grad()  # A checkpoint's copy or a validation can use the room.
        return norm

    def set_rates(self, step: int) -> None:
        self.optimizers.set_rates(self._lr_scale(step))

    def _lr_scale(self, step: int) -> float:
        return lr_scale(step, self._settings.steps, self._settings)

    def _step_with_tasks_code(self, step: int) -> None:
        """That code draws the same random numbers on every process, and may not talk to the others."""
        runner, own = self._runner, self.optimizers.own
        state = seeded_state(self._settings.seed, (Purpose.UPDATE, step), runner.device)
        with drawing_from(state, runner.device), in_users_code():
            with refusing_collectives(but=None if own else self._shards_in), runner.rules() if own else nullcontext():
                self.optimizers.step(but=self._batched_muon)
            with refusing_collectives(), torch.no_grad(), runner.rules():
                runner.task.after_step(step)
        self.optimizers.require_rates(self._lr_scale(step))
