"""The second operation of a step: clip the gradient and step the optimizers. The task's hooks follow it."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from cm6.config.settings import PlannedSettings, TrainSettings
from cm6.data.plan import Plan
from cm6.distributed.guard import refusing_collectives
from cm6.errors import UserError
from cm6.hardware.randomness import Purpose, drawing_from, seeded_state
from cm6.step.forward import TaskRunner
from cm6.step.optim.clipping import clip_gradients
from cm6.step.optim.lr_schedule import Phases
from cm6.step.optim.muon import BatchedMuon, Compiler
from cm6.step.optim.optimizer_set import OptimizerSet, weights_of
from cm6.task import HOOKS, overrides
from cm6.users_code import in_users_code


class Update:
    def __init__(
        self, runner: TaskRunner, settings: PlannedSettings, plan: Plan, bf16: bool, compiler: Compiler | None = None
    ) -> None:
        self._runner, self._settings, self._shards_in = runner, settings, runner.shards_in
        self.settings: TrainSettings = settings  # of the latest step
        self._phases = Phases(settings, plan)
        self.optimizers = OptimizerSet(runner.task, settings, plan, bf16, compiler)
        self.runs_tasks_code = self.optimizers.own or any(overrides(runner.task, hook) for hook in HOOKS)

    def set_rates(self, step: int) -> None:
        """And the other settings that hold at that step."""
        if self._settings.changes:
            self.settings = self._phases.settings(step)
            self.optimizers.change(self.settings, self._settings.changed_by(step))
        self.optimizers.set_rates(self._phases.lr_scale(step))

    def apply(self, chosen: Collection[Optimizer] = (), unused: Sequence[nn.Parameter] = ()) -> Tensor:
        """Step those optimizers, or all, and return the gradient's norm before clipping.

        The `unused` come with a gradient of zeros, and don't move.
        """
        own, optimizers = self.optimizers.own, self._checked(chosen)
        weights = weights_of(chosen) if chosen else self.optimizers.parameters
        muon = next((one for one in optimizers if isinstance(one, BatchedMuon)), None)
        gradients = [one.grad for one in weights if one.grad is not None and not (muon and muon.holds(one))]
        if muon:  # It clips as a part of its own step, which is one compiled function.
            norm = muon.step(gradients, unused)
        else:
            norm = clip_gradients(gradients, self.settings.clip_norm, self._shards_in)
        for weight in unused:
            weight.grad = None
        with self._under_the_rules() if own else nullcontext():
            for optimizer in optimizers:
                if optimizer is not muon:
                    optimizer.step()
        return norm

    def _checked(self, chosen: Collection[Optimizer]) -> Collection[Optimizer]:
        known = self.optimizers.by_name.values()
        if any(one not in known for one in chosen):
            raise UserError("step.update takes optimizers from step.optimizers, as in step.update(first, second).")
        if self.optimizers.own and any(isinstance(one, LBFGS) for one in chosen or known):
            raise UserError(
                "LBFGS computes the loss several times in a step. Give the task a method optimize(self, step) that "
                "calls step.optimizers.step(step.backward)."
            )
        return chosen or known

    @contextmanager
    def seeded(self, purpose: Purpose, step: int) -> Iterator[None]:
        """Round the task's code, which then draws the same random numbers on every process."""
        state = seeded_state(self._settings.seed, (purpose, step), self._runner.device)
        with drawing_from(state, self._runner.device), in_users_code():
            yield

    @contextmanager
    def _under_the_rules(self) -> Iterator[None]:
        """The task's code may not talk to the other processes, nor take a shard for a whole weight."""
        with refusing_collectives(alone=True), self._runner.rules():
            yield

    def end_step(self, step: int) -> None:
        """Within `seeded`, for a task that has code of its own."""
        with self._under_the_rules():
            self.optimizers.schedulers.end_step(step)
            with torch.no_grad():
                self._runner.task.after_step(step)
        self.optimizers.follow_the_task(self._phases.lr_scale(step))

    def after_validation(self, step: int, scores: dict[str, float]) -> None:
        """The task finds each group at its peak rate, so that what it sets is the new peak."""
        self.optimizers.set_rates(1)
        with self.seeded(Purpose.AFTER_VALIDATION, step), self._under_the_rules(), torch.no_grad():
            try:
                self._runner.task.after_validation(step, scores)
            except KeyError as error:
                error.add_note(f"The scores are {', '.join(scores)}.")
                raise
        self.optimizers.follow_the_task(1)
        self.set_rates(step)
