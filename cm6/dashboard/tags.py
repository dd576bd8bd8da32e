"""The scalars that programs read and that `Task.report` gets, each with its description."""

import re
from collections.abc import Mapping

import numpy as np

from cm6.data.curriculum import Curriculum, Grouping, group_flags
from cm6.data.plan import WITHHELD
from cm6.store.ledger import Ledger
from cm6.store.losses import Exposures
from cm6.types import Array, Scalars, Scores

_FEW_TIMES = 3  # Up to this many showings, each count of them has a line even where no state has it.
_MOST_LINES = 256  # for passes, and for counts of showings

_SINCE = "since the last report"
_COUNTS = {
    "unique_states": "The number of different samples that have been trained on",
    "decision_exposures": "The number of samples that have been trained on, counting repeats",
    "prediction_targets": "The number of targets, such as tokens, that have been trained on, counting repeats",
}
# The first pattern that fits a tag describes it. Its groups fill the gaps.
_DESCRIPTIONS = {
    "train/gradient_norm": f"The norm of the gradient before clipping, as a mean over the steps {_SINCE}.",
    "train/.*learning_rate": "The learning rate of the optimizer's first parameter group, in the latest step.",
    "train/(.*)": f"The mean {{}} of the training samples {_SINCE}, before the model learned from them.",
    "validation/(.*)": "A score of the validation set, or of a part of it: {}.",
    "probe/(.*)": "A score of a fixed set of training samples, which shows whether the model keeps them: {}.",
    "exposure/cursor": "How many places of the schedule the run has gone through, counting excluded samples.",
    "exposure/withheld_entries": "How many places of the schedule have been skipped, for `train.without`.",
    **{f"exposure/{name}(?:_seen)?": f"{text}." for name, text in _COUNTS.items()},
    "exposure/(.*)": f"{_COUNTS['decision_exposures']}, in the group {{}}.",
    **{f"cell_{name}/(.*)": f"{text}, among these: {{}}." for name, text in _COUNTS.items()},
    r"seen/(\d+)_times": "The number of samples that have been trained on exactly {} time(s) so far.",
    "schedule/(.*)_share": f"The share of {{}} among the training samples {_SINCE}.",
    "speed/rows_per_second": f"Samples a second {_SINCE}, on all processes, with validations and saves in the time.",
    "speed/data_wait_share": "The share of the time spent waiting for a batch. If it is high, raise `run.workers`.",
    "speed/mfu": "Model FLOPs utilization: the share of the GPUs' peak arithmetic that training uses.",
    "speed/checkpoint_stall_seconds": "How long training stood still for a checkpoint.",
    "speed/checkpoint_write_seconds": "How long a checkpoint took to write, in the background.",
    "([^/]*)/(.*)": f"The mean {{}} of the training samples {_SINCE}, in the group {{}}.",
}


def describe(tag: str, cell_names: Mapping[str, str] = {}) -> str:
    """In Markdown, in which a user's names stay text."""
    match, text = next((found, text) for key, text in _DESCRIPTIONS.items() if (found := re.fullmatch(key, tag, re.S)))
    return text.format(*(as_code(cell_names.get(name) or name) for name in match.groups()))


def as_code(name: str) -> str:
    return "`" + re.sub(r"[`\s]+", " ", name) + "`"


def ledger_scalars(ledger: Ledger) -> Scalars:
    scalars: Scalars = {f"exposure/{name}": value for name, value in ledger.totals().items()}
    by_times = enumerate(ledger.states_by_times_seen[:_MOST_LINES].tolist())
    scalars |= {f"seen/{times}_times": states for times, states in by_times if states or times <= _FEW_TIMES}
    for cell, counts in (cell for cells in ledger.breakdowns() if "all" not in cells for cell in cells.items()):
        scalars |= {f"cell_{name}/{cell}": value for name, value in counts.items()}
    return scalars


def fed_part(exposures: Exposures, curriculum: Curriculum) -> tuple[Array, Array, Array]:
    """Flags for the entries that weren't withheld, with the id and the showing of each of those."""
    fed = exposures.ids != WITHHELD
    showings = curriculum.schedule["ordinal"][exposures.start : exposures.start + len(fed)]
    return fed, exposures.ids[fed], showings[fed]


def slice_scalars(
    exposures: Exposures, curriculum: Curriculum, in_focus: Array | None, users_groupings: Mapping[str, Grouping]
) -> Scalars:
    """A slice with no exposure since the last report has no point."""
    fed, ids, showings = fed_part(exposures, curriculum)
    if not len(ids):
        return {}
    focus, passes = curriculum.leaves()[0][1].focus, curriculum.passes_of(ids, showings)
    scalars = {} if in_focus is None else {f"schedule/{focus}_share": float(in_focus[ids].mean())}
    by_pass = {} if passes is None else {f"pass_{n}": passes == n for n in np.unique(passes[passes < _MOST_LINES])}
    found = exposures.rows[fed]
    for name, rows in (curriculum.slices(ids, showings) | by_pass | group_flags(users_groupings, ids)).items():
        if (known := found[rows].known()).counted.any():
            scalars |= {f"{measure}/{name}": mean for measure, mean in known.means().items()}
    return scalars


def score_scalars(group: str, scores: Scores) -> Scalars:
    return {
        f"{group}/{name}" + ("" if part == "all" else f"_{part}"): value
        for part, score in scores.items()
        for name, value in score.items()
        if name != "states"
    }
