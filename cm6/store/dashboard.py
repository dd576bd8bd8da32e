"""What TensorBoard shows of a run. docs/monitoring.md lists the tags.

The event files are written directly: TensorBoard's own writer can neither cut a file back nor outlive its folder.
"""

import os
import secrets
import struct
import textwrap
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from cm6.data.curriculum import Charts, Curriculum
from cm6.data.plan import WITHHELD
from cm6.errors import UserError
from cm6.store.ledger import Ledger
from cm6.store.losses import Exposures
from cm6.types import Array

Scalars = dict[str, float]
Scores = dict[str, dict[str, float]]  # states, the loss and the metrics, for each part of a set that has any states

_FEW_TIMES = 3  # Up to this many showings, each count of them has a line even where no state has it.
_MOST_LINES = 256  # for passes, and for counts of showings
_IMAGES = {2: "HW", 3: "CHW", 4: "NCHW"}  # by their dimensions

_HEAD = struct.Struct("<QI")  # a record's length and its CRC. The event follows, and then that one's CRC
_CRC_BYTES = 4
_OPENING_BYTES = 1 << 20


def layout(curriculum: Curriculum, measures: tuple[str, ...], mfu: bool) -> Charts:
    """The Custom Scalars page, with only the charts that this run will fill."""
    own = curriculum.charts(measures)
    learning = {measure.capitalize(): f"(train|validation)/{measure}$" for measure in measures}
    learning |= own.pop("Learning", {})
    learning["States by times seen"] = "seen/"
    learning["Exposures and unique states"] = "exposure/(decision_exposures|unique_states_seen)"
    speed = {
        "Rows a second": "speed/rows_per_second",
        "Share of time waiting for data": "speed/data_wait",
        "Checkpoint seconds": "speed/checkpoint",
    }
    return {
        "Learning": learning,
        **own,
        "Optimizer": {"Learning rate": "train/.*learning_rate", "Gradient norm": "train/gradient_norm"},
        "Speed": speed | ({"MFU": "speed/mfu"} if mfu else {}),
    }


class Dashboard:
    def __init__(self, folder: Path, first_step: int, sections: Charts, texts: dict[str, str]) -> None:
        """Earlier launches' events from `first_step` on describe steps that will be done again, so they go."""
        page = {
            section: {title: ["Multiline", [f"^{pattern}"]] for title, pattern in charts.items()}
            for section, charts in sections.items()
        }
        # As code blocks, so that nothing in a user's path is read as Markdown.
        blocks = (summary.text(tag, textwrap.indent(text, "    ")) for tag, text in texts.items())
        opening = [Event(step=first_step, summary=one) for one in (summary.custom_scalars(page), *blocks)]
        self._file = EventFile(folder, first_step, opening)

    def add(self, step: int, scalars: Scalars) -> None:
        """One event for them all costs a fraction of one for each."""
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._file.add(Event(step=step, summary=Summary(value=values)))

    def show(self, step: int, by_tag: Mapping[str, Any]) -> None:
        """What a task's `report` has returned."""
        for tag, value in by_tag.items():
            self._file.add(Event(step=step, summary=_summary_of(str(tag), value)))


def _summary_of(tag: str, value: Any) -> Summary:
    if isinstance(value, str):
        return summary.text(tag, textwrap.indent(value, "    "))
    dimensions = getattr(value, "ndim", 0 if isinstance(value, Real) else None)
    if dimensions == 0:
        return Summary(value=[Summary.Value(tag=tag, simple_value=float(value))])
    if dimensions not in _IMAGES or (dimensions > 2 and value.shape[-3] not in (1, 3)):
        raise UserError(
            f"The task's report returns {tag}, which TensorBoard can't show. Give a number, text, an image of the "
            "shape (channels, height, width) with 1 or 3 channels, or a batch of such images."
        )
    image = torch.as_tensor(value).detach().cpu()
    return summary.image(tag, image.float() if image.is_floating_point() else image, dataformats=_IMAGES[dimensions])


def ledger_scalars(ledger: Ledger) -> Scalars:
    scalars: Scalars = {f"exposure/{name}": value for name, value in ledger.totals().items()}
    by_times = enumerate(ledger.states_by_times_seen[:_MOST_LINES].tolist())
    scalars |= {f"seen/{times}_times": states for times, states in by_times if states or times <= _FEW_TIMES}
    for cell, counts in (cell for cells in ledger.breakdowns() if "all" not in cells for cell in cells.items()):
        scalars |= {f"cell_{name}/{cell}": value for name, value in counts.items()}
    return scalars


def slice_scalars(exposures: Exposures, curriculum: Curriculum, in_focus: Array | None) -> Scalars:
    """A slice with no exposure since the last report has no point."""
    if not (fed := exposures.ids != WITHHELD).any():
        return {}
    ids, found = exposures.ids[fed], exposures.rows[fed]
    showings = curriculum.schedule["ordinal"][exposures.start : exposures.start + len(fed)][fed]
    focus, passes = curriculum.leaves()[0][1].focus, curriculum.passes_of(ids, showings)
    scalars = {} if in_focus is None else {f"schedule/{focus}_share": float(in_focus[ids].mean())}
    by_pass = {} if passes is None else {f"pass_{n}": passes == n for n in np.unique(passes[passes < _MOST_LINES])}
    for name, rows in (curriculum.slices(ids, showings) | by_pass).items():
        if (known := found[rows].known()).counted.any():
            scalars |= {f"{measure}/{name}": mean for measure, mean in known.means().items()}
    return scalars


def score_scalars(group: str, scores: Scores) -> Scalars:
    return {
        f"{group}/{name}" + ("" if part == "all" else f"_{part}"): value
        for part, score in scores.items()
        for name, value in score.items()
        if name != "states"
    }


class EventFile:
    """One launch's events. If the file is removed, another begins with the same `opening` events."""

    def __init__(self, folder: Path, first_step: int, opening: Sequence[Event]) -> None:
        for earlier in folder.glob("events.out.tfevents.*"):
            if _is_ours(earlier):
                cut_back(earlier, first_step)
        restart = Event(step=first_step, session_log=SessionLog(status=SessionLog.START))  # for a TensorBoard that runs
        self._opening = [Event(file_version="brain.Event:2"), restart, *opening]
        self._folder = folder
        self._path = self._begin()

    def add(self, event: Event) -> None:
        with suppress(FileNotFoundError):  # It may be going at this very moment.
            if not self._path.exists():
                self._path = self._begin()
            with self._path.open("r+b") as file:
                file.seek(0, os.SEEK_END)
                _write(file, event)

    def _begin(self) -> Path:
        self._folder.mkdir(exist_ok=True)
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)  # TensorBoard reads the files in the order of their names.
        path = self._folder / f"events.out.tfevents.{seconds:010d}.{nanoseconds:09d}.{secrets.token_hex(4)}"
        with path.open("xb") as file:
            for event in self._opening:
                _write(file, event)
        return path


def _write(file: BinaryIO, event: Event) -> None:
    event.wall_time = time.time()
    RecordWriter(file).write(event.SerializeToString())


def _is_ours(path: Path) -> bool:
    """A user's own writer may log to the same folder. Each of cm6's files opens with the config and the charts."""
    with path.open("rb") as file:
        return b"config/text_summary" in (start := file.read(_OPENING_BYTES)) and b"custom_scalars__config__" in start


def cut_back(path: Path, step: int) -> None:
    """Drop the events from this step on, and one that a kill cut off. TensorBoard's fast loader ignores a restart."""
    with path.open("r+b") as file, suppress(DecodeError):
        content, kept = file.read(), 0
        while kept + _HEAD.size <= len(content):
            start = kept + _HEAD.size
            end = start + _HEAD.unpack_from(content, kept)[0]
            if end + _CRC_BYTES > len(content) or Event.FromString(content[start:end]).step >= step:
                break
            kept = end + _CRC_BYTES
        file.truncate(kept)
