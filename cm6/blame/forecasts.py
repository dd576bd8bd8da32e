"""Walks a run backward for the forecasts, checks them by reruns, and keeps its progress so that it can carry on."""

import io
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

import cm6
from cm6.blame.targets import Target
from cm6.blame.timeline import Timeline
from cm6.blame.twin import Twin, size_of
from cm6.data.gather import fed_entries
from cm6.data.passes import shuffled
from cm6.errors import UserError, whole
from cm6.files import atomic_write, lock
from cm6.store.checkpoint import Checkpoint, quick_hash
from cm6.train.recomputation import Recomputation
from cm6.types import Array, Report

LEAST_LDS, LEAST_SLOPE = 0.7, 0.1

_SET_SHARE = 0.01  # of the states, in each rerun
_CALM, _WILD = 10, 1e6  # growth of the backward pass: up to where forecasts tend to hold, and where it is given up
_SAVE_SECONDS = 60


@dataclass(frozen=True)
class Forecasts:
    states: Array  # those that the steps fed, ascending
    values: Array  # by target and state
    losses: Array  # by target
    check: Report | None
    steps: range
    holds_from: int | None = None  # if the check has failed, a later step from which it passes
    growth: float = 1  # of the backward pass, at most

    @property
    def failed(self) -> bool:
        return bool(self.check and not self.check["passed"])


def forecast(again: Recomputation, end: Checkpoint, target: Target, first: int, reruns: int, disk: float) -> Forecasts:
    """`disk` is in GB."""
    steps = range(whole("--from-step", first, end["step"], least=1), end["step"] + 1)
    if whole("--check", reruns, 10_000) in (1, 2):
        raise UserError("--check needs 3 reruns or more to rank them, or 0 for an answer that is not checked.")
    training = again.training
    twin = Twin(training)
    training.restore(end)
    if training.setup.settings.without_from > first:
        raise UserError(
            f"The run withholds from step {training.setup.settings.without_from:,}. Give that as --from-step."
        )
    losses, adjoints = twin.measure(target, with_adjoints=True)
    if not (np.isfinite(losses).all() and 0 < size_of(adjoints) < np.inf):
        raise UserError(f"The loss on {target.about} is not finite, or doesn't depend on the trained weights.")
    key = quick_hash([cm6.__version__, end["checksum"]["model"], end["identity"], first, losses.tolist(), adjoints])
    with _scratch(again.folder.path / "blame", key[:16]) as (file, scratch):
        timeline = Timeline(again, end, scratch, min(disk * 1e9, shutil.disk_usage(scratch).free * 0.8))
        work = _Work(again, timeline, twin, target, losses, steps, file, adjoints)
        return work.answer(reruns)


@contextmanager
def _scratch(folder: Path, key: str) -> Iterator[tuple[Path, Path]]:
    """The file of a question's progress, and an empty folder."""
    folder.mkdir(exist_ok=True)
    with (folder / f"{key}.lock").open("ab") as held:
        if not lock(held):
            raise UserError(f"Another command is answering this question in {folder}. Wait for it.")
        for left in folder.glob(f"{key}-*"):
            shutil.rmtree(left)
        for left in folder.glob(f".{key}.*"):
            left.unlink()
        with tempfile.TemporaryDirectory(prefix=f"{key}-", dir=folder) as scratch:
            yield folder / f"{key}.pt", Path(scratch)


class _Work:
    def __init__(
        self,
        again: Recomputation,
        timeline: Timeline,
        twin: Twin,
        target: Target,
        losses: Array,
        steps: range,
        file: Path,
        adjoints: Any,
    ) -> None:
        self._timeline, self._twin, self._target, self._losses, self._steps = timeline, twin, target, losses, steps
        self._plan, self._file, self._saved = again.training.setup.plan, file, time.monotonic()
        self._start = self._plan.cursor(steps[0] - 1)
        self._ids = fed_entries(again.training.setup.curriculum, np.arange(self._start, self._plan.cursor(steps[-1])))[
            0
        ]
        self._done: dict[str, Any] = {
            "adjoints": adjoints,
            "sizes": [size_of(adjoints)],  # of those, from the end back
            "by_entry": torch.zeros(target.count, len(self._ids), dtype=torch.float64),
            "changes": {},  # that the reruns gave, by their first step
        }
        if file.exists():
            self._done = torch.load(file, weights_only=True)
            print(f"cm6: note: carrying on from {file}.", file=sys.stderr)

    def _save(self, every: float = 0) -> None:
        if (started := time.monotonic()) > self._saved + every:
            torch.save(self._done, content := io.BytesIO())
            with atomic_write(self._file) as file:
                file.write(content.getbuffer())
            self._saved = time.monotonic() + 20 * (time.monotonic() - started)

    def answer(self, reruns: int) -> Forecasts:
        if self._done["adjoints"]:
            self._walk(reruns)
        steps, growths = self._steps, np.maximum.accumulate(self._done["sizes"]) / self._done["sizes"][0]
        reached = len(growths) > len(steps) and growths[-1] < _WILD
        check = self._check(steps[0], reruns) if reached and reruns else None
        check = check if reached else {"passed": False, "reruns": 0, "lds": None, "slope": None}
        later, length = None, min(len(steps) // 2, max(1, int((growths < _CALM).sum()) - 1))
        while check and not check["passed"] and length and not later:
            later, length = steps[-length] if self._check(steps[-length], reruns or 8)["passed"] else None, length // 2
        return Forecasts(*self._by_state(steps[0]), self._losses, check, steps, later, float(growths[-1]))

    def _walk(self, reruns: int) -> None:
        done, steps, timeline = self._done, self._steps, self._timeline
        left = range(steps[0], steps.stop - (len(done["sizes"]) - 1))
        replays = sum(len(some) * depth for some, depth in timeline.stretches(left.start, left.stop - 1))
        replay, twin = self._try_a_step()
        seconds = (replays * replay + len(left) * twin, reruns * len(steps) * replay)
        walk, check = map(tqdm.format_interval, seconds)
        print(f"cm6: blame will take about {walk} for {len(left):,} steps, and {check} to check.", file=sys.stderr)
        with _bar("blame", seconds[0]) as bar:
            timeline.tick = lambda: bar.update(replay)
            for moment, batch in timeline.backward(left.start, left.stop - 1):
                by_p = self._plan.in_schedule_order(self._twin.undo(moment, batch, done["adjoints"]))
                at = self._plan.cursor(batch.step - 1) - self._start
                done["by_entry"][:, at : at + batch.step_rows] = torch.from_numpy(-by_p[:, : batch.step_rows])
                done["sizes"].append(size_of(done["adjoints"]))
                if done["sizes"][-1] > _WILD * done["sizes"][0]:
                    break
                bar.update(twin)
                self._save(_SAVE_SECONDS)
        done["adjoints"] = []
        self._save(-np.inf)

    def _try_a_step(self) -> tuple[float, float]:
        """Refuse what has no second derivative before any long work. Return the seconds of a step and of its twin."""
        timeline, times = self._timeline, list[float]()
        step = timeline.stretches(self._steps[0], self._steps[-1])[-1][0][0]
        spare = [{"weight": one["weight"][:1].clone()} for one in self._done["adjoints"]]
        for _ in range(2):  # The first may compile.
            timeline.tick = lambda: None
            for moment, batch in timeline.backward(step, step):
                times.append(time.perf_counter())
                try:
                    self._twin.undo(moment, batch, spare)
                except (RuntimeError, NotImplementedError) as error:
                    raise UserError(f"blame can't differentiate the task's gradient: {error!s:.300}") from error
                times.append(time.perf_counter())
        return timeline.step_seconds, (times[3] - times[2]) * (1 + 2 * self._target.count) / 3

    def _by_state(self, first: int) -> tuple[Array, Array]:
        ids = self._ids[(skipped := self._plan.cursor(first - 1) - self._start) :]
        states, which = np.unique(ids[ids >= 0], return_inverse=True)
        by_entry = self._done["by_entry"].numpy()[:, skipped:][:, ids >= 0]
        return states, np.array([np.bincount(which, one, len(states)) for one in by_entry])

    def _check(self, first: int, reruns: int) -> Report:
        states, values = self._by_state(first)
        sets, known = random_sets(len(states), reruns), self._done["changes"].setdefault(first, [])
        if left := [states[np.sort(one)] for one in sets[len(known) :]]:
            with _bar(f"check from step {first:,}", len(left) * (self._steps.stop - first)) as bar:
                self._timeline.tick = bar.update
                for _ in self._timeline.reruns(first, left):
                    known.append((self._twin.measure(self._target)[0] - self._losses).tolist())
                    self._save(_SAVE_SECONDS / 10)
            self._save(-np.inf)
        foreseen, real = np.array([values[:, one].sum(1) for one in sets]).T, np.nan_to_num(np.array(known[:reruns]).T)
        by_row = [_fit(_ranks(ours), _ranks(theirs))[0] for ours, theirs in zip(foreseen, real, strict=True)]
        lds, slope = (
            float(np.mean(by_row)),
            float(np.median([_fit(*pair)[1] for pair in zip(foreseen, real, strict=True)])),
        )
        return {
            **{"passed": lds >= LEAST_LDS and slope >= LEAST_SLOPE, "lds": lds, "slope": slope, "lds_by_row": by_row},
            **{"reruns": reruns, "sets": [np.sort(states[one]).tolist() for one in sets]},
            **{"forecast": foreseen.mean(0).tolist(), "real": real.mean(0).tolist()},
        }


def _bar(name: str, total: float) -> Any:
    return tqdm(desc=name, total=total, disable=None, leave=False, bar_format="{l_bar}{bar}| {elapsed}<{remaining}")


def random_sets(states: int, count: int) -> list[Array]:
    """Indexes. No state comes again before all have come."""
    size = max(1, round(states * _SET_SHARE))
    places = (divmod(number, max(1, states // size)) for number in range(count))
    return [
        shuffled(np.arange(at * size, min(states, (at + 1) * size)), states, f"check {turn}") for turn, at in places
    ]


def _ranks(values: Array) -> Array:
    """Equals share one.

    >>> _ranks(np.array([5, 1, 5, 9])).tolist()
    [1.5, 0.0, 1.5, 3.0]
    """
    ordered = np.sort(values)
    return (ordered.searchsorted(values) + ordered.searchsorted(values, "right") - 1) / 2


def _fit(x: Array, y: Array) -> tuple[float, float]:
    """The correlation, and the slope of y against x. Both are 0 if either is constant."""
    (of_x, both), (_, of_y) = np.cov(x, y)
    return (float(both / np.sqrt(of_x * of_y)), float(both / of_x)) if of_x * of_y > 0 else (0, 0)
