"""Tries the task on a few rows in fp32, to choose how blame will run its steps."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cm6.blame.walk.logits import Logits, is_sum_of_cross_entropies
from cm6.blame.walk.precision import in_fp32
from cm6.config.settings import PlannedSettings
from cm6.data.gather import first_fed, gather
from cm6.feed.batches import moved
from cm6.hardware.randomness import Purpose, drawing_from, seeded_state
from cm6.run.trainer import Trainer
from cm6.step.forward import TrainingForward

MOST_LOGIT_BYTES = 2e9  # of a step. They are held from one pass to the next.
MOST_LANE_BYTES = 5e8  # of the activations of a lane that isn't divided

_ROWS = 8


@dataclass(frozen=True)
class Trial:
    batch: Any
    rows: int
    knows_logits: bool  # Does the loss allow the Gauss-Newton product?
    settings: PlannedSettings  # the run's, but that its lanes may be divided


def try_task(trainer: Trainer) -> Trial:
    """Every process calls it. The model must have the run's weights."""
    context, runner = trainer.context, trainer.context.runner
    entries = first_fed(context.curriculum, min(_ROWS, context.settings.micro_batch))
    batch, rows = context.loader.batch(gather(context.curriculum, entries).rows), len(entries)
    logits, sizes = Logits(), list[int]()

    def objective(occasion: AbstractContextManager[object]) -> Tensor:
        state = seeded_state(context.settings.seed, (Purpose.TRIAL, 0), runner.device)
        with trainer.state.model.buffers.kept(), drawing_from(state, runner.device), runner.outside_a_step(), occasion:
            return TrainingForward(runner)(moved(batch, runner.device), rows).objective

    def count(saved: Tensor) -> Tensor | None:
        """No backward pass follows, but a user's task may take a gradient of its own."""
        is_activation = saved.grad_fn and not hasattr(saved.grad_fn.next_functions[0][0], "variable")
        sizes.append(saved.nbytes if is_activation else 0)
        return None if context.built_in else saved.detach()

    with in_fp32(runner):
        with torch.no_grad():
            runner.with_autograd_if_need_be(lambda: objective(logits.keeping()))
        logit_bytes = logits.bytes / rows * context.plan.step_size
        with torch.autograd.graph.saved_tensors_hooks(count, torch.as_tensor):
            is_linear = is_sum_of_cross_entropies(objective(logits.comparing()))
    is_large = sum(sizes) / rows * context.settings.micro_batch > MOST_LANE_BYTES
    settings = _with_finer_lanes(trainer) if is_large and context.hardware.bf16 else context.settings
    return Trial(batch, rows, is_linear and logit_bytes <= MOST_LOGIT_BYTES, settings)


def _with_finer_lanes(trainer: Trainer) -> PlannedSettings:
    """In fp32, a lane of a bf16 run takes twice the memory. It can be divided unless its rows affect each other."""
    settings, size = trainer.context.settings, trainer.context.settings.micro_batch
    if settings.changes or (trainer.state.rows_interact and not trainer.context.built_in):
        return settings
    parts = next((parts for parts in range(2, size + 1) if size % parts == 0), 1)
    return settings.model_copy(update={"lanes": settings.lanes * parts, "micro_batch": size // parts})
