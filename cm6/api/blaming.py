"""The question that blame takes of any task: a loss on some rows."""

from dataclasses import replace
from typing import Any

from cm6.api.evaluation import rows_to_score
from cm6.blame import targets
from cm6.train.setup import Setup
from cm6.train.tasks import Trained


def about_rows(setup: Setup, trained: Trained, rows: Any = None, each: bool = False) -> targets.Target:
    """By default, the validation set."""
    loader, given, _ = rows_to_score(trained, rows, setup.loader.datasets)
    loader = replace(loader, device=setup.hardware.device, workers=setup.loader.workers)
    about = "the validation set" if rows is None else "the rows"
    return targets.of_rows(loader, given, setup.settings.micro_batch, about, each)
