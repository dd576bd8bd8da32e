"""`cm6.fit`: `train.py` as a function."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cm6.api.callers_process import in_a_callers_process
from cm6.api.run import Run
from cm6.config.loading import read_request
from cm6.data.items import Collate
from cm6.feed.data_loaders import datasets_of
from cm6.model.importing import kind_of, require_task
from cm6.run.launch import launch
from cm6.signals import Signals, die_with_launcher
from cm6.task import Task

Location = str | os.PathLike[str]


def fit(
    task: type[Task] | str | None = None,
    data: Any = None,
    run_dir: Location | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    validation: Any = None,
    collate: Collate | None = None,
    passes: float = 1,
    group_by: Mapping[str, Any] | None = None,
    config: Location | None = None,
    resume: Location | None = None,
) -> Run:
    """Train a new run, or carry on with the one in `run_dir`. Under torchrun, every rank calls this.

    It returns when the run has ended or has reached `run.stop_after_step`. If a signal or the stop file pauses the run,
    it saves and raises SystemExit(0), so that the script never takes a half-trained model for the final one.

    `task` is a class or a `model.kind`. `data` is a curriculum's path, a DataLoader, a dict of arrays, or anything
    with `__len__` and `__getitem__`. All but the first take `validation` and `passes`. `settings`, by dotted key,
    override `config`. `group_by` has labels of the training samples, by which TensorBoard shows their exposure and
    their loss. The caller's signal handlers, random state and torch flags are left as they were.
    """
    chosen = None if task is None or isinstance(task, str) else require_task(task, f"{task!r:.60}")
    datasets = datasets_of(data, validation, collate, passes)
    given: dict[str, Any] = {
        "model.kind": kind_of(chosen) if chosen else task,
        "run.data": None if datasets else data,
        "run.dir": run_dir,
    }
    values = {**(settings or {}), **{key: os.fspath(value) for key, value in given.items() if value is not None}}
    request = read_request(None if config is None else os.fspath(config), values=values).in_a_sweep()
    asked, signals = request.config().with_absolute_paths(), Signals()
    die_with_launcher()
    with signals.borrowed(), in_a_callers_process(asked.run.device):
        named = Path(resume).expanduser() if resume else None
        stop = launch(request, named, signals, task=chosen, datasets=datasets, group_by=group_by)
    if stop and stop.from_outside:
        signals.end_the_script()
    signals.pass_on()
    assert asked.run.dir is not None
    task = chosen or asked.model.kind
    return Run(asked.run.dir, data if datasets else None, task, validation=validation, collate=collate)
