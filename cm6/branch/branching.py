"""Prepares a run from another's checkpoint. It is the folder that its own config would have left, paused there."""

import shlex
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cm6.branch.changes import as_changes
from cm6.branch.placebo import placebo
from cm6.config.loading import config_text, load_config
from cm6.config.settings import OF_BATCHES, Config
from cm6.config.values import deadline_time
from cm6.data.curriculum import Curriculum
from cm6.data.gate import open_verified
from cm6.data.gather import Chains, fed_entries, read_again
from cm6.data.plan import Plan
from cm6.data.withheld import check_meaning, ids_sha256, ids_text, meanings, named_parts, withholding
from cm6.errors import UserError
from cm6.files import atomic_folder, read_json, write_bytes, write_json
from cm6.step.optim.lr_schedule import Phases
from cm6.step.optim.optimizer_set import unchangeable
from cm6.store.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from cm6.store.folder import RunFolder
from cm6.store.identity import check_identity, differences, reacts, run_identity, with_defaults, with_parent
from cm6.store.ledger import Ledger
from cm6.store.lineage import lineage, stored
from cm6.store.losses import files_of, mapped_values
from cm6.store.nested import snapshot
from cm6.store.proof import read_note, write_note
from cm6.store.record import Course, Record, find_curriculum, open_record, read_list
from cm6.store.weights import load_parent
from cm6.tables import printable
from cm6.types import Array

_OF_ONE_RUN = "run.deadline=", "run.stop_after_step="

_NAMING_THEIR_STEPS = "without", "without_from", "changes"
# These decide only which entries and which share of the learning rate each step has.
_BY_STEP = "max_steps", "tail", "warmup_steps", "decay", "decay_fraction", "final_lr_fraction"


def branch(
    run: Path,
    out: Path,
    without: Path | None = None,
    placebo_seed: int | None = None,
    data: Path | None = None,
    overrides: Sequence[str] = (),
    from_step: int | None = None,
    at: int | None = None,
) -> dict[str, Any]:
    """`data` is the branch's curriculum: another, or the parent's own if that has moved.

    With `at`, the settings of training that `overrides` give hold only from that step on, and so does a new list.
    """
    source, new = RunFolder(run), RunFolder(out.resolve())
    source.read_status()
    if at is not None:
        from_step = at if without and from_step is None else from_step
        overrides = as_changes(source, overrides, at) if overrides or not without else ()
    before, overrides = (
        load_config(source.config),
        [*overrides, *[f"train.without_from={from_step}"] * (from_step is not None)],
    )
    config = load_config(source.config, [*_OF_ONE_RUN, *overrides], {"run.data": data} if data else {})
    if config.run.data is None:
        raise UserError("No curriculum is named. Pass --data DIR.")
    if config.train.without != before.train.without:
        without = without or config.train.without
    curriculum = open_verified(config.run.data)
    identity = read_json(source.identity)
    is_the_parents = curriculum.manifest.hashes() == identity["curriculum"]["sha256"]
    parent = open_record(run, config.run.data if is_the_parents else None)
    if not is_the_parents:
        open_verified(find_curriculum(run, identity, None).folder)
    inherited = parent.curriculum.withheld if config.train.without == before.train.without else None
    if inherited is not None and without and config.train.without_from != before.train.without_from:
        raise UserError(
            f"A run can have only one list of excluded samples, and {run} has one that applies from step "
            f"{before.train.without_from:,}. Branch its parent instead."
        )
    _require_its_batches(curriculum, before, config)
    first_entry = Plan.of(curriculum, config.train).cursor(config.train.without_from - 1)
    if inherited is not None:
        check_meaning(curriculum, meanings(parent.curriculum, inherited), source.without)
    ids = _withheld(withholding(curriculum, inherited, first_entry), parent, config, without, placebo_seed)
    uncovered = [] if ids is None else _uncovered_parts(curriculum, ids, parent.curriculum if without else None)
    if from_step is not None and ids is None:
        raise UserError(
            "--from-step says from which step a list of samples is excluded. Name the list with --without FILE."
        )

    values = {"run.data": config.run.data, "run.dir": new.path, "train.without": None if ids is None else new.without}
    config = load_config(source.config, [*_OF_ONE_RUN, *overrides], values).with_absolute_paths()
    parent_sha256 = identity["train"]["init_from"]
    if config.train.init_from != before.train.init_from:
        parent_sha256 = config.train.init_from and load_parent(config.train.init_from).sha256
    loaded = identity.get("loaded") if config.model == before.model else None  # Otherwise only a launch can tell.
    own = run_identity(config, curriculum.manifest, ids_sha256(ids), loaded, reacts(identity))
    child = Course(with_parent(own, parent_sha256), withholding(curriculum, ids, first_entry))
    if config.train.max_steps != before.train.max_steps:
        _require_enough_steps(child)
    if at is not None and at > parent.plan.steps:
        raise UserError(f"--at is {at:,}, and the run has {parent.plan.steps:,} steps. Name one of those.")
    has_own, scheduled = _own_optimizers(source, config)
    if fault := unchangeable(config.train.changed_by(2**63), has_own, scheduled):
        raise UserError(fault)
    step, cause = first_difference(parent, child, scheduled)
    parting = step or parent.plan.steps + 1
    shared = [] if from_the_start(parent, child, scheduled) else _shared_steps(source, parting)
    with atomic_folder(out) as partial:
        _write(RunFolder(partial), new.path, parent, child, config, shared, parting)
    return {
        "first_difference": step,
        "cause": cause,
        "from_step": max(shared, default=0),
        "steps": child.plan.steps,
        "withheld_states": 0 if ids is None else len(ids),
        "parts_not_covered": uncovered,
        "config": str(new.config),
        "dataset": bool(curriculum.manifest.rows.length),
    }


def _own_optimizers(source: RunFolder, config: Config) -> tuple[bool, bool]:
    """Has the task optimizers of its own, and has it schedulers? Its code isn't run to find out."""
    if config.model.built_in or not (kept := source.checkpoint_steps()):
        return False, False
    first = read_checkpoint(source.checkpoint(kept[0]))
    return not set(first["optimizer"]) <= {"adamw", "muon"}, bool(first["schedulers"])


def _require_its_batches(curriculum: Curriculum, before: Config, config: Config) -> None:
    """A dataset's schedule is copied to the branch, so what that has settled can't change."""
    is_listed = curriculum.manifest.rows.steps == "listed"
    settled = (*OF_BATCHES, "lanes") if is_listed else ("tail",) if curriculum.manifest.rows.steps else ()
    if changed := [name for name in settled if getattr(before.train, name) != getattr(config.train, name)]:
        raise UserError(
            f"A branch can't change train.{changed[0]}, because the run's schedule already says where its steps end. "
            "Call cm6.fit with the new batches and a new run_dir."
        )


def _require_enough_steps(child: Course) -> None:
    """`train.max_steps` can only cut a schedule short."""
    wanted, manifest = child.settings.max_steps or 0, child.curriculum.manifest
    if wanted <= child.plan.steps:
        return
    passes = child.plan.epochs_for(wanted, manifest.passes)
    remedy = f"make a mix with {passes:,} epochs (`passes`) of this data (see `cm6 mix`), and name it with --data"
    if manifest.rows.length:
        remedy = f"call cm6.fit with passes={passes} and a new run_dir. train.init_from can take this run's weights"
    raise UserError(
        f"train.max_steps is {wanted:,}, but the schedule ends after step {child.plan.steps:,}, and a branch can't go "
        f"past that. For {wanted:,} steps, {remedy}."
    )


def _withheld(
    curriculum: Curriculum, parent: Record, config: Config, file: Path | None, seed: int | None
) -> Array | None:
    """Those that the parent withholds, and these."""
    if file is None:
        if seed is not None:
            raise UserError(
                "--placebo excludes other samples in place of those on a list. Name the list with --without FILE."
            )
        return curriculum.withheld
    ids = read_list(file, curriculum, made_for=parent.curriculum)
    withholding(curriculum, ids, where=file)
    if seed is not None:
        ids = placebo(curriculum, Plan.of(curriculum, config.train), ids, seed)
    return ids if curriculum.withheld is None else np.union1d(ids, curriculum.withheld)


def _uncovered_parts(curriculum: Curriculum, ids: Array, traced: Curriculum | None) -> list[str]:
    """Those of which the list may know nothing: it has none of their states, and they weren't `traced` just now."""
    covered = {*meanings(curriculum, ids), *(named_parts(traced) if traced else ())}
    return [str(part.folder) for name, part in named_parts(curriculum).items() if name not in covered]


def _shared_steps(source: RunFolder, first_different: int) -> list[int]:
    """The last kept step before the two part, after step 0 if that is kept too."""
    kept = [step for step in source.checkpoint_steps() if step < first_different]
    if not kept:
        raise UserError(
            f"The branch first differs at step {first_different:,}, and {source.path} keeps no checkpoint before it. "
            "Train the new config from the start, and set run.keep_every to keep more checkpoints to branch from."
        )
    return [step for step in kept if step in (0, kept[-1])]


def _write(
    folder: RunFolder, home: Path, parent: Record, child: Course, config: Config, steps: list[int], first_different: int
) -> None:
    source = parent.folder
    write_json(folder.identity, child.identity)
    write_bytes(folder.config, config_text(config).encode())
    if child.curriculum.withheld is not None:
        write_bytes(folder.without, ids_text(child.curriculum.withheld))
    if child.curriculum.manifest.rows.length:
        shutil.copytree(child.curriculum.folder, folder.schedule)
    step = max(steps, default=0)
    folder.write_status("paused", step, child.plan.cursor(step), f"branched from {source.path.resolve()}")
    if not steps:
        return
    folder.checkpoint(0).parent.mkdir()
    for kept in steps:
        checkpoint = read_checkpoint(source.checkpoint(kept))
        check_identity(checkpoint["identity"], parent.identity, source)
        write_checkpoint(folder.checkpoint(kept), _as_the_childs(checkpoint, parent, child, config.run.deadline))
        if kept + 1 < first_different and (note := read_note(source.checkpoint(kept))):
            write_note(folder.checkpoint(kept), note)
    weighted = source.weights.exists()
    for theirs, ours in zip(files_of(source, weighted), files_of(folder, weighted), strict=True):
        write_bytes(ours, mapped_values(theirs)[: child.plan.cursor(step)].data)
    if ancestors := lineage(source.path, parent.identity):
        write_json(folder.lineage, stored(ancestors, home))
    folder.tensorboard.mkdir()
    for events in filter(Path.is_file, source.tensorboard.rglob("*")):  # The first launch cuts them back.
        (copy := folder.tensorboard / events.relative_to(source.tensorboard)).parent.mkdir(parents=True, exist_ok=True)
        write_bytes(copy, events.read_bytes())


def _as_the_childs(checkpoint: Checkpoint, parent: Course, child: Course, deadline: str | None) -> Checkpoint:
    cursor, ledger = child.plan.cursor(checkpoint["step"]), Ledger(child.curriculum)
    ledger.assume(cursor)
    metrics = checkpoint["metrics"]
    if parent.identity["curriculum"] != child.identity["curriculum"]:
        metrics = metrics | {"validations": {}, "probes": {}}  # They may have been of other rows.
    exposures = ledger.reconciled(cursor) | {"entries_not_trained": child.plan.schedule_entries - cursor}
    return checkpoint | {
        "identity": child.identity,
        "terminal": False,
        "ended": None,
        "deadline": deadline_time(deadline, time.time()) if deadline else None,
        "deadline_setting": deadline,
        "exposures": snapshot(exposures),
        "breakdown": ledger.breakdown(),
        "metrics": metrics,
    }


# For people, where the report's `cause` is not plain.
_CAUSE_TEXTS = {"an entry": "the samples that it trains on", "the content of a row": "the content of a sample"}


def render_branch(report: dict[str, Any]) -> str:
    step = report["first_difference"]
    parting = (
        f"It first differs from its parent at step {step:,}, in {_CAUSE_TEXTS.get(report['cause'], report['cause'])}."
        if step
        else "It differs from its parent in no step."
    )
    withheld = f" It excludes {report['withheld_states']:,} sample(s)." * bool(report["withheld_states"])
    if parts := report["parts_not_covered"]:
        withheld += (
            f"\n\nWARNING: the list has no sample of {printable(', '.join(parts))}. A part that is newer than the "
            "list may bring the same games or documents back. Run `cm6 trace --csv` on this branch, and branch it "
            "again with the new list."
        )
    how = f"torchrun --nproc_per_node=2 -m cm6 train --config {shlex.quote(report['config'])}"
    if report["dataset"]:
        how = f"cm6.fit(task, data, {str(Path(report['config']).parent)!r}, ...), as before but with no settings"
    return (
        f"The branch resumes from step {report['from_step']:,} of {report['steps']:,}. {parting}{withheld}\n\nTo "
        f"train it:\n\n    {how}"
    )


def from_the_start(first: Course, second: Course, scheduled: bool = False) -> list[str]:
    """The settings by which the two don't even share a step 0. A task's own schedulers may go by any of them."""
    changes = differences(with_defaults(first.identity), with_defaults(second.identity))
    by_step = tuple(f"train.{name}" for name in (*_NAMING_THEIR_STEPS, *(() if scheduled else _BY_STEP)))
    # Other data has another validation set, and a task may steer by that.
    of_data = () if reacts(first.identity) else ("curriculum.sha256",)
    settings = [name for name in changes if name not in by_step and not name.startswith(of_data)]
    return settings or (["the number of steps"] if scheduled and first.plan.steps != second.plan.steps else [])


def first_difference(first: Course, second: Course, scheduled: bool = False) -> tuple[int | None, str]:
    """The step, and what differs at it. None if the two are one run."""
    if settings := from_the_start(first, second, scheduled):
        return 1, ", ".join("what model.options load" if name == "loaded" else name for name in settings)
    sides = [(course.curriculum, course.plan, course.settings) for course in (first, second)]
    same_rows = first.curriculum.manifest.hashes() == second.curriculum.manifest.hashes()
    begun, steps = Chains.begun(0, first.settings.lanes), [plan.steps for _, plan, _ in sides]
    phases = [Phases(settings, plan) for _, plan, settings in sides]
    for step in range(1, min(steps) + 1):
        if changed := differences(first.settings.changed_by(step), second.settings.changed_by(step)):
            return step, ", ".join(f"train.{name}" for name in changed)
        ours, theirs = (fed_entries(curriculum, plan.entries(step)) for curriculum, plan, _ in sides)
        if not np.array_equal(ours, theirs):
            return step, "an entry"
        if len({one.lr_scale(step) for one in phases}) > 1:
            return step, "the learning rate"
        in_doubt = not same_rows or (ours[0] < 0).any()  # A blank row may be another's.
        if in_doubt and len({read_again(curriculum, plan, begun, step - 1, step) for curriculum, plan, _ in sides}) > 1:
            return step, "the content of a row"
    return (min(steps) + 1, "the number of steps") if steps[0] != steps[1] else (None, "nothing")
