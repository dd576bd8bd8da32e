"""A built-in model with trained weights, for the commands that play, sample and score."""

from cm6 import builtin
from cm6.errors import UserError
from cm6.nn.model import Model
from cm6.store.weights import Weights
from cm6.train.tasks import trained_task


def trained_model(weights: Weights, loops: int | None = None) -> Model:
    """`loops` is a smaller budget for a looped model."""
    if (kind := weights.identity["model"]["kind"]) not in builtin.TASKS:
        raise UserError(f"This command is for the built-in models, not {kind!r}. In Python, use cm6.Run(...).model.")
    model = trained_task(weights)
    assert isinstance(model, Model)
    if loops is not None:
        if model.trunk.modulation is None:
            raise UserError("--loops is for a model that was trained with model.loops, and this one was not.")
        if not 1 <= loops <= model.trunk.modulation.loops:
            raise UserError(f"--loops must be from 1 to {model.trunk.modulation.loops}, this model's model.loops.")
        model.trunk.budget = loops
    return model.requires_grad_(False)
