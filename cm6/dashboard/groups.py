"""The groupings that a user gives `cm6.fit`, such as each sample's class or source."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from cm6.data.curriculum import MOST_GROUPS, Grouping
from cm6.errors import UserError

_OTHERS = "all others"


def users_groupings(group_by: Mapping[str, Any] | None, samples: int, taken: Mapping[str, Any]) -> dict[str, Grouping]:
    """`taken` has the names of the data's own groupings."""
    if not isinstance(group_by, Mapping | None):
        raise UserError('group_by must be a dict with a name for the labels, as in group_by={"class": labels}.')
    for name in group_by or ():
        if not re.fullmatch(r"\w{1,50}", str(name)) or name in {*taken, "seen", "training", "validation"}:
            raise UserError(f"group_by can't have the name {name!r}. Give one word that the dashboard doesn't use yet.")
    return {str(name): _grouping(name, labels, samples) for name, labels in (group_by or {}).items()}


def _grouping(name: str, labels: Any, samples: int) -> Grouping:
    """If there are too many labels for a chart, the rarest become one group."""
    array = np.asarray(labels.cpu() if hasattr(labels, "cpu") else labels)
    if array.shape != (samples,):
        raise UserError(
            f"group_by needs one {name} for each of the {samples:,} training samples, and has the shape {array.shape}. "
            "For a Subset, give the labels at its indices."
        )
    values, which, counts = np.unique(array.astype(str) if array.dtype == object else array, False, True, True)
    kept = np.sort(np.argsort(-counts, kind="stable")[: MOST_GROUPS - (len(values) > MOST_GROUPS)])
    places = np.full(len(values), len(kept), np.uint8)
    places[kept] = np.arange(len(kept))
    names = [*map(str, values[kept].tolist()), *[_OTHERS] * (len(kept) < len(values))]
    return Grouping(tuple(names), places[which].take)
