"""Tries a task on a few rows before anything is written, and refuses one that can't be trained exactly."""

import sys

import numpy as np
import torch
from torch import Tensor, nn

from cm6.data.curriculum import Curriculum
from cm6.data.gather import gather
from cm6.errors import UserError
from cm6.store.checkpoint import content_hash
from cm6.task import Task
from cm6.train.hidden_state import complaint, fingerprints
from cm6.train.prefetch import on_device
from cm6.train.randomness import Purpose, drawing_from, seeded_state
from cm6.train.scorer import Scored, Scorer
from cm6.train.tasks import in_users_code

_ROWS = 8


def sample_batch(curriculum: Curriculum, number: int, size: int, device: torch.device) -> dict[str, Tensor]:
    entries = np.arange(number * size, (number + 1) * size) % len(curriculum.schedule)
    return on_device(gather(curriculum, entries).rows, curriculum.manifest.rows, device)


def try_task(
    scorer: Scorer, curriculum: Curriculum, micro_batch: int, seed: int, device: torch.device
) -> tuple[str, ...]:
    """Return its measures: the loss and its metrics.

    Two batches show what it changes, and the second once more what it draws from elsewhere. It learns from neither.
    """
    task, size = scorer.task, min(micro_batch, _ROWS)
    _check_parts(task)
    seen, values = [fingerprints(task, trained_too=True)], []
    for number in (0, 1, 1):
        with drawing_from(seeded_state(seed, (Purpose.TRIAL, number), device), device), in_users_code():
            scored = Scored(scorer(task.augment(sample_batch(curriculum, number, size, device))), size)
        values.append(content_hash(scored.values().cpu()))
        seen.append(fingerprints(task, trained_too=True))
        # A lazy layer learns its sizes from the first batch.
        before = {name: value for name, value in seen[-2].items() if number or "(Lazy" not in name}
        if changed := complaint(before, seen[-1]):
            raise UserError(changed)
    if values[1] != values[2]:
        raise UserError(
            "The task gave other losses for the same batch and random state, so the run could not be exact. "
            "It may have a generator of its own: draw from torch's, NumPy's or Python's global one."
        )
    if not scored.objective(torch.ones(size, device=device), size)[0].requires_grad:
        print("cm6: WARNING: the task's loss had no gradient in a trial. Is it detached?", file=sys.stderr)
    _try_validating(scorer, curriculum, micro_batch, seed, device)
    return scored.measures


def _try_validating(scorer: Scorer, curriculum: Curriculum, micro_batch: int, seed: int, device: torch.device) -> None:
    """On the last batch, which may be a single row. Otherwise a fault in eval mode would show only after hours."""
    rows = curriculum.validation()
    if count := min(map(len, rows.values())):
        size = min(_ROWS, count % micro_batch or micro_batch)
        batch = on_device({name: array[-size:] for name, array in rows.items()}, curriculum.manifest.rows, device)
        state = seeded_state(seed, (Purpose.TRIAL, 0), device)
        with scorer.evaluating(), drawing_from(state, device), in_users_code():
            Scored(scorer(batch), size)


def _check_parts(task: Task) -> None:
    if not any(weight.requires_grad for weight in task.parameters()):
        raise UserError(f"{type(task).__name__} has no parameter to train. Assign its layers to attributes of self.")
    for name, module in task.named_modules():
        table = isinstance(module, nn.Embedding | nn.EmbeddingBag)
        if table and (module.sparse or module.max_norm is not None):
            raise UserError(f"The task's {name} has sparse or max_norm set, which can't be exact. Leave them out.")
    for name, value in task.state_dict().items():
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            raise UserError(f"The task's {name} is no dense tensor, so it can't be stored. Make it a plain buffer.")
