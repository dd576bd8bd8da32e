"""One question to one run, in stages: refuse what can't be answered, keep the run's states, walk back, and rerun."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from cm6.blame.targets import Scorer, Target
from cm6.blame.walk.adjoint import Adjoint, Walk
from cm6.blame.walk.averages import Averages
from cm6.blame.walk.credits import Credits
from cm6.blame.walk.curvature import Curvature
from cm6.blame.walk.history import History, Recorder, intervals_of
from cm6.blame.walk.precision import in_fp32
from cm6.blame.walk.scaling import Scaling
from cm6.errors import UserError
from cm6.reruns.opening import Opened
from cm6.reruns.rerun import Rerun, Reruns, size_of
from cm6.run.trainer import Trainer
from cm6.store.checkpoint import Checkpoint
from cm6.store.identity import differences
from cm6.store.nested import quick_hash
from cm6.task import overrides
from cm6.types import Array

_ANSWERS_SHARE, _RERUN_SHARE, _GENERATORS_SHARE = 0.1, 0.35, 0.01  # of the disk, at most


@dataclass(frozen=True)
class _Start:
    """What is known of a target from the run's end."""

    loss: float
    key: str
    followers: list[int]  # that it reads


def _require_a_plain_step(trainer: Trainer) -> None:
    task, traits = trainer.task, trainer.context.traits
    obstacles = {
        "has its own optimize": overrides(task, "optimize"),
        "carries values from one batch to the next": bool(task.carried),
        'gives one loss for a batch. Train with one for each sample, as from reduction="none"': traits.gives_a_mean,
        "has its samples reordered, as by a collate function that sorts them": not trainer.state.knows_rows,
    }
    if found := [obstacle for obstacle, is_there in obstacles.items() if is_there]:
        raise UserError(f"blame can't follow a task that {found[0]}.")


class Inquiry:
    """Every process makes one, and calls its methods in the same order."""

    def __init__(self, opened: Opened, end: Checkpoint, first: int, disk: float) -> None:
        """It is about the steps from `first` to that of `end`, and may use `disk` bytes."""
        again = opened.again
        trainer, context = again.trainer, again.trainer.context
        self._trainer, self.context, self.steps = trainer, context, range(first, end["step"] + 1)
        self._progress, self.folder = opened.progress, opened.folder
        _require_a_plain_step(trainer)
        self._reruns = Reruns(again, end, _RERUN_SHARE * disk)
        scaling = Scaling(trainer)
        averages = Averages(trainer, self._changed_weights())
        scaling.require_the_same_weights()
        self._recorder = Recorder(trainer, self._reruns, end, scaling, averages, _GENERATORS_SHARE * disk)
        self._scorer = Scorer(trainer, [*scaling.weights, *averages.followers])
        self._curvature = Curvature(trainer)
        self._walk = Walk(trainer, scaling, averages, self._curvature)

        # The walk and the reruns never save at the same time. A new file is written beside the old.
        walk_bytes, state_bytes = 2 * size_of([scaling.weights, averages.followers]), self._recorder.state_bytes
        unfinished, self._answer_bytes = max(self._reruns.disk, walk_bytes), _ANSWERS_SHARE * disk
        room = disk * (1 - _ANSWERS_SHARE - 3 * _GENERATORS_SHARE) - unfinished
        if not room >= state_bytes:
            enough = 2 * (state_bytes + walk_bytes) / 1e9
            raise UserError(f"blame needs more disk for this run. Raise --disk to {enough:.2g}.")
        self._intervals = intervals_of(self.steps, state_bytes, room)
        self._needed_bytes = unfinished + len(self._intervals) * state_bytes
        self._states_key = quick_hash([self._reruns.key, first, len(self._intervals)])[:16]

    def _changed_weights(self) -> dict[str, Tensor]:
        """Those that `after_step` may have changed, as they were before. The model is left at the run's end."""
        runner, before = self.context.runner, None
        start = self._reruns.start_before(self.steps[0])
        if overrides(runner.task, "after_step") or overrides(runner.task, "after_validation"):
            self._reruns.restore(start)
            before = runner.checksums()
        self._reruns.restore(self.steps[-1])
        own = list(differences(before, runner.checksums())) if before else []
        changed = {name for names in self.context.world.gather(own) for name in names}
        earlier = self._reruns.read(start)["model"] if changed else {}
        return {name: value for name, value in earlier.items() if name in changed}

    def ask(self, targets: Sequence[Target]) -> None:
        """Refuse a target that can't be answered. This is quick."""
        self.targets, self._starts = targets, list[_Start]()
        with in_fp32(self.context.runner):
            for target in reversed(targets):
                loss, adjoint = self._scorer.loss(target), self._adjoint(target)
                size = self._curvature.norm([*adjoint.of_trained, *adjoint.of_followers.values()])
                if not math.isfinite(loss + size):
                    raise UserError(f"The loss on {target.about} or its gradient is not finite, or has no weight.")
                if not size:
                    raise UserError(f"The loss on {target.about} has no gradient: no trained weight changes it.")
                key = self.context.world.from_leader(lambda: quick_hash([self._states_key, loss, size])[:16])  # noqa: B023
                self._starts.insert(0, _Start(loss, key, list(adjoint.of_followers)))
            self._first: tuple[Adjoint, float] | None = adjoint, self._walk.move_length(adjoint)
        self.losses = np.array([start.loss for start in self._starts])
        self.key = quick_hash([start.key for start in self._starts])[:16]

    def _adjoint(self, target: Target) -> Adjoint:
        return self._walk.start(self._scorer.gradient(target), self.steps[-1])

    @contextmanager
    def at_work(self) -> Iterator[None]:
        """Round the long stages."""
        with self.folder.at_work(self.key, self._progress.say, self._answer_bytes):
            self.folder.require_room(self._needed_bytes)
            yield

    @cached_property
    def _history(self) -> History:
        read = {index for start in self._starts for index in start.followers}
        folder = self.folder.only("states", self._states_key)
        return self._recorder.history(folder, self._intervals, read, self._progress)

    def credits(self) -> list[Credits]:
        """For each target, from the folder if an earlier command has worked them out."""
        files, none = self._reruns.files, Credits.none(self.context, self.steps)
        paths = [self.folder.answers / f"{start.key}.safetensors" for start in self._starts]
        missing = {path: number for number, path in reversed(list(enumerate(paths))) if not files.are_sound([path])}
        self._progress.expect(len(missing) * len(self.steps) * self._curvature.cost)
        for path, number in reversed(missing.items()):
            history, saved = self._history, self.folder.unfinished(self.key) / f"walk-{number}.safetensors"
            if number:
                self._first = None
                self._reruns.restore(self.steps[-1])
            with in_fp32(self.context.runner):
                adjoint = self._first[0] if self._first else self._adjoint(self.targets[number])
                length = self._first[1] if self._first else self._walk.move_length(adjoint)
                credits = self._walk.back_through(history, adjoint, length, saved, self._progress)
            files.write(path, credits.stored() | {"is_exact": history.is_exact})
            files.remove(saved)
        self._first, stored = None, list(map(files.read, paths))
        self._replay_was_exact = all(one["is_exact"] for one in stored)
        return list(map(none.with_stored, stored))

    @cached_property
    def _is_exact(self) -> bool:
        """The replay may have been another launch's, under other settings of the libraries."""
        return self._replay_was_exact and self._reruns.repeats_step_after(self._reruns.start_before(self.steps[0]))

    def real_changes(self, from_step: int, ids: Array, targets: Sequence[int]) -> Array:
        """Of those targets, in a rerun without these states from that step on."""
        rerun, baseline = self._reruns.without(ids, from_step, self._is_exact)
        before = self._losses_after(baseline, range(len(self.targets))) if baseline else self.losses
        self._progress.skip(self.steps.stop - from_step)  # which the check has expected of it
        return self._losses_after(rerun, targets) - before[list(targets)]

    def _losses_after(self, rerun: Rerun, targets: Sequence[int]) -> Array:
        def losses() -> list[float]:
            with in_fp32(self.context.runner):
                return [self._scorer.loss(self.targets[number]) for number in targets]

        self._progress.expect(self.steps[-1] - rerun.start)
        kept_in = self.folder, self.key, self._progress, "checking the answer with reruns"
        return np.array(self._reruns.result(rerun, list(targets), losses, *kept_in))
