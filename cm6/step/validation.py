"""Loss and accuracy on the validation set, with the same bytes on any number of processes."""

import numpy as np
import torch

from cm6.curriculum.folder import Curriculum
from cm6.feed.prefetch import host_tensor
from cm6.rows import SOURCES
from cm6.step.learner import Learner
from cm6.step.team import Team

Scores = dict[str, dict[str, float]]  # states, loss and accuracy, for each part of the set that has any states


def validate(learner: Learner, curriculum: Curriculum, team: Team) -> Scores:
    """The batches are fixed and only dealt out, and their results are put back in order before any sum."""
    size, device = learner.settings.micro_batch, learner.device
    starts = range(0, len(curriculum.val_y), size)
    if not starts:
        return {}
    results = []
    learner.scorer.eval()
    with torch.no_grad():
        for start in starts[team.rank :: team.size]:
            rows = (array[start : start + size] for array in (curriculum.val_x, curriculum.val_y))
            x, y = (host_tensor(slots, torch.int32, device).to(device, non_blocking=True) for slots in rows)
            loss_BY, correct_B = learner.scorer(x, y)
            results.append(torch.stack([loss_BY.mean(1), correct_B]))
    learner.scorer.train()
    by_rank = team.gather([result.cpu().numpy() for result in results])
    in_order = [by_rank[index % team.size][index // team.size] for index in range(len(starts))]
    loss, correct = np.concatenate(in_order, axis=1, dtype=np.float64)

    parts = {"all": np.ones(len(loss), bool), "unseen_boards": curriculum.val_unseen}
    parts |= {f"source{source}": curriculum.val_source == source for source in range(SOURCES)}
    return {
        name: {"states": int(part.sum()), "loss": float(loss[part].mean()), "accuracy": float(correct[part].mean())}
        for name, part in parts.items()
        if part.any()
    }
