"""A built-in model with trained weights, for the commands that play, sample and score."""

import torch

from cm6 import builtin
from cm6.errors import UserError
from cm6.nn.model import Model
from cm6.store.weights import Weights
from cm6.task import Task
from cm6.train.tasks import trained_task


def trained_built_in(weights: Weights, loops: int | None = None) -> Task:
    """`loops` is a smaller budget for a looped model."""
    if (kind := weights.identity["model"]["kind"]) not in builtin.TASKS:
        raise UserError(f"This command is for the built-in models, not {kind!r}. In Python, use cm6.Run(...).model.")
    model = trained_task(weights)
    if loops is not None:
        if not isinstance(model, Model) or model.trunk.modulation is None:
            raise UserError("--loops is for a model that was trained with model.loops, and this one was not.")
        if not 1 <= loops <= model.trunk.modulation.loops:
            raise UserError(f"--loops must be from 1 to {model.trunk.modulation.loops}, this model's model.loops.")
        model.trunk.budget = loops
    return model.requires_grad_(False)


def trained_model(weights: Weights, loops: int | None = None) -> Model:
    """One of those that can make a decision."""
    if not isinstance(model := trained_built_in(weights, loops), Model):
        raise UserError("This command is for model.kind board or causal. For text, try `cm6 sample`.")
    return model


def chosen_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise UserError("--device is cuda, but torch sees no GPU. Ask for one, or use --device cpu.")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")
