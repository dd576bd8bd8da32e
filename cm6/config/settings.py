"""Every setting, with its type, range and default. docs/configuration.md explains them.

`model.*` and `train.*` decide the result and are part of a run's identity. On one type of device, `run.*` doesn't.
These defaults are for a user's task, and `builtin.DEFAULTS` has those that differ for a built-in one.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, JsonValue, ValidationError, model_validator

from cm6 import builtin
from cm6.config.values import deadline_time, first_mistake
from cm6.errors import UserError

_MOST_WEIGHTS = 20 * 10**9  # Every process holds them all, with their gradients and the optimizer's state.
_MOST_STEP_ROWS = 2**24


def _check_deadline(text: str) -> str:
    if not 0 <= deadline_time(text, now=0) <= 1000 * 365 * 86400:
        raise ValueError("expected a time after 1970 and within a thousand years")
    return text


def _check_kind(text: str) -> str:
    """A run's identity names a script by its stem, so a module may have any name that a file may."""
    if text not in builtin.TASKS and not re.fullmatch(r"(.+\.py|[^/]+):\w[\w.]*", text):
        raise ValueError(f"expected {', '.join(builtin.TASKS)}, package.module:Class or file.py:Class")
    return text


Natural = Annotated[int, Field(ge=0, lt=2**63)]
Count = Annotated[int, Field(ge=1, lt=2**63)]
Positive = Annotated[float, Field(gt=0)]
Rate = Annotated[float, Field(gt=0, le=1e6)]
Minutes = Annotated[float, Field(gt=0, le=1e6)]
Fraction = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Location = Annotated[Path, AfterValidator(Path.expanduser)]


def is_due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
    # A run's identity lists these only when they aren't at their defaults, which must stay what cm6 did without them.
    # So a new setting that is named here changes no run's identity, and no byte of its results.
    listed_if_set: ClassVar[set[str]] = set()

    @classmethod
    def of(cls, options: dict[str, Any]) -> Self:
        """From the keywords of a built-in task."""
        try:
            return cls.model_validate(options)
        except ValidationError as error:
            place, reason = first_mistake(error)
            raise UserError(f"{'.'.join(['model.options', *place])}: {reason}.") from error

    def listed(self) -> dict[str, Any]:
        unset = self.listed_if_set - set(self.model_dump(exclude_defaults=True))
        return self.model_dump(mode="json", exclude=unset)


class ModelSettings(Section):
    kind: Annotated[str, AfterValidator(_check_kind)] = "board"
    options: dict[str, JsonValue] = {}

    @property
    def built_in(self) -> bool:
        return self.kind in builtin.TASKS

    def task_options(self) -> dict[str, Any]:
        return self.model_dump()["options"]


class Shape(ModelSettings):
    """Of the built-in transformers."""

    listed_if_set = {"options"}

    width: Annotated[Count, Field(le=32_768)] = 64
    layers: Annotated[Count, Field(le=1024)] = 4
    loops: Annotated[Count, Field(ge=2, le=256)] | None = None
    heads: Annotated[Count, Field(le=1024)] = 8
    mlp_ratio: Annotated[Count, Field(le=256)] = 4
    dropout: BelowOne = 0.0
    attention: Literal["matmul", "sdpa", "auto"] = "auto"

    @model_validator(mode="after")
    def _heads_share_the_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"model.width ({self.width}) must be a multiple of model.heads ({self.heads})")
        return self

    @model_validator(mode="after")
    def _one_gpu_could_hold_it(self) -> Self:
        if (weights := self.layers * (4 + 2 * self.mlp_ratio) * self.width**2) > _MOST_WEIGHTS:
            raise ValueError(
                f"model.width, model.layers and model.mlp_ratio give {weights:,} weights, "
                f"and the limit is {_MOST_WEIGHTS:,}. Lower one of them"
            )
        return self

    @model_validator(mode="after")
    def _options_are_for_other_tasks(self) -> Self:
        if self.options:
            raise ValueError(
                f"model.options.{next(iter(self.options))} is unknown to model.kind: {self.kind}, "
                f"which takes model.{', model.'.join(self.task_options())}"
            )
        return self

    def task_options(self) -> dict[str, Any]:
        return self.model_dump(exclude={"kind", "options"})

    def anatomy(self) -> dict[str, Any]:
        """What a fine-tune must share with its parent."""
        return self.model_dump(exclude={"dropout", "attention"})


def model_class(kind: str) -> type[ModelSettings]:
    return builtin.load(builtin.SHAPES[kind]) if kind in builtin.SHAPES else ModelSettings


OF_BATCHES = "micro_batch", "split", "tail"  # the settings that a schedule with listed steps has settled

CHANGEABLE = "lr", "muon_lr", "weight_decay", "decay", "decay_fraction", "final_lr_fraction", "clip_norm", "micro_batch"


class BatchSettings(Section):
    """Which entries a step takes."""

    micro_batch: Annotated[Count, Field(le=2**20)] = 128
    lanes: Annotated[Count, Field(le=4096)] = 2
    split: Literal["contiguous", "strided"] = "contiguous"
    tail: Literal["keep", "drop"] = "keep"
    max_steps: Count | None = None
    changes: tuple[dict[str, Any], ...] = ()  # each with the `step` from which its other settings hold

    def changed_by(self, step: int) -> dict[str, Any]:
        """The settings that `changes` have given other values by that step."""
        due = (change for change in self.changes if change["step"] <= step)
        return {name: value for change in due for name, value in change.items() if name != "step"}

    @model_validator(mode="after")
    def _a_step_is_not_absurd(self) -> Self:
        sizes = [one["micro_batch"] for one in self.changes if "micro_batch" in one]
        if (rows := self.lanes * max([self.micro_batch, *sizes])) > _MOST_STEP_ROWS:
            raise ValueError(
                f"train.lanes and train.micro_batch give {rows:,} samples a step, and the limit is "
                f"{_MOST_STEP_ROWS:,}. Lower one of them"
            )
        return self


class UpdateSettings(Section):
    """From a gradient to new weights."""

    optimizer: Literal["muon", "batched_muon", "adamw"] = "adamw"
    lr: Rate = 3e-3
    muon_lr: Rate = 0.02
    beta1: BelowOne = 0.9
    beta2: BelowOne = 0.95
    adam_epsilon: Rate = 1e-8
    muon_momentum: BelowOne = 0.95
    weight_decay: Annotated[float, Field(ge=0, le=1e6)] = 0.01
    warmup_steps: Natural = 20
    decay: Literal["linear", "cosine"] = "linear"
    decay_fraction: Fraction = 0.6
    final_lr_fraction: Fraction = 0.0
    clip_norm: Annotated[Positive, Field(le=1e38)] | None = 1.0


class TrainSettings(UpdateSettings, BatchSettings):
    listed_if_set = {
        "cuda_graphs",
        "without",
        "without_from",
        "patience",
        "adam_epsilon",
        "shard",
        "monitor",
        "changes",
    }

    seed: Natural = 0
    precision: Literal["auto", "bf16", "fp32"] = "fp32"
    compile: bool = False
    cuda_graphs: bool = False
    shard: bool = False
    threads: Annotated[Count, Field(le=512)] = 1
    init_from: Location | None = None
    without: Location | None = None
    without_from: Count = 1
    patience: Count | None = None
    monitor: Annotated[str, Field(pattern=r"^-?(validation/)?\w+$")] = "loss"

    @property
    def monitored(self) -> str:
        """The name of the score in `monitor`."""
        return self.monitor.lstrip("-").removeprefix("validation/")

    @pydantic.field_validator("changes")
    @classmethod
    def _are_changes(cls, changes: tuple[dict[str, Any], ...]) -> tuple[dict[str, Any], ...]:
        """Each value must be one that its setting can have."""
        checked, last = [], 0
        for change in changes:
            step, values = change.get("step"), {name: value for name, value in change.items() if name != "step"}
            if type(step) is not int or not last < step < 2**63:
                raise ValueError("expected a list such as [{step: 500, lr: 1e-4}], with steps that rise from 1")
            if others := [name for name in values if name not in CHANGEABLE]:
                raise ValueError(f"{others[0]} can't change in a run, only {', '.join(CHANGEABLE)}")
            try:
                checked.append({"step": step} | TrainSettings(**values).model_dump(include=set(values)))
            except ValidationError as error:
                place, reason = first_mistake(error)
                raise ValueError(f"at step {step}, {'.'.join(place) or 'a value'} is wrong: {reason}") from error
            last = step
        return tuple(checked)

    @model_validator(mode="after")
    def _goes_with_the_compiler(self) -> Self:
        if self.cuda_graphs and not self.compile:
            raise ValueError("train.cuda_graphs needs train.compile=true")
        if self.shard and self.compile:
            raise ValueError("train.shard can't be combined with train.compile. Set one of them to false")
        return self


class PlannedSettings(TrainSettings):
    """What a task's optimizers are made from."""

    steps: int  # of the whole run
    steps_per_pass: int


class RunSettings(Section):
    data: Location | None = None
    dir: Location | None = None
    stage_dir: Location | None = None
    device: Literal["auto", "cuda", "cpu"] = "auto"
    workers: Annotated[Natural, Field(le=512)] = 0
    log_every: Count = 20
    pictures: bool = True
    validate_every: Count | None = 1000
    probe_every: Count | None = 500
    checkpoint_every: Count | None = 1000
    checkpoint_minutes: Minutes | None = None
    keep_last: Count = 3
    keep_best: bool = False
    keep_every: Count | None = None
    keep_steps: tuple[Natural, ...] = ()
    stop_after_step: Count | None = None
    deadline: Annotated[str, AfterValidator(_check_deadline)] | None = None
    allow_inexact: bool = False
    timeout_minutes: Minutes = 10.0

    def is_milestone(self, step: int) -> bool:
        """Is this step's checkpoint to be written, and kept for good?"""
        return step in self.keep_steps or is_due(step, self.keep_every)


class Config(Section):
    model: pydantic.SerializeAsAny[ModelSettings] = ModelSettings()
    train: TrainSettings = TrainSettings()
    run: RunSettings = RunSettings()

    @model_validator(mode="before")
    @classmethod
    def _with_the_defaults_of_its_kind(cls, sections: dict[str, Any]) -> dict[str, Any]:
        model = {"kind": ModelSettings().kind} | dict(sections.get("model", {}))
        train = builtin.DEFAULTS.get(str(model["kind"]), {}) | dict(sections.get("train", {}))
        run = dict(sections.get("run", {})) | ({"keep_best": True} if train.get("patience") else {})
        if train.get("patience") and run.get("validate_every", True) is None:
            raise ValueError("train.patience counts validations, so it needs run.validate_every")
        return sections | {"model": model, "train": train, "run": run}

    @pydantic.field_validator("model", mode="before")
    @classmethod
    def _as_its_kinds(cls, fields: dict[str, Any]) -> ModelSettings:
        return model_class(str(fields["kind"])).model_validate(fields)

    def with_absolute_paths(self) -> Self:
        """The same settings in a form that means the same from any working folder."""
        sections = self.model_dump()
        for section in sections.values():
            section.update({key: value.absolute() for key, value in section.items() if isinstance(value, Path)})
        place, _, name = self.model.kind.rpartition(":")
        if place.endswith(".py"):
            sections["model"]["kind"] = f"{Path(place).expanduser().absolute()}:{name}"
        source = self.model.options.get("name") if self.model.kind == "hf" else None
        if isinstance(source, str) and source and (folder := Path(source).expanduser()).is_dir():
            sections["model"]["options"]["name"] = str(folder.absolute())
        return self.model_validate(sections)

    def flat(self) -> dict[str, Any]:
        """Plain values by dotted key, such as `train.lr`."""
        return flattened(self.model_dump(mode="json"))


def flattened(sections: Mapping[str, Any]) -> dict[str, Any]:
    values = {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}
    options = values.pop("model.options", {})
    return values | {f"model.options.{name}": value for name, value in options.items()}
