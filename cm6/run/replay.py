"""Builds a stored run again to take its steps once more, for `replay`, `verify` and `blame`. Nothing is written."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import numpy as np
from tqdm import tqdm

from cm6.config.loading import load_config
from cm6.data.curriculum import Curriculum
from cm6.data.items import SAME_DATA, Datasets
from cm6.data.manifest import read_manifest
from cm6.distributed.world import join_world
from cm6.errors import UserError
from cm6.files import read_json
from cm6.model.importing import kind_of, permitted_task
from cm6.run.context import build_context
from cm6.run.trainer import Trainer
from cm6.step.train_step import Outcome
from cm6.store.checkpoint import Checkpoint, read_checkpoint
from cm6.store.divergence import first_differing_step, first_differing_value
from cm6.store.folder import RunFolder
from cm6.store.identity import check_identity, describe, differences, with_parent
from cm6.store.losses import Exposures, read_losses
from cm6.task import Task
from cm6.types import Scores
from cm6.upgrades import corrections_text, recounted_measures, without_measures

_STRETCH = 20  # steps that are recorded together
_PATIENCE = timedelta(seconds=30)  # A script may call blame on rank 0 alone.


@dataclass(frozen=True)
class Divergence:
    step: int | None  # the first whose losses or gradient differ
    value: str | None  # the first of the checkpoint that does

    def __str__(self) -> str:
        found = [f"step {self.step:,} gives another loss or gradient"] if self.step else []
        return ", and ".join(found + ([f"{self.value} comes out differently"] if self.value else []))


@dataclass(frozen=True)
class Replay:
    folder: RunFolder
    trainer: Trainer
    reacted_to: dict[int, Scores] = field(default_factory=dict)  # the validations that were a part of training

    def validate(self) -> Scores:
        """As the run did at the present step, before its `after_validation`."""
        trainer = self.trainer
        if trainer.step not in self.reacted_to:
            return trainer.validate()
        scores = trainer.state.validations[trainer.step] = self.reacted_to[trainer.step]
        return scores

    def take(
        self,
        steps: range,
        curriculum: Curriculum | None = None,
        before: Callable[[int], None] = lambda _: None,
        midway: Callable[[], None] = lambda: None,
    ) -> Iterator[tuple[int, Outcome]]:
        """Take these steps from the model's present state, and record none of them.

        `curriculum` may withhold other states than the run's. `before` is called with each step's number, and
        `midway` while the step's gradient is in place.
        """
        trainer = self.trainer
        feeder = replace(trainer.feeder, curriculum=curriculum or trainer.context.curriculum)
        with feeder.batches(steps.start, steps.stop - 1) as batches:
            for batch in batches:
                before(batch.step)
                outcome = trainer.train_step(batch, midway)
                if trainer.reacts_at(batch.step):
                    self.reacted_to[batch.step] = trainer.validator.validate(trainer.context.curriculum)
                    trainer.react(batch.step, self.reacted_to[batch.step])
                yield batch.step, outcome

    def run_to(self, last: int) -> int | None:
        """Go on with the run. Return the first step that gives other losses than those on file, if one does."""
        trainer, wrong = self.trainer, list[int]()
        steps = range(trainer.step + 1, last + 1)
        for step, outcome in tqdm(self.take(steps), "replay", len(steps), unit=" steps", disable=None, delay=5):
            trainer.count_as_taken(outcome)
            if (step % _STRETCH == 0 or step == last) and (exposures := trainer.record()):
                wrong += self._unlike_the_file(exposures)[:1]
        return int(trainer.context.plan.step_of(wrong[0])) if wrong else None

    def _unlike_the_file(self, exposures: Exposures) -> list[int]:
        entries = exposures.start + np.arange(len(exposures.ids))
        pairs = zip(read_losses(self.folder, entries).recorded(), exposures.rows.recorded(), strict=False)
        return entries[np.any([(stored != again) & ~np.isnan(stored) for stored, again in pairs], axis=0)].tolist()

    def divergence_from(self, kept: Checkpoint) -> Divergence | None:
        """Go on to its step, and compare all that training decides."""
        trainer, validations = self.trainer, kept["metrics"]["validations"]
        trainer.state.take_traits(kept["traits"])
        on_file, again = self.run_to(kept["step"]), trainer.checkpoint()
        again = again or {
            **kept,
            **trainer.state.model.snapshot(),
        }  # All but the leader have only their shards to compare.
        found = first_differing_step(kept, again) or on_file, first_differing_value(kept, again)
        step, value = next(filter(any, trainer.context.world.gather(found)), found)
        if not (step or value) and kept["step"] in validations:
            both, recounted = (self.validate(), validations[kept["step"]]), recounted_measures(kept)
            now, then = (without_measures(scores, recounted) for scores in both)
            value = f"the validation of step {kept['step']:,}" if now != then else None
        return Divergence(step, value) if step or value else None


@contextmanager
def open_replay(
    folder: RunFolder,
    data: Path | Datasets | None,
    task: type[Task] | str | None,
    trust_code: bool,
    device: str | None = None,
    processes: Literal["one", "all if sharded", "all that come"] = "one",
    allow_inexact: bool = False,
) -> Iterator[Replay]:
    """At step 0, as the seed makes it. `device` takes the place of the run's own `run.device`.

    `processes` says which of a torchrun's processes share the work.
    """
    identity, named = read_json(folder.identity), load_config(folder.config).model.kind
    chosen = permitted_task(named, task, trust_code)
    path, datasets = (None, data) if isinstance(data, Datasets) else (data, None)
    given = {
        "run.data": path,
        "run.device": device,
        "run.allow_inexact": allow_inexact,
        "model.kind": kind_of(task) if isinstance(task, type) else task,
    }
    own = {"run.stage_dir": None, "train.without": folder.without if identity["train"].get("without") else None}
    config = load_config(folder.config, values=own | {key: value for key, value in given.items() if value})
    if datasets and config.run.data and datasets.lacks_a_part(read_manifest(config.run.data)):
        raise UserError(SAME_DATA)
    alone = processes == "one" or (processes == "all if sharded" and not config.train.shard)
    patience = _PATIENCE if processes == "all that come" else None
    with join_world(timedelta(minutes=config.run.timeout_minutes), alone, patience) as world:
        context = build_context(config, world, chosen, datasets)
        check_identity(identity, with_parent(context.identity, identity["train"]["init_from"]), folder)
        yield Replay(folder, Trainer(context, identity))


def replay(
    run: Path, first: int | None, last: int | None, data: Path | None, task: str | None, trust_code: bool
) -> dict[str, Any]:
    """By default, from the last checkpoint but one to the last."""
    folder = RunFolder(run)
    folder.read_status()
    kept = folder.checkpoint_steps()
    last = max(kept, default=0) if last is None else last
    first = max((step for step in kept if step < last), default=last) if first is None else first
    if first not in kept or last not in kept or first >= last:
        raise UserError(
            f"A replay needs two kept checkpoints, the earlier one first. {run} has steps {kept}; "
            "run.keep_last and run.keep_every decide which are kept."
        )
    start, end = read_checkpoint(folder.checkpoint(first)), read_checkpoint(folder.checkpoint(last))
    with open_replay(folder, data, task, trust_code, processes="all if sharded") as again:
        check_identity(start["identity"], again.trainer.state.identity, folder)
        again.trainer.restore(start)
        found = again.divergence_from(end)
        return {
            "status": "FAIL" if found else "PASS",
            "rank": again.trainer.context.world.rank,
            "from_step": first,
            "to_step": last,
            "step": found and found.step,
            "tensor": found and found.value,
            "environment_changes": differences(end["environment"], again.trainer.context.hardware.environment()),
            "corrections": again.trainer.corrections(start["environment"]["cm6"]),
        }


def render_replay(report: dict[str, Any]) -> str:
    interval = f"steps {report['from_step'] + 1:,} to {report['to_step']:,}"
    if report["status"] == "PASS":
        return (
            f"PASS: {interval} give the same weights, optimizer state, random state and record of trained samples "
            "again."
        )
    notes = (
        corrections_text(report["corrections"]) if report["corrections"] else "",
        describe(report["environment_changes"], "in the run", "here"),
    )
    found = Divergence(report["step"], report["tensor"])
    return f"FAIL: {interval} are not bitwise identical when recomputed: {found}." + "".join(
        f" Note that {note}." for note in notes if note
    )
