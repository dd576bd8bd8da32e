"""Feeds a run's dashboard. Only the leader has one."""

import sys
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from cm6.dashboard.board import Dashboard
from cm6.dashboard.charts import BY_DATA, OVERVIEW, Chart, planned, score_points, training_points
from cm6.dashboard.coverage import Coverage
from cm6.dashboard.pictures import coverage_picture, samples_picture
from cm6.data.curriculum import Grouping
from cm6.errors import explain
from cm6.feed.shown import Parts, parts_of, shown_samples
from cm6.hardware.randomness import kept_randomness
from cm6.run.trainer import Trainer
from cm6.store.folder import RunFolder
from cm6.store.losses import Exposures, hardest_entries, read_losses
from cm6.task import overrides
from cm6.types import Array, Scalars, Scores

_COVERAGE = Chart(OVERVIEW, "coverage", "For each kind of data, the share of its samples by how often they were seen.")
_HARDEST = Chart(
    BY_DATA,
    "hardest samples",
    "The samples with the highest training loss of late, each with its id and that loss. Look for wrong labels and "
    "damaged data. `cm6 trace RUN --state ID` follows one through the run.",
)
_SHOWN, _LATEST = 8, 200_000  # the hardest samples, and the most entries that they are chosen from
_FIRST_PICTURES, _PICTURES_SHARE = 30, 0.002  # seconds into a launch, and of its time from then on


class Watcher:
    def __init__(
        self,
        trainer: Trainer,
        folder: RunFolder,
        groupings: Mapping[str, Grouping],
        texts: Mapping[str, tuple[str, str]],
        has_probes: bool,
    ) -> None:
        self._trainer, self._folder = trainer, folder
        curriculum, step = trainer.context.curriculum, trainer.state.step
        self._coverage = Coverage(groupings, trainer.state.ledger.counts, curriculum.most_showings)
        parts = {"validation": bool(curriculum.manifest.validation_states and curriculum.validation_parts())}
        scored_parts = [name for name, is_there in (parts | {"probe": has_probes}).items() if is_there]
        charts = planned(trainer.context.traits.measures, self._coverage, scored_parts)
        first_step = step + 1 if folder.checkpoint(step).exists() else 0
        self._board = Dashboard(folder.tensorboard, first_step, charts, texts, curriculum.leaves()[0][1].cell_names)
        self._pictures_at, self._shows_samples = time.monotonic() + _FIRST_PICTURES, True

    @property
    def _dashboard(self) -> Dashboard:
        self._folder.guard()
        return self._board

    def add(self, scalars: Scalars) -> None:
        self._dashboard.add(self._trainer.step, scalars)

    def show(self, by_tag: Mapping[str, Any]) -> None:
        self._dashboard.show(self._trainer.step, by_tag)

    def plot_training(self, exposures: Exposures, means: Scalars, slices: Scalars) -> Scalars:
        """Return the exposures of each group, by tag."""
        self._coverage.add(exposures.ids[exposures.ids >= 0], self._trainer.state.ledger.counts)
        self._dashboard.plot(self._trainer.step, training_points(means, slices, self._coverage))
        return {
            f"exposure/{axis}_{name}": count
            for axis, tally in self._coverage.by_grouping.items()
            for name, count in zip(tally.names, tally.exposures.tolist(), strict=True)
        }

    def plot_scores(self, group: str, scores: Scores) -> None:
        self._dashboard.plot(self._trainer.step, score_points(group, scores))

    def draw(self, is_last: bool) -> None:
        """At the end of a run, and on the way as often as a small share of the time allows."""
        if (began := time.monotonic()) < self._pictures_at and not is_last:
            return
        self._dashboard.draw(self._trainer.step, _COVERAGE, coverage_picture(self._coverage))
        if self._shows_samples:
            self._draw_hardest()
        now = time.monotonic()
        self._pictures_at = now + max(_FIRST_PICTURES, (now - began) / _PICTURES_SHARE)

    def _draw_hardest(self) -> None:
        trainer, cursor = self._trainer, self._trainer.state.ledger.cursor
        curriculum = trainer.context.curriculum
        entries = hardest_entries(self._folder, curriculum, range(max(cursor // 2, cursor - _LATEST), cursor), _SHOWN)
        if not len(entries):
            return
        ids, losses = curriculum.schedule["record"][entries], read_losses(self._folder, entries).values["loss"]
        try:
            shown = self._parts(ids.astype(np.int64), entries)
        except Exception as error:  # No picture is worth a run.
            print(f"cm6: note: TensorBoard won't show the hardest samples: {explain(error)}", file=sys.stderr)
            self._shows_samples = False
            return
        samples = [(f"{id}, loss {loss:.3g}", parts) for id, loss, parts in zip(ids, losses, shown, strict=True)]
        self._dashboard.draw(trainer.step, _HARDEST, samples_picture(samples))
        self._dashboard.write(trainer.step, _HARDEST, "\n\n".join(f"{head}\n{parts.text}" for head, parts in samples))

    def _parts(self, ids: Array, entries: Array) -> list[Parts]:
        context, task = self._trainer.context, self._trainer.task
        curriculum, places = context.curriculum, context.curriculum.schedule[entries]
        pairs = zip(ids.tolist(), places["tie"].tolist(), strict=True)
        sketches = [None] if overrides(task, "show") else [curriculum.sketch(*pair) for pair in pairs]
        if all(sketch is not None for sketch in sketches):
            return list(map(parts_of, sketches))
        with kept_randomness(gpus=context.hardware.device.type == "cuda"):
            return shown_samples(task, context.loader, curriculum.rows_as_shown(ids, places))
