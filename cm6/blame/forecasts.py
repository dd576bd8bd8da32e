"""Walks a run backward for the forecasts, checks them by reruns, and keeps its progress so that it can carry on."""

import itertools
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

import cm6
from cm6.blame.targets import Target
from cm6.blame.timeline import Timeline
from cm6.blame.twin import Twin, size_of
from cm6.blame.updates import Adjoints
from cm6.data.gather import fed_entries
from cm6.data.passes import shuffled
from cm6.errors import UserError, whole
from cm6.files import atomic_write, lock
from cm6.run.context import RunContext
from cm6.run.replay import Replay
from cm6.store.checkpoint import Checkpoint
from cm6.store.nested import leaves, quick_hash
from cm6.types import Array, Report

LEAST_LDS, LEAST_SLOPE = 0.7, 0.1

_SET_SHARE = 0.01  # of the states, in each rerun
_CALM, _WILD = 10, 1e6  # growth of the backward pass: up to where forecasts tend to hold, and where it is given up
_SAVE_SECONDS, _SAVE_SECONDS_A_GB = 2, 100  # between two saves of the progress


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


def forecast(again: Replay, end: Checkpoint, target: Target, first: int, reruns: int, disk: float) -> Forecasts:
    """`disk` is in GB."""
    steps = range(whole("--from-step", first, end["step"], least=1), end["step"] + 1)
    if whole("--check", reruns, 10_000) in (1, 2):
        raise UserError("--check needs 3 reruns or more to rank them, or 0 for an answer that is not checked.")
    trainer = again.trainer
    twin = Twin(trainer)
    trainer.restore(end)
    twin.rehearse()
    if (since := trainer.context.settings.without_from) > first:
        raise UserError(f"The run excludes samples from step {since:,} on. Give that step as --from-step.")
    needed = 4 * target.count * sum(weight.nbytes for weight in trainer.optimizers.parameters)
    if target.count > 1 and needed > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2:
        raise UserError(f"{target.count:,} targets would take {needed / 1e9:,.0f} GB of memory. Ask for fewer at once.")
    losses, adjoints = twin.measure(target, with_adjoints=True)
    if not (np.isfinite(losses).all() and 0 < size_of(adjoints) < np.inf):
        about = f"sample {np.isfinite(losses).argmin()} of " * (target.count > 1) + target.about
        raise UserError(f"The loss on {about} is not finite, or doesn't depend on the trained weights.")
    key = quick_hash([cm6.__version__, end["checksum"]["model"], end["identity"], first, losses.tolist(), adjoints])
    with _scratch(again.folder.path / "blame", key[:16]) as (file, scratch):
        timeline = Timeline(again, end, scratch, min(disk * 1e9, shutil.disk_usage(scratch).free * 0.8))
        return _Work(trainer.context, timeline, twin, target, losses, steps, file).answer(adjoints, reruns)


@contextmanager
def _scratch(folder: Path, key: str) -> Iterator[tuple[Path, Path]]:
    """The file of a question's progress, and an empty folder."""
    if not os.access(folder if folder.exists() else folder.parent, os.W_OK):
        raise UserError(f"blame keeps its work in {folder}, which you can't write. Ask about a copy of the run.")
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


@dataclass
class _Work:
    context: RunContext
    timeline: Timeline
    twin: Twin
    target: Target
    losses: Array  # of the run
    steps: range
    file: Path  # that holds `_done`

    def __post_init__(self) -> None:
        self._plan, self._saved = self.context.plan, time.monotonic()
        self._start, stop = self._plan.cursor(self.steps[0] - 1), self._plan.cursor(self.steps[-1])
        self._ids = fed_entries(self.context.curriculum, np.arange(self._start, stop))[0]

    def _save(self, when_due: bool = False) -> None:
        if not when_due or time.monotonic() > self._saved + _SAVE_SECONDS + _SAVE_SECONDS_A_GB * self._gigabytes():
            with atomic_write(self.file) as file:
                torch.save(self._done, file)
            self._saved = time.monotonic()

    def _gigabytes(self) -> float:
        return sum(leaf.nbytes for _, leaf in leaves([self._done["adjoints"], self._done["by_entry"]])) / 1e9

    def answer(self, adjoints: list[Adjoints], reruns: int) -> Forecasts:
        self._done: dict[str, Any] = {
            "adjoints": adjoints,
            "sizes": [size_of(adjoints)],  # of those, from the end back
            "by_entry": torch.zeros(self.target.count, len(self._ids), dtype=torch.float64),
            "changes": {},  # that the reruns gave, by their first step
        }
        if self.file.exists():
            adjoints.clear()
            self._done = torch.load(self.file, weights_only=True)
            print(f"cm6: note: resuming the work that is saved in {self.file}.", file=sys.stderr)
        if self._done["adjoints"]:
            self._walk(reruns)
        steps, growths = self.steps, np.maximum.accumulate(self._done["sizes"]) / self._done["sizes"][0]
        reached = len(growths) > len(steps) and growths[-1] < _WILD
        check = self._check(steps[0], reruns) if reached and reruns else None
        check = check if reached else {"passed": False, "reruns": 0, "lds": None, "slope": None}
        later, length = None, min(len(steps) // 2, max(1, int((growths < _CALM).sum()) - 1))
        while check and not check["passed"] and length and not later:
            later, length = steps[-length] if self._check(steps[-length], reruns or 8)["passed"] else None, length // 2
        return Forecasts(*self._by_state(steps[0]), self.losses, check, steps, later, float(growths[-1]))

    def _walk(self, reruns: int) -> None:
        done, steps, timeline = self._done, self.steps, self.timeline
        left = range(steps[0], steps.stop - (len(done["sizes"]) - 1))
        replays = sum(len(some) * depth for some, depth in timeline.stretches(left.start, left.stop - 1))
        twin, replayed = 2 + 2 * self.target.count, itertools.count(1)  # The twin's cost is in steps of training.

        def tick() -> None:
            """The first steps compile and allocate, so they say nothing of the time."""
            if next(replayed) == min(3, replays):
                walk = tqdm.format_interval(bar.total * timeline.step_seconds + len(left) * timeline.save_seconds)
                check = tqdm.format_interval(reruns * len(steps) * timeline.step_seconds)
                bar.write(
                    f"cm6: blame will take about {walk} for {len(left):,} step(s), and {check} to check.", sys.stderr
                )
            bar.update()

        with _bar("blame", replays + twin * len(left)) as bar:
            timeline.tick = tick
            for moment, batch in timeline.backward(left.start, left.stop - 1):
                by_p = self._plan.in_schedule_order(self.twin.undo(moment, batch, done["adjoints"]))
                at = self._plan.cursor(batch.step - 1) - self._start
                done["by_entry"][:, at : at + batch.step_rows] = torch.from_numpy(-by_p[:, : batch.step_rows])
                done["sizes"].append(size_of(done["adjoints"]))
                if done["sizes"][-1] > _WILD * done["sizes"][0]:
                    break
                bar.update(twin)
                self._save(when_due=True)
        done["adjoints"].clear()
        self._save()

    def _by_state(self, first: int) -> tuple[Array, Array]:
        ids = self._ids[(skipped := self._plan.cursor(first - 1) - self._start) :]
        states, which = np.unique(ids[ids >= 0], return_inverse=True)
        by_entry = self._done["by_entry"].numpy()[:, skipped:][:, ids >= 0]
        return states, np.array([np.bincount(which, one, len(states)) for one in by_entry])

    def _check(self, first: int, reruns: int) -> Report:
        states, values = self._by_state(first)
        sets, known = random_sets(len(states), reruns), self._done["changes"].setdefault(first, [])
        if left := [states[np.sort(one)] for one in sets[len(known) :]]:
            with _bar(f"check from step {first:,}", len(left) * (self.steps.stop - first)) as bar:
                self.timeline.tick = bar.update
                for _ in self.timeline.reruns(first, left):
                    known.append((self.twin.measure(self.target)[0] - self.losses).tolist())
                    self._save(when_due=True)
            self._save()
        foreseen = np.array([values[:, one].sum(1) for one in sets]).T
        real = np.nan_to_num(np.array(known[:reruns], np.float32).T).astype(float)  # A rerun may diverge.
        by_row = [_fit(_ranks(ours), _ranks(theirs))[0] for ours, theirs in zip(foreseen, real, strict=True)]
        lds, slope = fmean(by_row), median(_fit(*pair)[1] for pair in zip(foreseen, real, strict=True))
        return {
            **{"passed": lds >= LEAST_LDS and slope >= LEAST_SLOPE, "lds": lds, "slope": slope, "lds_by_row": by_row},
            **{"reruns": reruns, "sets": [np.sort(states[one]).tolist() for one in sets]},
            **{"forecast": foreseen.mean(0).tolist(), "real": real.mean(0).tolist(), "real_by_row": real.tolist()},
        }


def _bar(name: str, total: float) -> Any:
    return tqdm(desc=name, total=total, disable=None, leave=False, bar_format="{l_bar}{bar}| {elapsed}<{remaining}")


def random_sets(states: int, count: int) -> list[Array]:
    """Indexes. No state comes again before all have come."""
    size = max(1, round(states * _SET_SHARE))
    places = (divmod(number, max(1, states // size)) for number in range(count))
    return [shuffled(np.arange(states)[at * size :][:size], states, f"check {turn}") for turn, at in places]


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
