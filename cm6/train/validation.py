"""Scores the model without training it: on the validation set, and on a fixed probe of theory states."""

import numpy as np
import torch

from cm6.chess.rows import BOOK, EXACT, KINDS, SOURCES, Array, set_targets
from cm6.data.folder import Curriculum
from cm6.data.places import theory_sample
from cm6.train.learner import Learner
from cm6.train.prefetch import host_tensor
from cm6.train.team import Team

Scores = dict[str, dict[str, float]]  # states, loss and accuracy, for each part of the set that has any states

_PROBED_STATES = 512  # of each kind


def validate(learner: Learner, curriculum: Curriculum, team: Team) -> Scores:
    loss, correct = _score_rows(learner, curriculum.val_x, curriculum.val_y, team)
    parts = {"all": np.ones(len(loss), bool), "unseen_boards": curriculum.val_unseen}
    if curriculum.val_source.any():  # Ready-made rows and token windows have no sources here.
        parts |= {f"source{source}": curriculum.val_source == source for source in range(SOURCES)}
    return {name: _score(loss[part], correct[part]) for name, part in parts.items() if part.any()}


def probe(learner: Learner, curriculum: Curriculum, team: Team) -> Scores:
    """Any tie is right, so the loss is that of all of a state's ties together."""
    scores = {}
    for kind in (BOOK, EXACT):
        if len(ids := theory_sample(curriculum, kind, _PROBED_STATES)):
            ties = [curriculum.ties_of(state) for state in ids]
            counts = np.array(list(map(len, ties)))
            x, y, starts = curriculum.x[ids].repeat(counts, axis=0), np.concatenate(ties), np.cumsum(counts) - counts
            set_targets(x, y)
            loss, correct = _score_rows(learner, x, y, team)
            together = -np.logaddexp.reduceat(-y.shape[1] * loss, starts) / y.shape[1]
            scores[KINDS[kind]] = _score(together, np.maximum.reduceat(correct, starts))
    return scores


def _score(loss: Array, correct: Array) -> dict[str, float]:
    return {"states": len(loss), "loss": float(loss.mean()), "accuracy": float(correct.mean())}


def _score_rows(learner: Learner, x: Array, y: Array, team: Team) -> Array:
    """Each row's loss and whether it is right, with the same bytes on any number of processes.

    The batches are fixed and only dealt out, and their results are put back in order before any sum.
    """
    size, device = learner.settings.micro_batch, learner.device
    starts = range(0, len(y), size)
    results = []
    learner.scorer.eval()
    with torch.no_grad():
        for start in starts[team.rank :: team.size]:
            rows = (host_tensor(slots[start : start + size], torch.int32, device) for slots in (x, y))
            loss_BY, correct_B, _ = learner.scorer(*(slots.to(device, non_blocking=True) for slots in rows))
            results.append(torch.stack([loss_BY.mean(1), correct_B]))
    learner.scorer.train()
    by_rank = team.gather([result.cpu().numpy() for result in results])
    in_order = [by_rank[index % team.size][index // team.size] for index in range(len(starts))]
    return np.concatenate([np.zeros((2, 0)), *in_order], axis=1)
