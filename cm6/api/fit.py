"""`cm6.fit`: `train.py` as a function."""

import gc
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from cm6.api.run import Run
from cm6.config.loading import read_request
from cm6.errors import UserError, as_mistakes
from cm6.task import Task
from cm6.train.device import kept_flags
from cm6.train.launch import launch
from cm6.train.randomness import kept_randomness
from cm6.train.signals import Signals, die_with_launcher
from cm6.train.tasks import kind_of, require_task

Location = str | os.PathLike[str]


def fit(
    task: type[Task] | str | None = None,
    data: Location | None = None,
    run_dir: Location | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    config: Location | None = None,
    resume: Location | None = None,
) -> Run:
    """Train until the run ends or pauses, or carry on with the one in `run_dir`. Under torchrun, every rank calls this.

    `task` is a class or a `model.kind`. `settings`, by dotted key, override the file or shipped config `config`.
    The caller's signal handlers, random state and torch flags are left as they were.
    """
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        raise UserError("Under autocast, fit would go on using the first weights. Set train.precision instead.")
    chosen = None if task is None or isinstance(task, str) else require_task(task, f"{task!r:.60}")
    given = {"model.kind": kind_of(chosen) if chosen else task, "run.data": data, "run.dir": run_dir}
    values = {**(settings or {}), **{key: os.fspath(value) for key, value in given.items() if value is not None}}  # type: ignore[arg-type]
    request = read_request(None if config is None else os.fspath(config), values=values)
    loaded = request.config()
    gpus, signals = loaded.run.device != "cpu" and torch.cuda.is_available(), Signals()
    die_with_launcher()
    with signals.borrowed(), as_mistakes(), kept_randomness(gpus), kept_flags(), torch.enable_grad():
        launch(request, Path(resume).expanduser() if resume else None, signals, task=chosen)
    gc.collect()  # Frees the process group, on which a later fork of the caller's, as for a DataLoader, could hang.
    assert loaded.run.dir is not None
    return Run(loaded.run.dir, task=chosen or loaded.with_absolute_paths().model.kind)
