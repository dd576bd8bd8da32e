"""`cm6 eval`: any task's loss and metrics on any rows. The kinds of rows add their own questions."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, default_collate

from cm6.data.arrays import Source, read_rows
from cm6.data.items import VALIDATION, Datasets, as_dataset, tickets
from cm6.data.manifest import RowFormat
from cm6.distributed.world import ALONE
from cm6.errors import UserError
from cm6.feed.data_loaders import scoring
from cm6.feed.loader import Loader
from cm6.hardware.randomness import kept_randomness
from cm6.model.trained import Trained
from cm6.report.intervals import paired, score_table
from cm6.report.page import Page, Part, line_plot
from cm6.report.trace import past_notes
from cm6.run.validation import Scored, Validator
from cm6.step.forward import TaskRunner
from cm6.tables import Table, printable
from cm6.types import Array, Report, Rows


def evaluate(
    trained: Trained,
    rows: Any = None,
    other: Path | None = None,
    every_checkpoint: bool = False,
    datasets: Datasets | None = None,
    workers: int = 0,
) -> Report:
    """By default on its validation set. It is in fp32, and in the run's micro-batches."""
    loader, given, parts = rows_to_score(trained, rows, datasets)
    loader = replace(loader, workers=workers)
    if not min(map(len, given.values())):
        raise UserError(
            "There are no samples to score: name some with --rows." if rows is None else "--rows has no samples."
        )
    models = with_other(trained, other)
    if other and models[1].weights.rows.shapes != trained.weights.rows.shapes:
        raise UserError(
            f"{other} takes another kind of samples than {trained.model}, so the two can't be compared sample by "
            "sample."
        )
    theirs, by_step = [_scored(model, loader, given, parts) for model in models[1:]], []
    for model in trained.at_each_checkpoint() if every_checkpoint else [trained]:
        found, of_the_set = zip(_scored(model, loader, given, parts), *theirs, strict=True)
        counted = [name for name, part in found[0].items() if part.rows.counted.any()]
        scores = {name: _summary([by_part[name] for by_part in found]) for name in counted}
        scores |= {"all": scores["all"] | of_the_set[0]} if scores else {}
        by_step.append({"step": model.weights.step, "scores": scores})
    return about(models) | {"scores": by_step[-1]["scores"], "by_step": by_step}


def with_other(trained: Trained, other: Path | None) -> list[Trained]:
    """Beside a built-in model, a class that is named is for the other."""
    models = [trained, replace(trained, model=other)] if other else [trained]
    built_in = [model.weights.config.model.built_in for model in models]
    if trained.task and set(built_in) == {True, False}:
        models[built_in.index(True)] = replace(models[built_in.index(True)], task=None)
    return models


def about(models: list[Trained]) -> Report:
    return models[0].about() | ({"other": models[1].about()} if models[1:] else {})


def rows_to_score(trained: Trained, rows: Any, datasets: Datasets | None) -> tuple[Loader, Rows, dict[str, Array]]:
    """With flags for those that are also scored apart."""
    form, seed, is_path = trained.weights.rows, trained.weights.config.train.seed, isinstance(rows, str | os.PathLike)
    if rows is None:
        if datasets and len(datasets.validation) != trained.curriculum.manifest.validation_states:
            raise UserError("Give cm6.Run the validation that cm6.fit had, or give evaluate some samples as `rows`.")
        return Loader(form, trained.place, datasets, seed), *trained.curriculum.held_out()
    if not form.length and (is_path or hasattr(rows, "keys")):
        return Loader(form, trained.place), _fitting(rows, form), {}
    collate = datasets.collate_of(VALIDATION) if datasets else None
    if isinstance(rows, DataLoader):
        given = scoring(Datasets((), (), rows.collate_fn), rows, "rows")
        form = form.model_copy(update={"validation_batch": rows.batch_size})
    else:
        own = None if collate is default_collate and not form.collated else collate
        given = Datasets((), as_dataset(read_rows(rows, "the rows")[0] if is_path else rows, "rows", own), own)
    return Loader(form, trained.place, given, seed), tickets(VALIDATION, np.arange(len(given.validation))), {}


def _fitting(source: Source, form: RowFormat) -> Rows:
    rows, where = read_rows(source, "the rows")
    bounds = {"x": form.vocabulary, "y": form.classes} if form.vocabulary else {}
    for name, shape in form.shapes.items():
        if name not in rows or rows[name].shape[1:] != shape or not np.can_cast(rows[name].dtype, form.dtypes[name]):
            raise UserError(
                f"{where} needs {name} as in training: {form.dtypes[name]}, with samples of the shape {shape}."
            )
        is_no_target = name == "y" and "length" in form.shapes and rows[name] == -100  # of a conversation's prompt
        if name in bounds and np.any(
            (rows[name] < 0) | (rows[name] >= bounds[name]), where=np.logical_not(is_no_target)
        ):
            raise UserError(
                f"{name} in {where} has a token outside 0 to {bounds[name]:,}, which is the model's vocabulary."
            )
    return {name: rows[name] for name in form.shapes}


def _scored(
    model: Trained, loader: Loader, rows: Rows, parts: dict[str, Array]
) -> tuple[dict[str, Scored], dict[str, float]]:
    """By part, and what the task's `score` makes of them all."""
    runner = TaskRunner(model.built(), model.place, bf16=False)
    may_reorder = bool(loader.form.collated or loader.form.batched)
    validator = Validator(runner, loader, model.weights.config.train, ALONE, reorders=may_reorder)
    with kept_randomness(model.place.type == "cuda"):
        whole = validator.scored(rows)
        by_part = {"all": whole} | {name: validator.part_of(whole, rows, part) for name, part in parts.items()}
        return by_part, validator.of_the_whole_set(whole)


def _summary(scored: list[Scored]) -> Report:
    """Each row counts as independent, or each batch if only its mean is known.

    A metric is scored on the rows for which all the models have it.
    """
    counted = scored[0].rows.counted
    by_model = [one.rows[counted] for one in scored]
    groups = next((one.batches for one in scored if one.batches is not None), np.arange(len(counted)))[counted]
    first = by_model[0]
    summary: Report = {"states": len(first)}
    for name in (name for name in first.values if all(name in one.values for one in by_model)):
        rows = first.counted if name == "loss" else np.all([one.having(name) for one in by_model], axis=0)
        figures = [{name: one.values[name][rows]} for one in by_model]
        if not all(np.isfinite(figure[name]).all() for figure in figures):
            raise UserError(f"The task's {name} is not finite on some of these samples. Look for NaN in them.")
        if rows.any():
            found = paired(figures, groups[rows], first[rows].weights)
            if "difference" in found:
                found["difference"] = summary.get("difference", {}) | found["difference"]
            summary |= found
    return summary


def evaluation_page(report: Report, parts: list[Part]) -> Page:
    """With what every evaluation says first and last."""
    opening = f"The weights after step {report['step']:,}. Intervals are 95%."
    if other := report.get("other"):
        opening += f" Under each line is the paired difference of {printable(other['path'])} from it."
    return Page(f"cm6 eval: {Path(report['path']).resolve().name}", [opening, *parts, *past_notes(report)])


def render_evaluation(report: Report) -> Page:
    steps, last = report["by_step"], report["scores"].get("all", {})
    figures = {name: name for name in last if f"{name}_interval" in last}
    lines = [(part, [(at["step"], at["scores"][part]["loss"]) for at in steps]) for part in report["scores"]]
    tables = [score_table(f"Step {at['step']:,}", at["scores"], "states", figures) for at in steps]
    of_the_set = [name for name, value in last.items() if isinstance(value, float) and name not in figures]
    tables += [Table(("Of the whole set", "score"), [(name, f"{last[name]:.4f}") for name in of_the_set])] * bool(
        of_the_set
    )
    return evaluation_page(report, [line_plot("Loss", lines if steps[1:] else [], report["step"]), *tables])
