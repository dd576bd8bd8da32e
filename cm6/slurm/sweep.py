"""Gives each task of a job array one combination of the values in `--sweep KEY=VALUE,VALUE`."""

import itertools
import math
import os
import re
from collections.abc import Sequence

from cm6.errors import UserError

_MOST_TASKS = 100_000
_BETWEEN_VALUES = re.compile(r",(?![^\[{]*[\]}])")  # not a comma inside a list or a mapping


def own_settings(sweeps: Sequence[str]) -> tuple[list[str], str]:
    """This task's settings as KEY=VALUE, and the name of its folder."""
    combinations = grid(sweeps)
    task, last = os.environ.get("SLURM_ARRAY_TASK_ID"), len(combinations) - 1
    if task is None or int(task) > last:
        this = "This job is no array" if task is None else f"This is task {task}"
        raise UserError(f"The sweep has {last + 1} combination(s), so it needs sbatch --array=0-{last}. {this}.")
    return combinations[int(task)]


def grid(sweeps: Sequence[str]) -> list[tuple[list[str], str]]:
    """The last setting changes fastest.

    >>> [name for _, name in grid(["train.lr=1e-3,3e-3", "model.options.sizes=[8,8],[4]"])]
    ['lr=1e-3,sizes=8_8', 'lr=1e-3,sizes=4', 'lr=3e-3,sizes=8_8', 'lr=3e-3,sizes=4']
    """
    axes = list(map(_settings_of, sweeps))
    if len({sweep.partition("=")[0] for sweep in sweeps}) < len(sweeps):
        raise UserError("--sweep names a setting twice. Give all its values at once, with commas between them.")
    if math.prod(map(len, axes)) > _MOST_TASKS:
        raise UserError(f"A sweep may have at most {_MOST_TASKS:,} combinations. Give fewer values.")
    combinations = [(list(settings), ",".join(map(_name_of, settings))) for settings in itertools.product(*axes)]
    if len({name for _, name in combinations}) < len(combinations):
        raise UserError("Two values of --sweep would share a folder. Give values that differ in a letter or a digit.")
    return combinations


def _settings_of(sweep: str) -> list[str]:
    key, _, values = sweep.partition("=")
    if not values or key == "run.dir":
        raise UserError(f"--sweep {sweep}: expected a setting and its values, such as train.lr=1e-3,3e-3.")
    return [f"{key}={value.strip()}" for value in _BETWEEN_VALUES.split(values)]


def _name_of(setting: str) -> str:
    key, _, value = setting.partition("=")
    return key.rpartition(".")[2] + "=" + "_".join(re.findall(r"[\w.+-]+", value))
