"""Finds what a port to cm6 has left behind: code that would be ignored in silence, or that would act twice."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager

from cm6.bytecode import methods_of, names_in_methods
from cm6.errors import UserError
from cm6.task import Task, overrides

_OF_LIGHTNING = {
    "on_train_batch_end": "after_step",
    "on_train_epoch_start": "after_validation",
    "on_train_epoch_end": "after_validation",
    "on_validation_epoch_end": "score or after_validation",
    "on_after_batch_transfer": "augment",
    "on_before_optimizer_step": "optimize",
}


def unused_hooks(task: Task) -> list[str]:
    """A warning for each of Lightning's. To ignore its optimizers would train another model, so that is refused."""
    methods = dict(methods_of([task]))
    called = names_in_methods([task], set(vars(Task)) | {"train"})
    configure = methods.get("configure_optimizers")
    if configure and not overrides(task, "optimizers") and len(inspect.signature(configure).parameters) == 1:
        raise UserError("cm6 never calls configure_optimizers(self). Rename it to optimizers(self, settings).")
    unused = (name for name in _OF_LIGHTNING if name in methods and name not in called)
    return [f"cm6 never calls the task's {name}. Move its code to {_OF_LIGHTNING[name]}." for name in unused]


@contextmanager
def refusing_backward(task: Task) -> Iterator[None]:
    """Round a loss. A gradient that it leaves behind would be added to the step's."""
    without = [weight for weight in task.parameters() if weight.grad is None]
    yield
    if any(weight.grad is not None for weight in without):
        raise UserError(
            "The task's loss calls backward itself, and cm6 would add that gradient to its own. Leave the call out. "
            "For a gradient that the loss needs, as for an adversarial example, use torch.autograd.grad."
        )
