"""What a launch is given, and everything that can be refused before the run folder is touched."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from cm6 import builtin
from cm6.checks.flops import flops_per_row, peak_flops
from cm6.checks.preflight import Preflight
from cm6.config.settings import Config, PlannedSettings
from cm6.data.curriculum import Curriculum
from cm6.data.gate import Verified, open_staged
from cm6.data.items import Datasets
from cm6.data.plan import Plan
from cm6.data.withheld import ids_sha256, read_ids, withholding
from cm6.distributed.fsdp import ShardedModel
from cm6.distributed.world import World
from cm6.errors import UserError
from cm6.feed.item_hashes import ItemComparison, compare_items
from cm6.feed.loader import Loader
from cm6.hardware.device import Hardware, set_up_hardware
from cm6.model.building import build_task, reloaded_sha256
from cm6.model.references import move_task, references_following
from cm6.step.forward import TaskRunner, Traits
from cm6.store.folder import RunFolder
from cm6.store.identity import Identity, describe, differences, run_identity
from cm6.store.record import read_list
from cm6.store.results import final_state_sha256
from cm6.task import Building, Task, overrides, stored_state
from cm6.types import Array


@dataclass(frozen=True)
class RunContext:
    """Of all this, only the task's weights change while it trains."""

    identity: Identity  # without the hash of a parent
    settings: PlannedSettings
    allow_inexact: bool
    world: World
    hardware: Hardware
    data: Verified
    curriculum: Curriculum  # the one that was verified, with train.without
    plan: Plan
    loader: Loader
    runner: TaskRunner
    traits: Traits
    row_flops: float | None  # if anything will report it
    mixed: list[str]  # the parts of the environment that differ between the processes
    items: ItemComparison  # of a dataset with the one that the run began on

    @property
    def built_in(self) -> bool:
        return self.identity["model"]["kind"] in builtin.TASKS

    @property
    def validate_every(self) -> int:
        """Of a run whose validations act on its training."""
        return self.identity["run"]["validate_every"]

    @property
    def preflight(self) -> Preflight:
        return Preflight(self.runner, self.curriculum, self.plan, self.settings.seed, self.loader)


def build_context(
    config: Config,
    world: World,
    task: type[Task] | None = None,
    datasets: Datasets | None = None,
    count_flops: bool = False,
    before_building: Callable[[Hardware, Curriculum], None] = lambda *_: None,
    just_surveyed: bool = False,
) -> RunContext:
    """The one place that takes a config apart. `task` is the class that `model.kind` names, if the caller has it."""
    train, data, stage_dir = config.train, config.run.data, config.run.stage_dir
    if data is None:
        raise UserError("No curriculum is named. Pass --data DIR, or set run.data.")
    world = replace(world, in_rounds=train.shard)
    world.own_lanes(train.lanes)
    hardware = world.together(
        lambda: set_up_hardware(config.run.device, train.precision, train.threads, world.local_rank, world.local_size)
    )
    hardware, mixed = _agree_on(hardware, world, config.run.allow_inexact)
    verified = world.together(lambda: Verified(data) if stage_dir is None else open_staged(data, stage_dir))
    withheld = world.from_leader(partial(_withheld, train.without, config.run.dir, verified.curriculum))
    plan = Plan.of(verified.curriculum, train)
    first_withheld = plan.cursor(min(train.without_from - 1, plan.schedule_entries))
    curriculum = world.together(partial(withholding, verified.curriculum, withheld, first_withheld))
    if any(hashes != curriculum.manifest.hashes() for hashes in world.gather(curriculum.manifest.hashes())):
        raise UserError(f"{data} holds different curricula on different nodes. Copy one of them to all.")
    if plan.steps == 0:
        raise UserError(
            f"The schedule's {plan.schedule_entries:,} samples don't fill one step of {plan.step_size:,}, and "
            "train.tail is drop. Lower train.micro_batch, or leave train.tail at its default to keep a last, smaller "
            "step."
        )
    if config.run.keep_best and curriculum.in_training()[1].all():
        setting = "train.patience" if train.patience else "run.keep_best"
        raise UserError(f"{setting} needs the validation loss, and the data has no validation set.")
    seed, device = train.seed, hardware.device
    loader = Loader(curriculum.manifest.rows, device, datasets, seed, config.run.workers)
    items = _compare_items(loader, data, curriculum, world, just_surveyed) if datasets else ItemComparison()
    if items.change:
        if not config.run.allow_inexact:
            world.refuse(f"The dataset {items.change}.")
        mixed = sorted({*mixed, "dataset"})
    world.together(partial(before_building, hardware, curriculum))
    building: Building = "sharded" if train.shard else "whole"
    built = world.together(lambda: build_task(config.model, curriculum.manifest.rows, seed, task, building))
    reacts = overrides(built, "after_validation")
    world.together(partial(_require_settings_to_fit, built, config, curriculum))
    loaded = world.from_leader(partial(_loaded_by, built))  # Other weights on another rank show in the preflight.
    identity = run_identity(config, curriculum.manifest, ids_sha256(curriculum.withheld), loaded, reacts)
    runner = TaskRunner(built, device, hardware.bf16, keeps_casts=not train.shard)
    world.together(partial(_place, runner, train.shard, hardware, world))
    preflight = Preflight(runner, curriculum, plan, seed, loader)
    traits, *others = world.gather(world.together(preflight.traits))
    if rank := next((rank for rank, theirs in enumerate(others, 1) if theirs != traits), None):
        if not config.run.allow_inexact:
            raise UserError(
                f"The task gives other losses on rank {rank} than on rank 0 for the same samples, so the result would "
                "not be exact. Let nothing in it depend on the rank or on a random generator of its own, or set "
                "run.allow_inexact."
            )
        mixed = sorted({*mixed, "arithmetic"})
    wants_flops = (count_flops or peak_flops(hardware, world)) and not overrides(built, "optimize")
    flops = flops_per_row(preflight) if wants_flops else None
    settings = PlannedSettings(**dict(train), steps=plan.steps, steps_per_pass=plan.steps_per_pass)
    return RunContext(
        identity,
        settings,
        config.run.allow_inexact,
        world,
        hardware,
        verified,
        curriculum,
        plan,
        loader,
        runner,
        traits,
        flops,
        mixed,
        items,
    )


def _require_settings_to_fit(task: Task, config: Config, curriculum: Curriculum) -> None:
    for name in ("shard", "cuda_graphs"):
        if getattr(config.train, name) and overrides(task, "optimize"):
            raise UserError(f"train.{name} can't run a task that has its own optimize. Set it to false.")
    if "micro_batch" in config.train.changed_by(2**63) and task.carried:
        raise UserError("train.micro_batch can't change in a run whose task carries a state for each sample of a lane.")
    has_validation = not curriculum.in_training()[1].all()
    if overrides(task, "after_validation") and not (has_validation and config.run.validate_every):
        raise UserError(
            "The task's after_validation would never be called: it needs a validation set and run.validate_every. "
            "For what goes by the step alone, use after_step."
        )


def _compare_items(
    loader: Loader, schedule: Path, curriculum: Curriculum, world: World, just_surveyed: bool
) -> ItemComparison:
    """Each process has its own copy of the dataset. This is the worst that any of them finds."""
    found = world.gather(world.together(lambda: compare_items(loader, schedule, curriculum.manifest, just_surveyed)))
    return min(found, key=lambda one: (not one.change, one.share))


def _place(runner: TaskRunner, shard: bool, hardware: Hardware, world: World) -> None:
    """Put the task on the device, whole or in shards. It has been built on the CPU."""
    if shard:
        with references_following(runner.task):
            runner.sharding = ShardedModel(runner, runner.task, hardware, world)
    else:
        move_task(runner.task, hardware.device)


def _loaded_by(task: Task) -> dict[str, Any]:
    weights = {"reloaded_sha256": reloaded_sha256(task)} if task.reloaded else {}
    if task.has_a_past and not weights:
        weights = {"weights_sha256": final_state_sha256(stored_state(task))}
    return weights | ({"options": dict(task.looked_up)} if task.looked_up else {})


def _withheld(path: Path | None, run_dir: Path | None, curriculum: Curriculum) -> Array | None:
    """A run that has begun has its own copy of the list, and its identity refuses other ids."""
    if path is None:
        return None
    if run_dir and (copy := RunFolder(run_dir).without).exists():
        return read_ids(path if path.exists() else copy)
    return read_list(path, curriculum)


def _agree_on(hardware: Hardware, world: World, allow_inexact: bool) -> tuple[Hardware, list[str]]:
    """One gradient backend for all, and the parts of the environment in which the processes differ."""
    environments, backends = zip(*world.gather((hardware.environment(), hardware.gradient_backend)), strict=True)
    mixed: set[str] = set()
    for rank, environment in enumerate(environments):
        changes = differences(environments[0], environment)
        if changes and not allow_inexact:
            raise UserError(
                f"The result would not be exact: {describe(changes, 'on rank 0', f'on rank {rank}')}. "
                "Ask for nodes of one kind, or set run.allow_inexact=true."
            )
        mixed.update(changes)
    return replace(hardware, gradient_backend="gloo") if "gloo" in backends else hardware, sorted(mixed)
