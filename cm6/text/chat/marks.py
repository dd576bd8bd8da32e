"""The fields with which a record, a turn or a part of a turn says whether it is to be trained."""

import math
from contextlib import suppress
from typing import Any

from cm6.text.chat.values import is_blank
from cm6.text.notes import Note

_WEIGHTS = ("weight", "loss_weight", "loss_scale", "sample_weight", "loss_mask")
_TRAIN_IF = ("train", "training", "trainable", "should_train", "loss", "compute_loss", "label", "kto_tag", "desirable")
EXCLUSIONS = ("skip", "ignore", "exclude")  # False here asks for nothing.
_SKIP_IF = ("masked", "no_loss", *EXCLUSIONS)
_EITHER_WAY = ("mask",)  # Trainers disagree on what true means.
MARKS = frozenset((*_WEIGHTS, *_TRAIN_IF, *_SKIP_IF, *_EITHER_WAY))

_WORDS = {"true": True, "false": False, "yes": True, "no": False}
_TRUTH_VALUES = ("true", "false")


def marks_in(fields: dict[str, Any], notes: set[Note]) -> dict[str, bool]:
    """For each clear mark, whether it says to train. The others are noted."""
    found = {}
    for name, value in fields.items():
        if name.lower() in MARKS and not is_blank(value):
            if (verdict := _says_train(name.lower(), value)) is None:
                notes.add(Note("unclear_mark", name))
            else:
                found[name] = verdict
    return found


def _says_train(name: str, value: Any) -> bool | None:
    """A label such as 0 or `no` is more often a class than a verdict, and cm6 has no weight between 0 and 1.

    >>> [_says_train("weight", value) for value in ("0", -1, 1.0, " FALSE", 0.5, "n/a")]
    [False, False, True, False, None, None]
    >>> [_says_train("label", value) for value in (False, "true", 0, "no")], _says_train("masked", True)
    ([False, True, None, None], False)
    """
    word = str(value).strip().lower()
    if name in _EITHER_WAY or (name == "label" and word not in _TRUTH_VALUES):
        return None
    number = float(_WORDS.get(word, math.nan))
    with suppress(ValueError):
        number = float(word)
    if not (number <= 0 or number == 1):
        return None
    return (number == 1) != (name in _SKIP_IF)
