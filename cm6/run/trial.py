"""Rehearses the task's own code before step 1, and undoes it, to refuse a task that could never be resumed."""

from collections.abc import Callable
from dataclasses import dataclass, field

from cm6.checks.hidden_state import Fingerprints, Watch, is_outside, refusal
from cm6.checks.preflight import naming_kernels, step_with_one_row
from cm6.checks.undoing import kept_values
from cm6.errors import UserError
from cm6.feed.prefetch import StepInputs
from cm6.run.trainer import Trainer
from cm6.step.backward import BackwardResult
from cm6.step.own_step import BackwardPass
from cm6.store.dashboard import Scores
from cm6.store.identity import differences
from cm6.store.nested import quick_hash
from cm6.task import overrides

_STEPS = 2  # A value may appear in the first step, and the second shows whether it stays.


def rehearse(trainer: Trainer) -> None:
    """Every process calls it. `report` is never rehearsed, since it talks to trackers."""
    context, task = trainer.context, trainer.task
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
            self._try_one_row()
        trainer.train_step.checked = lambda backward: backward
        trainer.watch.scratch |= watch.scratch

    def _once(self, watch: Watch) -> tuple[str, Fingerprints]:
        trainer, context = self.trainer, self.trainer.context
        with trainer.feeder.batches(1, min(_STEPS, context.plan.steps)) as batches:
            for batch in batches:
                trainer.train_step(batch)
                if overrides(trainer.task, "after_validation"):
                    trainer.react(batch.step * context.validate_every, self.scores)
                now = trainer.fingerprints()
                self._refuse_changes(watch.changed(now, is_outside) if batch.step == 1 else watch.changed(now))
                context.world.together(trainer.require_storable)
        return quick_hash(trainer.state.model.comparable()), now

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
