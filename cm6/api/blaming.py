"""The question that blame takes of any task: a loss on some rows."""

from dataclasses import replace
from typing import Any

from cm6.api.evaluation import rows_to_score
from cm6.blame import targets
from cm6.model.trained import Trained
from cm6.run.context import RunContext


def about_rows(context: RunContext, trained: Trained, rows: Any = None, each: bool = False) -> targets.Target:
    """By default, the validation set."""
    loader, given, _ = rows_to_score(trained, rows, context.loader.datasets)
    loader = replace(loader, device=context.hardware.device, workers=context.loader.workers)
    about = "the validation set" if rows is None else "the samples"
    return targets.of_rows(loader, given, context.settings.micro_batch, about, each)
