"""Finds the class that `model.kind` names and builds it, new or trained. Only this file imports a user's code."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import torch

from cm6 import builtin
from cm6.config.loading import load_config
from cm6.config.settings import ModelSettings
from cm6.data.curriculum import Curriculum
from cm6.data.items import Length
from cm6.data.manifest import RowFormat
from cm6.errors import UserError, whole
from cm6.store.checkpoint import content_hash
from cm6.store.folder import RunFolder, home_of
from cm6.store.record import find_curriculum, past_of
from cm6.store.weights import Weights, load_weights
from cm6.task import BUILDING, CLASS_DIMS, Building, Task, ties
from cm6.train.flags import PINNED, WITHOUT_A_COMPILER, Values, kept_flags, read_flags, set_flags
from cm6.train.gpus import choose_device
from cm6.train.randomness import CPU, Purpose, drawing_from, kept_randomness, seeded_state
from cm6.train.shards import sharded_like

# The flags that each one set as it was imported. A caller gets its own flags back, and no module is imported twice.
_FLAGS_OF_MODULES: dict[str, Values] = {}


class TaskError(Exception):
    """An error of the system inside a task. In cm6's own code, one would be told in a line, with no traceback."""


@contextmanager
def in_users_code() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TaskError(f"the task raised {error!r}") from error


def find_task(kind: str) -> type[Task]:
    """`kind` is a built-in name, `package.module:Class` or `file.py:Class`."""
    place, _, name = builtin.TASKS.get(kind, kind).rpartition(":")
    if not place:
        raise UserError(f"{kind} names no class. Write FILE.py:Class or package.module:Class.")
    if "." in place and Path(f"{place}.py").is_file():  # An export has only the stem of a name like train.v2.py.
        place += ".py"
    if place.endswith(".py") and not Path(place).is_file():
        raise UserError(f"model.kind: there is no file {place}. A relative path starts at the working folder.")
    with in_users_code(), kept_flags(PINNED):
        found: Any = _import_file(Path(place)) if place.endswith(".py") else _import_module(place)
    for part in name.split("."):
        if (found := getattr(found, part, None)) is None:
            raise UserError(f"model.kind: {place} has no class {name}. Check the spelling.")
    return require_task(found, kind)


def permitted_task(kind: str, task: type[Task] | str | None, trust_code: bool) -> type[Task]:
    """The class for a stored model, whose files name `kind`. No folder makes cm6 import code unless it is trusted."""
    if task is None and not (kind in builtin.TASKS or trust_code):
        raise UserError(
            f"This would run the code that the run names, {kind!r}. If you trust it, add --trust-code, or name the "
            "class with --task. In Python, those are trust_code=True and task=Mine."
        )
    return find_task(task or kind) if isinstance(task, str | None) else require_task(task, f"{task!r:.60}")


def require_task(found: Any, name: str) -> type[Task]:
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise UserError(f"{name} is no subclass of cm6.Task. Give the class itself, and derive it from cm6.Task.")
    return found


def kind_of(task: type[Task]) -> str:
    """The `model.kind` of a class. One that is in no package is named by its file, so that it is found again."""
    file = getattr(sys.modules.get(task.__module__), "__file__", None) or ""
    by_file = "." not in task.__module__ and file.endswith(".py") and not file.endswith("__init__.py")
    return f"{file if by_file else task.__module__}:{task.__qualname__.rpartition('<locals>.')[2]}"


def _import_file(path: Path) -> ModuleType:
    """Under a name that no library has, and able to import the files beside it."""
    _search(path.absolute().parent)
    spec = importlib.util.spec_from_file_location(f"cm6_task_{path.stem.replace('.', '_')}", path)
    assert spec and spec.loader  # noqa: PT018
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_module(name: str) -> ModuleType:
    if name.startswith("."):
        raise UserError(f"model.kind: there is no module {name}. Give its full name, or FILE.py:Class.")
    if importlib.util.find_spec(name.partition(".")[0]) is None:
        _search(Path.cwd())  # Only then: it may be a stranger's, and torch imports optional packages wherever they are.
    before = read_flags()
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # It is there, and lacks something itself.
        raise UserError(f"model.kind: there is no module {error.name}. Install it, or give FILE.py:Class.") from error
    changed = {flag: value for flag, value in read_flags().items() if value != before[flag]}
    set_flags(_FLAGS_OF_MODULES.setdefault(name, changed))
    return module


def _search(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def build_task(
    settings: ModelSettings, rows: RowFormat, seed: int, task: type[Task] | None = None, building: Building = "whole"
) -> Task:
    """On the CPU, so that the first weights depend on the seed and not on the device."""
    if rows.length and settings.built_in:
        raise UserError(f"model.kind: {settings.kind} takes a curriculum. For a dataset, give a task of your own.")
    options, data = settings.task_options(), Length(rows.length) if rows.length else rows
    state = seeded_state(seed, (Purpose.BUILD, 0), CPU) | {"torch": torch.Generator().manual_seed(seed).get_state()}
    with kept_randomness(), kept_flags(PINNED):
        task = task or find_task(settings.kind)
        _check_options(task, options)
        CLASS_DIMS.clear()
        with drawing_from(state, CPU), in_users_code(), ExitStack() as undo:
            undo.callback(BUILDING.reset, BUILDING.set(building))
            return task(data, **options)


def _check_options(task: type[Task], options: dict[str, Any]) -> None:
    signature = inspect.signature(task.__init__)
    try:
        signature.bind("self", "data", **options)
    except TypeError as error:
        if len(signature.parameters) < 2:
            raise UserError(f"{task.__name__} takes no data. Write __init__(self, data).") from error
        known = ", ".join(list(signature.parameters)[2:]) or "none"
        call = f"{task.__name__}(data, ...)"
        raise UserError(f"model.options don't fit {call}: {error}. Its options are: {known}.") from error


def _reloaded(task: Task) -> dict[str, torch.Tensor]:
    return {name: tensor for name, tensor in task.state_dict().items() if name in task.reloaded}


def reloaded_sha256(task: Task) -> str | None:
    return content_hash(_reloaded(task)) if task.reloaded else None


def load_tensors(task: Task, tensors: dict[str, torch.Tensor]) -> None:
    for name, twin in ties(task).items():
        if {twin, name} <= set(tensors) and not torch.equal(tensors[twin], tensors[name]):
            raise UserError(f"the stored weights don't fit {type(task).__name__}, which ties {name} to {twin}")
    weights = dict(task.named_parameters(remove_duplicate=False))
    tensors = {name: sharded_like(weights.get(name), tensor) for name, tensor in tensors.items()}
    try:
        task.load_state_dict(_reloaded(task) | tensors)
    except RuntimeError as error:
        causes = " ".join(str(error).split()).partition(": ")[2]
        raise UserError(f"the stored weights don't fit {type(task).__name__}: {causes:.300}".rstrip(". ")) from error


@dataclass(frozen=True)
class Trained:
    """A model put to use, by the commands that score, play, sample and export."""

    model: Path  # a run, a checkpoint or an export
    task: type[Task] | str | None = None
    trust_code: bool = False
    device: str = "cpu"
    loops: int | None = None  # a smaller budget for a looped model
    data: Path | None = None  # its curriculum, if that has moved
    given: Weights | None = None  # in place of those that `model` holds

    @cached_property
    def weights(self) -> Weights:
        return self.given or load_weights(self.model)

    @cached_property
    def curriculum(self) -> Curriculum:
        return find_curriculum(self.model, self.weights.identity, self.data)

    @cached_property
    def place(self) -> torch.device:
        return choose_device(self.device)

    def built(self) -> Task:
        """In eval mode and for fp32, on the device."""
        model, config = self.weights.config.model, RunFolder(home_of(self.model)).config
        kind = load_config(config).model.kind if config.is_file() and not model.built_in else model.kind
        chosen = permitted_task(kind, self.task, self.trust_code)
        if base_sha256 := self.weights.identity.get("loaded", {}).get("reloaded_sha256"):
            model = model.model_copy(update={"options": model.options | self.weights.base})
        task = build_task(model, self.weights.rows, self.weights.config.train.seed, chosen)
        if reloaded_sha256(task) != base_sha256:
            found = self.weights.base.get("name", "a model that only its run can name")
            raise UserError(f"{self.model} lacks the frozen weights that it was trained on, and {found} has others.")
        load_tensors(task, self.weights.tensors)
        task.set_precision(bf16=False)
        if self.loops is not None:
            if not (most := getattr(model, "loops", None)):
                raise UserError("--loops is for a model that was trained with model.loops, and this one was not.")
            task.get_submodule("trunk").budget = whole("--loops", self.loops, most, least=1)  # type: ignore[assignment]
        if self.place.type == "cuda":
            set_flags(WITHOUT_A_COMPILER)
        return task.eval().to(self.place)

    def at_each_checkpoint(self) -> Iterator[Self]:
        if not (run := RunFolder(self.model)).status.exists():
            raise UserError(f"--every-checkpoint needs a run's folder, and {self.model} is none.")
        earlier = (step for step in run.checkpoint_steps() if step < self.weights.step)
        yield from (replace(self, model=run.checkpoint(step)) for step in earlier)
        yield self

    def about(self) -> dict[str, Any]:
        """What a report of its scores begins with."""
        weights = self.weights
        which = {"path": str(self.model), "step": weights.step, "final_state_sha256": weights.sha256}
        return which | past_of(self.model, weights.identity)
