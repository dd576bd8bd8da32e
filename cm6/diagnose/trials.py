"""The short reruns of a diagnosis. Each starts from a kept state near the jump, and its result is kept too."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cm6.blame.walk.passes import Passes
from cm6.data.gather import fed_entries
from cm6.diagnose.jumps import level_of
from cm6.distributed.dtensors import exact_norm
from cm6.feed.prefetch import Batch
from cm6.hardware.randomness import Purpose, seeded_state
from cm6.reruns.opening import Opened
from cm6.reruns.rerun import Rerun, Reruns
from cm6.run.recording import taken_in
from cm6.step.train_step import Outcome
from cm6.store.nested import quick_hash
from cm6.types import Array

_PROBED_SAMPLES, _MOST_PROBED_STEPS = 64, 4
_DOING = "narrowing the cause down"


@dataclass(frozen=True)
class Course:
    """What some steps gave. Each dict is by step."""

    levels: dict[int, float]  # of the loss on the step's own samples
    means: dict[int, float]
    norms: dict[int, float]  # of its gradient. It is infinite where a loss or the gradient isn't finite.
    probed: dict[int, float]  # the loss on the probe after it, and under the step before the first, before them all

    def damage(self, since: float | None = None, before: float = math.inf) -> float:
        """How far the probe's loss has risen `before` some step, by default from its lowest until then."""
        if any(norm == math.inf for step, norm in self.norms.items() if step < before):
            return math.inf
        losses = np.array([loss for step, loss in self.probed.items() if step < before])
        return float(np.max(losses - (np.minimum.accumulate(losses) if since is None else since), initial=0))


class Trials:
    """Every process calls its methods."""

    def __init__(self, opened: Opened, reruns: Reruns, key: str) -> None:
        self._trainer, self._reruns, self._progress = opened.again.trainer, reruns, opened.progress
        self._answers, self._work, self._key = opened.folder.answers, opened.folder.unfinished(key), key
        self._passes = Passes(self._trainer, [], self._trainer.context.settings, self._trainer.context.traits)
        self._probe_steps, self._probe = range(0), list[Batch]()
        self.cost = 0.0  # in steps, of which a forward pass alone is a third

    def samples_of(self, step: int) -> list[int]:
        """Those that the run fed."""
        context = self._trainer.context
        ids = fed_entries(context.curriculum, context.plan.entries(step))[0]
        return list(dict.fromkeys(ids[ids >= 0].tolist()))

    def replay(self, start: int, last: int) -> Course:
        """The run itself from that checkpoint, until a step isn't finite."""

        def replayed() -> Course:
            notes: dict[str, Any] = {"rows": []}
            for step, outcome in self._reruns.take(Rerun(start, last=last), self._work / "replay.safetensors", notes):
                notes["rows"].append(self._row(step, outcome))
                if notes["rows"][-1][-1] == math.inf:
                    break
            return _course(notes["rows"], {})

        return self._kept_course(["replay", start, last], replayed)

    def look_at(self, steps: range, checkpoint: int) -> None:
        """Later trials are of these steps, and come from that checkpoint. The probe is the samples just before."""
        plan = self._trainer.context.plan
        count = min(_MOST_PROBED_STEPS, -(-_PROBED_SAMPLES // plan.step_size))
        first = steps.start - count if steps.start > count else min(steps.stop, plan.steps + 1 - count)
        self._first, self._checkpoint = steps.start, checkpoint
        self._probe_steps, self._probe = range(max(1, first), min(first + count, plan.steps + 1)), []

    @property
    def other_step(self) -> int:
        """One whose samples have done no harm."""
        return self._probe_steps[-1]

    def course(
        self, steps: range, without: Iterable[int] = (), origin: int | None = None, probed: Sequence[int] = ()
    ) -> Course:
        """Of those steps, without those samples. The probe is scored after the `probed` steps.

        The model starts as it was after the step `origin`, by default the one before them.
        """
        ids, start = _sorted(without), steps.start - 1 if origin is None else origin

        def taken() -> Course:
            self._go_to(start, ids)
            rows, losses = [], {steps.start - 1: self._probed()} if probed else {}
            for step, outcome in self._steps(steps, ids):
                rows.append(self._row(step, outcome))
                if rows[-1][-1] == math.inf:
                    break
                losses |= {step: self._probed()} if step in probed else {}
            return _course(rows, losses)

        asked = [self._first, self._checkpoint, start, steps.start, steps.stop, ids.tolist(), list(probed)]
        return self._kept_course(asked, taken)

    def layer_norms(self, step: int, without: Iterable[int], origin: int) -> dict[str, float]:
        """Of each module's own gradient in that step."""
        norms, group, ids = dict[str, float](), self._trainer.context.runner.shards_in, _sorted(without)

        def note() -> None:
            for name, module in self._trainer.task.named_modules():
                if own := [one.grad for one in module.parameters(recurse=False) if one.grad is not None]:
                    norms[name] = float(exact_norm(own, group) if group else torch.nn.utils.get_total_norm(own))

        def taken() -> dict[str, float]:
            self._go_to(origin, ids)
            self._progress.advance(_DOING, len(list(self._steps(range(step, step + 1), ids, note))))
            return norms

        return self._kept(["layers", self._first, self._checkpoint, step, ids.tolist(), origin], taken)

    def _kept_course(self, asked: list[Any], take: Callable[[], Course]) -> Course:
        return Course(**self._kept(asked, lambda: vars(take())))

    def _kept(self, asked: list[Any], work: Callable[[], Any]) -> Any:
        files, path = self._reruns.files, self._answers / f"{self._key}-{quick_hash(asked)[:16]}.safetensors"
        if (known := files.read(path)) is None:
            files.is_due(0)  # A batch job may want to pause after this.
            files.write(path, known := {"result": work()})
        return known["result"]

    def _steps(
        self, steps: range, ids: Array, midway: Callable[[], None] = lambda: None
    ) -> Iterator[tuple[int, Outcome]]:
        return self._reruns.steps(steps, self._sparing_batch_norm(steps, ids), midway=midway)

    def _sparing_batch_norm(self, steps: range, ids: Array) -> Array:
        """A sample that would be left alone in its lane goes too, since the task may fail on a batch of one."""
        context = self._trainer.context
        for step in steps if self._trainer.state.rows_interact and len(ids) else ():
            for lane in fed_entries(context.curriculum, context.plan.entries(step))[0]:
                if len(left := lane[(lane >= 0) & ~np.isin(lane, ids)]) == 1 < np.sum(lane >= 0) - 1:
                    ids = np.union1d(ids, left)
        return ids

    def _go_to(self, step: int, ids: Array) -> None:
        """Give the model its state after that step, had it lacked those samples in the steps that are looked at."""
        reruns, steps = self._reruns, range(self._first, step + 1)
        if step < self._first - 1 or (step == self._first - 1 and step in reruns.checkpoints):
            self._from_a_checkpoint(step, self._work / "earlier.safetensors")
        elif not steps:
            self._from_a_checkpoint(step, self._work / "first.safetensors")
        else:
            ids = np.intersect1d(ids, [sample for one in steps for sample in self.samples_of(one)]).astype(np.int64)
            key, file = [self._first, step, ids.tolist()], self._work / "latest.safetensors"
            if not self._restored(file, key):
                self._go_to(self._first - 1, ids)
                for _ in self._steps(steps, ids):
                    self._count(1)
                reruns.files.write(file, {"key": key} | reruns.present_state())

    def _from_a_checkpoint(self, step: int, file: Path) -> None:
        reruns = self._reruns
        if step in reruns.checkpoints:
            reruns.restore(step)
        elif not self._restored(file, [step]):
            for _ in reruns.take(Rerun(reruns.start_before(step), last=step), self._work / "way.safetensors"):
                self._count(1)
            reruns.files.write(file, {"key": [step]} | reruns.present_state())

    def _restored(self, file: Path, key: list[Any]) -> bool:
        if (saved := self._reruns.files.read(file)) is None or saved["key"] != key:
            return False
        self._reruns.restore_state(saved)
        return True

    def _count(self, steps: float) -> None:
        self.cost += steps
        self._progress.advance(_DOING, steps)

    def _row(self, step: int, outcome: Outcome) -> tuple[int, float, float, float]:
        self._count(1)
        taken = taken_in([outcome], step, self._trainer.context, self._trainer.state.knows_rows)
        rows, norm = taken.values[(taken.ids >= 0) & taken.values.counted], outcome.gradient_norm.item()
        losses = rows.values["loss"]
        is_finite = math.isfinite(norm) and (outcome.values is None or bool(np.isfinite(losses).all()))
        if not is_finite:
            return step, math.nan, math.nan, math.inf
        return step, level_of(losses), rows.means()["loss"], norm

    def _probed(self) -> float:
        """In training mode, since an EMA or BatchNorm's statistics would hide what has just happened."""
        context = self._trainer.context
        if not self._probe:
            with replace(self._trainer.feeder, padding="none").batches_of(self._probe_steps) as batches:
                self._probe = list(batches)
        own: list[list[Tensor]] = [[] for _ in self._passes.lanes]
        for batch in self._probe:
            seeds = ((Purpose.TRIAL, batch.step, lane) for lane in self._passes.lanes)
            states = [seeded_state(context.settings.seed, key, context.hardware.device) for key in seeds]
            stand_in = context.preflight.first_batch() if context.runner.sharding else (None, 0)
            with self._passes.of(None, stand_in):
                lanes = context.runner.with_autograd_if_need_be(lambda: self._passes.losses(batch, states))  # noqa: B023
            for totals, lane in zip(own, lanes, strict=True):
                totals.append(lane.totals().cpu() if lane else torch.zeros(2, dtype=torch.float64))
        self._count(len(self._probe) / 3)
        loss, weight = np.sum(context.world.by_lane([torch.stack(totals).tolist() for totals in own]), (0, 1))
        return float(np.nan_to_num(loss / weight, nan=math.inf, posinf=math.inf)) if weight else 0


def _sorted(ids: Iterable[int]) -> Array:
    return np.unique(np.fromiter(ids, np.int64))


def _course(rows: Sequence[Sequence[Any]], probed: dict[int, float]) -> Course:
    levels, means, norms = ({row[0]: row[column] for row in rows} for column in (1, 2, 3))
    return Course(levels, means, norms, probed)
