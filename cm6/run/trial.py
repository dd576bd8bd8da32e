"""Rehearses the task's own code before step 1, and undoes it, to refuse a task that could never be resumed."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from cm6.bytecode import names_in_methods
from cm6.checks.hidden_state import Fingerprints, Watch, is_outside, refusal
from cm6.checks.leftovers import unused_hooks
from cm6.checks.loss_form import OTHER_MEAN, SUM
from cm6.checks.preflight import naming_kernels, step_with_one_row
from cm6.checks.undoing import kept_values
from cm6.errors import UserError
from cm6.feed.prefetch import StepInputs
from cm6.run.trainer import Trainer
from cm6.step.backward import BackwardResult
from cm6.step.forward import FORWARD, Loss
from cm6.step.own_step import BackwardPass, Done
from cm6.store.identity import differences
from cm6.store.nested import quick_hash
from cm6.task import overrides
from cm6.types import Scores

_STEPS = 2  # A value may appear in the first step, and the second shows whether it stays.


def rehearse(trainer: Trainer) -> None:
    """Every process calls it. `report` is never rehearsed, since it talks to trackers."""
    context, task = trainer.context, trainer.task
    for warning in context.world.together(lambda: unused_hooks(task)):
        _warn(trainer, warning)
    if context.traits.gives_a_mean:
        with kept_values(task):
            _require_a_mean(trainer, FORWARD, None)
    needs_scores = overrides(task, "score") or overrides(task, "after_validation") or context.settings.monitor != "loss"
    if not (needs_scores or trainer.train_step.update.runs_tasks_code):
        return
    go_back = trainer.state.model.way_back(context.world)
    with kept_values(task), naming_kernels():
        scores = trainer.validator.validate(context.curriculum) if needs_scores else {}
        _require_monitored(trainer, scores)
        if trainer.train_step.update.runs_tasks_code:
            _Steps(trainer, scores).twice(go_back)
            go_back()
        if trainer.optimizers.schedulers.by_name:
            context.world.together(trainer.optimizers.schedulers.refuse_those_for_epochs)
            go_back()
    trainer.watch.restored(trainer.fingerprints())


def _warn(trainer: Trainer, warning: str) -> None:
    if trainer.context.world.leader:
        print(f"cm6: WARNING: {warning}", file=sys.stderr)


def _require_a_mean(trainer: Trainer, name: str, loss: Loss | None) -> None:
    """Of a loss that is one number. That doesn't matter where a lane is a whole batch of the user's."""
    context, plan = trainer.context, trainer.context.plan
    if plan.lanes_of_a_batch == 1 or trainer.task.carried:
        return
    with context.loader.with_waiting_worker() as loader:
        own = replace(context.preflight, loader=loader).form_of_scalar(loss, context.hardware.bf16)
    if (form := context.world.gather(own)[0]) == "sum":
        context.world.refuse(SUM.format(name=name, lanes=plan.lanes_of_a_batch))
    if form:
        _warn(trainer, OTHER_MEAN.format(name=name, lanes=plan.lanes_of_a_batch))


def _require_monitored(trainer: Trainer, scores: Scores) -> None:
    name, known = trainer.context.settings.monitored, {*trainer.state.history, *scores.get("all", ())}
    known = (known | trainer.validator.score_names) - {"states", "gradient_norm"}
    if name not in known:
        trainer.context.world.refuse(
            f"train.monitor names {name!r}, and the task's scores are {', '.join(sorted(known))}."
        )


@dataclass
class _Steps:
    trainer: Trainer
    scores: Scores
    has_gradient: list[bool] = field(default_factory=list)  # for each backward pass of the task's own step
    losses: dict[str, Loss | None] = field(default_factory=dict)  # that it has asked for, by name
    scalars: set[str] = field(default_factory=set)  # those of them that are one number
    has_updated: bool = False

    def twice(self, go_back: Callable[[], None]) -> None:
        """The second time follows a restore, as after a resume, and must end as the first did."""
        trainer, world = self.trainer, self.trainer.context.world
        watch = Watch(trainer.fingerprints(), trainer.optimizers.by_name.values(), trainer.watch.scratch)
        trainer.train_step.checked = self._checked
        first_state, first_values = self._once(watch)
        go_back()
        watch.restored(trainer.fingerprints())
        second_state, second_values = self._once(watch)
        self._refuse_changes(watch.differing(first_values, second_values))
        if any(world.gather(first_state != second_state)):
            world.refuse(
                "Taken twice from the same checkpoint, the task's first steps give different results, so a resume "
                "would not be exact. Look for state that optimize, after_step, after_validation or an optimizer keeps "
                "outside buffers and state_dicts, and for a random generator of their own."
            )
        if len(set(world.gather(first_state))) > 1 and not trainer.context.mixed:
            world.refuse(
                "The processes hold different weights after the task's first steps. Let optimize, after_step, "
                "after_validation and the optimizers do the same on every rank."
            )
        if self.has_gradient and not any(self.has_gradient):
            world.refuse(
                "The task's losses gave no parameter a gradient, so it would learn nothing. Look for detach, no_grad, "
                "item or argmax between the parameters and the loss."
            )
        if overrides(trainer.task, "optimize"):
            self._require_both_operations()
            self._try_other_losses()
            self._try_one_row()
        trainer.train_step.checked = lambda backward: backward
        trainer.watch.scratch |= watch.scratch

    def _once(self, watch: Watch) -> tuple[str, Fingerprints]:
        trainer, context = self.trainer, self.trainer.context
        with trainer.feeder.batches(1, min(_STEPS, context.plan.steps)) as batches:
            for batch in batches:
                trainer.train_step(batch)
                self._note(trainer.train_step.done)
                if overrides(trainer.task, "after_validation"):
                    trainer.react(batch.step * context.validate_every, self.scores)
                now = trainer.fingerprints()
                self._refuse_changes(watch.changed(now, is_outside) if batch.step == 1 else watch.changed(now))
                context.world.together(trainer.require_storable)
        return quick_hash(trainer.state.model.comparable()), now

    def _note(self, done: Done) -> None:
        self.losses |= done.losses
        self.scalars |= {name for name, first in done.firsts.items() if not all(one.is_by_row for one in first.lanes)}
        self.has_updated |= bool(done.norms)

    def _require_both_operations(self) -> None:
        """One that the first steps haven't called may come later, if the code names it."""
        named = names_in_methods([self.trainer.task], ["optimize"])
        steps_itself = {"step", "add_", "sub_", "copy_", "data", "no_grad"} & named
        lacks = {"backward": not self.losses, "update": not (self.has_updated or steps_itself)}
        if missing := [name for name, is_lacking in lacks.items() if is_lacking and name not in named]:
            self.trainer.context.world.refuse(
                f"The task's optimize never calls step.{missing[0]}, so it would learn nothing. Add that call."
            )

    def _try_other_losses(self) -> None:
        context = self.trainer.context
        scalars = set().union(*context.world.gather(self.scalars))
        for name, loss in self.losses.items():
            if loss:
                context.world.together(partial(context.preflight.try_another_loss, loss))
            if loss and name in scalars:
                _require_a_mean(self.trainer, name, loss)

    def _refuse_changes(self, own: list[str]) -> None:
        if changed := next(filter(None, self.trainer.context.world.gather(own)), None):
            self.trainer.context.world.refuse(refusal(changed))

    def _checked(self, backward: BackwardPass) -> BackwardPass:
        runner = self.trainer.context.runner

        def checked(batch: StepInputs) -> BackwardResult:
            before, result = runner.checksums(), backward(batch)
            if changed := list(differences(before, runner.checksums())):
                raise UserError(
                    f"A loss that step.backward calls changes the task's {changed[0]}. It runs once for each lane, so "
                    "make that change in optimize itself."
                )
            self.has_gradient.append(any(weight.grad is not None for weight in runner.parameters()))
            return result

        return checked

    def _try_one_row(self) -> None:
        context = self.trainer.context
        with step_with_one_row(context.curriculum, context.plan) as step:
            if step:
                with self.trainer.feeder.batches(step, step) as batches:
                    self.trainer.train_step(next(batches))
