"""Settles the settings of a launch, once. Everything after this takes them as they are.

From the weakest to the strongest, they come from the defaults, a shipped config, the run as it began (or the parent of
a fine-tune, for the model's shape), and what the user gives now.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from cm6 import builtin
from cm6.config.loading import PATHS, Request, load_config
from cm6.config.settings import OF_BATCHES, Config, RunSettings, Shape, flattened
from cm6.data.items import Datasets
from cm6.distributed.world import World, join_world
from cm6.errors import UserError
from cm6.feed.data_loaders import defaults_from
from cm6.files import read_json
from cm6.run.failures import reporting_failure
from cm6.store.checkpoint import read_checkpoint
from cm6.store.checkpoint_folder import was_resumed_from
from cm6.store.folder import RunFolder
from cm6.store.identity import describe, differences, identified_model
from cm6.store.weights import load_parent

_OF_ONE_LAUNCH = *PATHS, "run.allow_inexact", "run.stop_after_step"
_FROM_A_LOADER = "train.lanes", "train.micro_batch", "run.workers", "run.validate_every"


@contextmanager
def world_and_settings(
    request: Request, resume: Path | None, datasets: Datasets | None = None
) -> Iterator[tuple[World, Config]]:
    """Join the other processes, and give them all the settings that the leader works out."""
    run_dir = request.config().run.dir
    if datasets and run_dir:
        request = request.with_values({"run.data": RunFolder(run_dir).schedule})
    with join_world(_timeout(request)) as world:
        with reporting_failure(world, None):
            config = world.from_leader(lambda: _settled(request, resume, datasets, world.size))
        yield world, config


def _settled(request: Request, named: Path | None, datasets: Datasets | None, processes: int) -> Config:
    """A run that has begun keeps each of its settings that the user doesn't give."""
    asked = request.config()
    if folder := RunFolder(asked.run.dir) if asked.run.dir else None:
        folder.require_own()
    if named and not (folder and was_resumed_from(folder, named)):
        identity = read_checkpoint(named)["identity"]
    elif folder and folder.is_run():
        identity = read_json(folder.identity)
    else:
        if unused := request.unused(asked):
            print(f"cm6: note: this model.kind doesn't take {', '.join(unused)}.", file=sys.stderr)
        implied = _parents_shape(request, asked) | _of_the_loader(request, datasets, processes)
        return request.config(implied).with_absolute_paths()
    kind, latest = identity["model"]["kind"], _latest_config(asked.run)
    identified = flattened({name: identity.get(name, {}) for name in Config.model_fields})
    stored = (latest.flat() if latest else {}) | identified
    if "model.kind" in request.given or kind not in builtin.TASKS:  # No folder may name code to run.
        if (asked_kind := identified_model(asked.model)["kind"]) != kind:
            raise UserError(
                f"{named or asked.run.dir} holds a different run. model.kind is {kind} in the run and {asked_kind} "
                "now. Name the run's task, or choose another --run-dir."
            )
        del stored["model.kind"]
    own = (
        {"train.without": folder.without} if folder and folder.without.exists() and stored.get("train.without") else {}
    )
    config = request.config({key: value for key, value in stored.items() if key not in _OF_ONE_LAUNCH} | own)
    implied = {key: config.flat()[key] for key in _FROM_A_LOADER if datasets and datasets.loader is not None}
    if kept := differences(config.flat(), request.config({"model.kind": config.model.kind} | own | implied).flat()):
        note = describe(kept, "in the run", "by default")
        print(f"cm6: note: the run keeps the settings that it was started with: {note}.", file=sys.stderr)
    return (_sparing_what_is_kept(config, latest.run, folder) if latest and folder else config).with_absolute_paths()


def _parents_shape(request: Request, asked: Config) -> dict[str, Any]:
    """Of a built-in model that is to be fine-tuned, where it is another and the user gives none."""
    if not (asked.train.init_from and isinstance(asked.model, Shape)):
        return {}
    parent = load_parent(asked.train.init_from).config.model
    if parent.kind != asked.model.kind or not isinstance(parent, Shape):
        return {}
    other = {f"model.{key}": getattr(parent, key) for key in differences(parent.anatomy(), asked.model.anatomy())}
    if shape := {key: value for key, value in other.items() if key not in request.given}:
        taken = ", ".join(f"{key}={value}" for key, value in shape.items())
        print(f"cm6: note: the run takes its parent's {taken}.", file=sys.stderr)
    return shape


def _of_the_loader(request: Request, datasets: Datasets | None, processes: int) -> dict[str, Any]:
    if not datasets or datasets.loader is None:
        return {}
    train = request.config().train
    implied = defaults_from(datasets, train, train.lanes if "train.lanes" in request.given else None, processes)
    for name in OF_BATCHES:
        if f"train.{name}" in request.given and getattr(train, name) != implied[f"train.{name}"]:
            raise UserError(
                f"train.{name} is set, but it is the DataLoader that makes the batches. Leave the setting out, and "
                "give the DataLoader a batch_size or drop_last."
            )
    return implied


def _sparing_what_is_kept(config: Config, before: RunSettings, folder: RunFolder) -> Config:
    """What an earlier launch has kept for good joins `run.keep_steps`, whatever the new settings would keep."""
    now = config.run
    best = folder.best.resolve() if before.keep_best and not now.keep_best else None
    stored = folder.checkpoint_steps()
    kept = [step for step in stored if before.is_milestone(step) or folder.checkpoint(step).resolve() == best]
    steps = sorted({*now.keep_steps, *(step for step in kept if step and not now.is_milestone(step))})
    return config.model_copy(update={"run": now.model_copy(update={"keep_steps": tuple(steps)})})


def _timeout(request: Request) -> timedelta:
    """`run.timeout_minutes`, which the processes need before they can ask the leader for the run's settings."""
    latest = _latest_config(request.config().run)
    stored = {"run.timeout_minutes": latest.run.timeout_minutes} if latest else {}
    return timedelta(minutes=request.config(stored).run.timeout_minutes)


def _latest_config(asked: RunSettings) -> Config | None:
    """A config.yaml with no identity beside it is no run's."""
    folder = RunFolder(asked.dir or Path())
    return load_config(folder.config) if asked.dir and folder.is_run() and folder.config.exists() else None
