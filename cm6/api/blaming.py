"""The question that blame takes of any task: a loss on some rows."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from cm6.api.evaluation import rows_to_score
from cm6.blame.targets import Samples, Target, of_rows
from cm6.errors import UserError
from cm6.model.trained import Trained
from cm6.run.context import RunContext


def about_rows(
    context: RunContext,
    trained: Trained,
    rows: Any = None,
    control: Any = None,
    each: bool = False,
    required: bool = True,
) -> list[Target]:
    """By default, the validation set. With `each`, every row is a target. Unless one is `required`, a run
    with no validation set has none.
    """

    def samples(source: Any, about: str) -> list[Samples]:
        loader, given, _ = rows_to_score(trained, source, context.loader.datasets)
        loader = replace(loader, device=context.hardware.device, workers=context.loader.workers)
        places = range(min(map(len, given.values())) if each else 0)
        parts = [{name: array[at : at + 1] for name, array in given.items()} for at in places]
        return [of_rows(loader, part, context.settings.micro_batch, about) for part in parts or [given]]

    if rows is None and context.curriculum.in_training()[1].all():
        if not required:
            return []
        raise UserError(
            "The run has no validation set. Name the samples to ask about, with --rows or `rows`, or see --help."
        )
    named = f"the samples of {Path(rows).name}" if isinstance(rows, str | os.PathLike) else "the given samples"
    about = "the validation set" if rows is None else named
    asked = samples(rows, about)
    controls = [None] * len(asked) if control is None else samples(control, "the control")
    if len(controls) != len(asked):
        raise UserError(
            f"With each=True, control needs one sample for each of the {len(asked):,}, not {len(controls):,}."
        )
    less = ", less that on the control," * (control is not None)
    return [
        Target(f"sample {number} of " * each + about + less, *pair, is_validation=rows is None)
        for number, pair in enumerate(zip(asked, controls, strict=True))
    ]
