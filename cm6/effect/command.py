"""`cm6 effect`, in either of its forms."""

from collections.abc import Sequence
from pathlib import Path

from cm6.blame.answer import Question
from cm6.effect.comparing import compare_branches
from cm6.effect.page import render_effect
from cm6.effect.training import effect_without
from cm6.errors import UserError
from cm6.model.trained import Trained
from cm6.report.page import Page
from cm6.types import Report


def effect(
    trained: Trained,
    question: Question,
    branches: Sequence[Path],
    without: Path | None,
    placebos: int | None,
    from_step: int | None,
) -> tuple[Report, Page]:
    if bool(branches) == bool(without):
        raise UserError("Name either the samples to exclude, with --without FILE, or a branch that you have trained.")
    if branches and (placebos is not None or from_step is not None):
        raise UserError(
            "--placebos and --from-step go with --without. To compare trained placebos, name their folders."
        )
    if branches:
        report = compare_branches(trained, question, branches)
    else:
        report = effect_without(
            trained, question, without, 4 if placebos is None else placebos, 1 if from_step is None else from_step
        )
    return report, render_effect(report)
